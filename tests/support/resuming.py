"""Helpers for tests that snapshot a stream and resume it."""

from itertools import islice

from rushlight import Snapshot


def stored(stream):
    return Snapshot.from_buffer(stream.snapshot().to_bytes())


def said(chunks):
    chunks = list(chunks)
    return [
        "".join(c.text for c in chunks),
        "".join(c.reasoning for c in chunks),
        [t for c in chunks for t in c.tokens],
    ]


def assert_resumes_at_every_chunk(model, prompt, **options):
    chunks = list(model.stream(prompt, **options))
    reply, stream = model.generate(prompt, **options), model.stream(prompt, **options)
    for count in range(len(chunks) + 1):
        resumed = model.resume(stored(stream))
        assert said([*chunks[:count], *resumed]) == said(chunks), count
        assert resumed.result().finish_reason == reply.finish_reason
        assert list(islice(stream, 1)) == chunks[count : count + 1]
    return reply
