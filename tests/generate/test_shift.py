"""Runs that are longer than the context."""

from itertools import islice

import numpy as np
import pytest

import tiny
from families import family
from rushlight import ContextLengthError, Model, Snapshot

PROMPT = list(range(10, 50))
SHIFT = {"overflow": "shift", "ignore_eos": True, "seed": 1, "logprobs": 0}


@pytest.fixture
def model(model_file):
    with Model.load(model_file, context_length=70) as model:
        yield model


@pytest.mark.parametrize(("context", "keep"), [(64, 4), (70, 0), (100, 37), (41, 40)])
@pytest.mark.parametrize(
    "kind",
    [
        "gguf",
        "folder",
        "deepseek-v3",
        "deepseek-v3-halves",
        "gemma3",
        "gemma4-dense",
        "phi3-short",
        "qwen3 q8_0",
    ],
)
def test_with_one_layer_a_shift_equals_computing_what_is_left(tmp_path, kind, context, keep):
    """A first layer's keys and values depend on nothing but the token and its position."""
    name, _, kv_type = kind.partition(" ")
    is_llama, layers = name in ("gguf", "folder"), {"num_hidden_layers": 1}
    source = tiny.Tiny(layers) if is_llama else family(name, **layers)
    path = (source.write_gguf if name == "gguf" else source.write_folder)(tmp_path / "model")
    with Model.load(path, context_length=context, kv_type=kv_type or None) as model:
        reply = model.generate(PROMPT, max_tokens=200, keep_tokens=keep, **SHIFT)
        seen, dropped = list(PROMPT), 0
        for entry in reply.logprobs:
            if len(seen) > context:
                distance = (context - keep + 1) // 2
                del seen[keep : keep + distance]
                dropped += distance
            logits = model.logits(seen)[-1]
            assert entry.logprob == pytest.approx(
                logits[entry.id] - np.logaddexp.reduce(logits), abs=0.1 if kv_type else 0.02
            )
            seen.append(entry.id)
    assert (len(reply.tokens), reply.usage.shifted_tokens) == (200, dropped)


def test_stop_ends_where_shift_goes_on(model):
    stopped = model.generate(PROMPT, **SHIFT | {"overflow": "stop"})
    assert (stopped.finish_reason, len(stopped.tokens), stopped.usage.shifted_tokens) == (
        "length",
        30,
        0,
    )
    chunks = list(islice(model.stream(PROMPT, **SHIFT), 1000))
    assert [chunk.tokens[0] for chunk in chunks[:30]] == stopped.tokens
    assert [chunk.logprobs[0] for chunk in chunks] == model.generate(
        PROMPT, max_tokens=1000, **SHIFT
    ).logprobs


def test_shared_pages_are_left_as_they_were(model):
    snapshot = model.prefill(PROMPT)
    data = bytearray(before := snapshot.to_bytes())
    cold = model.generate(PROMPT, max_tokens=99, cache_salt="cold", **SHIFT)
    for start in (None, snapshot, Snapshot.from_buffer(data)):
        assert model.generate(PROMPT, max_tokens=99, snapshot=start, **SHIFT) == cold
    assert snapshot.to_bytes() == data == before
    again = model.generate(PROMPT, max_tokens=99, cache_salt="cold", **SHIFT)
    assert (again, again.usage.cached_tokens) == (cold, 39)


@pytest.mark.parametrize("limits", [{}, {"kv_memory": 256 * 96}], ids=str)
def test_a_shifting_stream_resumes_from_any_chunk_with_no_work_repeated(model_file, limits):
    with Model.load(model_file, context_length=70, **limits) as model:
        whole = model.generate(PROMPT, max_tokens=120, cache_salt="solo", **SHIFT).logprobs
        stream, snapshots = model.stream(PROMPT, max_tokens=120, **SHIFT), []
        for _ in stream:
            snapshots.append(Snapshot.from_buffer(stream.snapshot().to_bytes()))
        assert model.stats().prefill_tokens == 2 * len(PROMPT)
        assert max(snapshot.nbytes for snapshot in snapshots) < 70 * 256 + 3000
        before = model.stats().prefill_tokens
        for count, snapshot in enumerate(snapshots, 1):
            assert model.resume(snapshot).result().logprobs == whole[count:]
        assert model.stats().prefill_tokens == before + 119


def test_a_shifted_snapshot_gives_a_prompt_only_its_kept_tokens(model, model_file):
    stream = model.stream(PROMPT, max_tokens=99, **SHIFT)
    stream.result()
    snapshot = stream.snapshot()
    with Model.load(model_file) as roomy:
        reply = roomy.generate(snapshot.tokens, snapshot=snapshot, max_tokens=5, **SHIFT)
        assert reply.usage.cached_tokens == 4
        assert reply == roomy.generate(snapshot.tokens, max_tokens=5, cache_salt="cold", **SHIFT)


def test_a_resumed_shift_goes_on_from_its_own_cache_whatever_else_is_cached(model, model_file):
    stream = model.stream(PROMPT, max_tokens=99, **SHIFT)
    stream.result()
    snapshot = stream.snapshot()
    with Model.load(model_file) as roomy:
        first = roomy.resume(snapshot, max_tokens=5).result()
        roomy.prefill(snapshot.tokens)
        assert roomy.resume(snapshot, max_tokens=5).result() == first


def test_nothing_is_cut_in_silence(model):
    with pytest.raises(ContextLengthError):
        model.generate(PROMPT * 2, **SHIFT)
    with pytest.raises(ValueError, match="keep_tokens is 70"):
        model.generate(PROMPT, keep_tokens=70, **SHIFT)
    with pytest.raises(ValueError, match="overflow"):
        model.generate(PROMPT, overflow="wrap")
