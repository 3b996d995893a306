"""However a request ends, it has one log record and one count, and keeps its usage."""

import asyncio
import contextvars
import gc
import json
import logging
import pickle
import threading

import pytest

from platforms import on_posix
from rushlight import (
    ContextLengthError,
    GenerationTimeoutError,
    Grammar,
    GrammarError,
    OutputError,
    OverloadedError,
    RushlightError,
    ToolCall,
    Usage,
)
from rushlight.testing import fake_async_model, fake_model
from scripts import run_script

OUTCOMES = ("finished", "cancelled", "timed_out", "overloaded", "refused", "failed")
SECRET = "swordfish"
# A fake model's token is a byte, and a stream pauses at 64 unread ones, so this can't end unread.
LONG = "abcdefghij" * 50
TOOLS = [{"type": "function", "function": {"name": "now"}}]


def counts(model):
    return {name: count for name in OUTCOMES if (count := getattr(model.stats(), name))}


def usage_of(record):
    return Usage(record.prompt_tokens, record.cached_tokens, record.completion_tokens)


def test_a_finished_request_is_logged_with_the_figures_of_its_reply(logged):
    with fake_model(["Hello.", "Hello."]) as model:
        replies = [model.generate("x" * 100, request_id=f"order {n}") for n in range(2)]
        assert counts(model) == {"finished": 2}
    assert replies[1].usage.cached_tokens > 0
    for record, reply in zip(logged(), replies, strict=True):
        timings = reply.timings
        assert (record.request_id, usage_of(record)) == (reply.request_id, reply.usage)
        assert (record.queued_seconds, record.prefill_seconds) == (timings.queued, timings.prefill)
        assert record.total_seconds >= record.decode_seconds == timings.decode
    assert logged()[0].message.startswith(
        'request_id="order 0" model=fake operation=generate outcome=finished finish_reason=stop '
        "prompt_tokens=100 cached_tokens=0 completion_tokens=6 queued_seconds="
    )


@pytest.mark.parametrize(
    ("reply", "options", "reason"),
    [
        ("Hello.", {}, "stop"),
        ("Hello.", {"max_tokens": 2}, "length"),
        (ToolCall("", "now", "{}"), {"tools": TOOLS}, "tool_calls"),
    ],
)
def test_a_stream_that_is_read_asked_for_its_result_and_closed_is_logged_once(
    reply, options, reason, logged
):
    with fake_model([reply]) as model:
        with model.stream([{"role": "user", "content": "Hi"}], **options) as stream:
            list(stream)
            [record] = logged()
            assert stream.usage == stream.result().usage == usage_of(record)
        del stream
        assert counts(model) == {"finished": 1}
    assert [it.finish_reason for it in logged()] == [reason]


def test_a_stream_that_never_started_is_no_request(logged):
    with fake_model() as model:
        model.stream("dropped")
        (stream := model.stream("closed")).close()
        with pytest.raises(RushlightError, match="closed"):
            stream.start()
        assert (logged(), counts(model), stream.usage) == ([], {}, Usage(0, 0, 0))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda it: it.generate(SECRET, temperature=SECRET), TypeError),
        (lambda it: it.generate(SECRET, **{SECRET: 1}), TypeError),
        (lambda it: it.generate(SECRET, request_id=SECRET + "\n"), ValueError),
        (lambda it: it.generate([{"role": "user", "content": [{"type": SECRET}]}]), ValueError),
        (lambda it: it.generate(SECRET * 20), ContextLengthError),
        (lambda it: it.generate(SECRET, response_format={"type": SECRET}), GrammarError),
        (lambda it: next(it.stream(None)), TypeError),
        (lambda it: it.classify("Hi", [SECRET, SECRET]), ValueError),
        (lambda it: it.embed("Hi", pooling=SECRET), ValueError),
        (lambda it: it.embed("Hi", request_id=SECRET + "\n"), ValueError),
    ],
)
def test_a_refusal_is_logged_without_the_text_that_its_error_quotes(call, error, logged, exporter):
    with fake_model(context_length=64) as model:
        with pytest.raises(error):
            call(model)
        assert counts(model) == {"refused": 1}
    [record], [span] = logged(), exporter.get_finished_spans()
    assert (record.error_type, usage_of(record)) == (error.__name__, Usage(0, 0, 0))
    assert SECRET not in repr(vars(record)) + span.to_json()


def test_no_text_of_a_finished_request_is_logged(logged, exporter):
    with fake_model([SECRET]) as model:
        chat = [{"role": "user", "content": SECRET}]
        model.generate(chat, stop=SECRET + "!", grammar=Grammar.choice([SECRET]), cache_salt=SECRET)
        model.classify(chat, [SECRET, "other"])
        model.embed(SECRET)
    spans = exporter.get_finished_spans()
    assert len(logged()) == len(spans) == 3
    assert SECRET not in repr([*map(vars, logged()), *(it.to_json() for it in spans)])


def test_an_overloaded_stream_can_start_again_and_each_attempt_is_logged(logged):
    with fake_model([LONG, "a", "a"], max_concurrency=1, max_queue=0) as model:
        second = model.stream("Hi")
        with model.stream("Hi"), pytest.raises(OverloadedError):
            second.start()
        assert second.result().text == "a"
    assert [it.outcome for it in logged()] == ["overloaded", "cancelled", "finished"]


@pytest.mark.parametrize("end", ["close", "drop", "collect", "throw", "leave partials"])
def test_an_abandoned_stream_is_billed_for_all_that_it_generated(end, logged, eventually):
    with fake_model(["a", [LONG]]) as model:
        model.generate("x" * 100)
        before = model.stats()
        stream = model.stream("x" * 100).start()
        eventually(lambda: model.stats().paused == 1)
        usage, after = stream.usage, model.stats()
        assert usage.completion_tokens == after.generated_tokens - before.generated_tokens == 64
        assert (usage.prompt_tokens, usage.cached_tokens) == (100, after.cached_tokens)
        assert usage.cached_tokens > 0
        if end == "close":
            stream.close()
            assert stream.usage == usage
        elif end == "throw":
            with pytest.raises(KeyError):
                stream.throw(KeyError)
        elif end == "leave partials":
            next(stream.partials())
        elif end == "collect":
            stream.cycle = stream
        stream = None
        if end == "collect":
            gc.collect()
        assert counts(model) == {"finished": 1, "cancelled": 1}
    assert [usage_of(it) for it in logged()[1:]] == [usage]


def test_a_close_from_another_thread_is_a_cancellation(logged, eventually):
    with fake_model([LONG], delay=0.01) as model:
        reader = threading.Thread(target=list, args=[stream := model.stream("Hi")])
        reader.start()
        eventually(lambda: stream.usage.completion_tokens)
        stream.close()
        reader.join()
    assert [it.outcome for it in logged()] == ["cancelled"]


def test_a_cancelled_generate_is_billed(logged, exporter):
    async def cancel(model):
        task = asyncio.create_task(model.generate("Hello"))
        while model.stats().generated_tokens < 3:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])

    with fake_async_model([LONG * 10], delay=0.005) as model:
        asyncio.run(cancel(model))
        assert counts(model) == {"cancelled": 1}
    [record], [span] = logged(), exporter.get_finished_spans()
    assert span.attributes["gen_ai.usage.input_tokens"] == record.prompt_tokens == 5
    assert span.attributes["gen_ai.usage.output_tokens"] == record.completion_tokens >= 3
    assert min(record.prefill_seconds, record.decode_seconds) > 0
    assert span.status.is_ok


@pytest.mark.parametrize("finish", [list, lambda it: it.result(), None])
def test_a_timeout_keeps_the_reply_so_far(finish, logged, eventually):
    with fake_model([LONG] * 10) as model:
        # A busy machine may need a longer timeout to generate anything.
        for timeout in (0.05, 0.5, 5):
            stream = model.stream("Hello", timeout=timeout, seed=7).start()
            eventually(lambda it=stream: it._generation.request.time_left() == 0)
            if stream.usage.completion_tokens:
                break
        if finish:
            with pytest.raises(TimeoutError) as caught:
                finish(stream)
            reply = pickle.loads(pickle.dumps(caught.value)).reply
            assert reply.text == LONG[: stream.usage.completion_tokens] != ""
            assert (reply.usage, reply.request_id) == (stream.usage, stream.request_id)
            assert (reply.finish_reason, reply.complete, reply.seed) == ("length", False, 7)
        stream.close()
    [record] = [it for it in logged() if it.request_id == stream.request_id]
    assert (record.outcome, record.error_type) == ("timed_out", "TimeoutError")
    assert usage_of(record) == stream.usage


def test_a_timeout_before_the_start_has_an_empty_reply(logged):
    with fake_async_model() as model, pytest.raises(GenerationTimeoutError) as caught:
        asyncio.run(model.generate("Hello", timeout=0))
    assert (caught.value.reply.text, caught.value.reply.usage.completion_tokens) == ("", 0)
    assert [it.outcome for it in logged()] == ["timed_out"]


def test_closing_the_model_fails_its_requests(logged):
    with fake_model([LONG] * 2) as model:
        read, unread = model.stream("Hi").start(), model.stream("Hi").start()
    with pytest.raises(RushlightError, match="closed"):
        read.result()
    unread.close()
    with pytest.raises(RushlightError, match="closed"):
        model.embed("Hi")
    assert [it.outcome for it in logged()] == ["failed"] * 3


def test_an_output_error_has_its_reply():
    with fake_model([{"name": "Ada"}]) as model:
        reply = model.generate("Hi", response_format={"type": "object"}, max_tokens=5)
    with pytest.raises(OutputError) as caught:
        _ = reply.parsed
    assert caught.value.reply is reply
    assert pickle.loads(pickle.dumps(caught.value)).reply.text == '{"nam'


@pytest.mark.parametrize("make", [fake_model, fake_async_model])
def test_classify_and_embed_are_one_request_each(make, logged):
    def wait(result):
        return asyncio.run(result) if asyncio.iscoroutine(result) else result

    with make(delay=0.02) as model:
        wait(model.classify("x" * 100, ["yes", "no", "maybe"], request_id="a"))
        wait(model.embed([[1, 2, 3], [4], [5, 6]], request_id="b"))
        with pytest.raises(TimeoutError):
            wait(model.embed(["Hi"] * 1000, timeout=0.01))
        assert counts(model) == {"finished": 2, "timed_out": 1}
    found = [(it.request_id, it.operation, usage_of(it)) for it in logged()[:2]]
    assert found == [("a", "classify", Usage(110, 0, 0)), ("b", "embed", Usage(6, 0, 0))]


def test_a_record_factory_sees_the_context_of_the_caller(logged):
    tenant, usual = contextvars.ContextVar("tenant", default=None), logging.getLogRecordFactory()

    def factory(*args, **kwargs):
        record = usual(*args, **kwargs)
        record.tenant, record.request_id = tenant.get(), "-"
        return record

    def handler(model):
        tenant.set("acme")
        return model.stream("Hi", request_id="a").start()

    logging.setLogRecordFactory(factory)
    try:
        with fake_model([LONG]) as model:
            contextvars.Context().run(handler, model).close()
    finally:
        logging.setLogRecordFactory(usual)
    assert [(it.tenant, it.request_id) for it in logged()] == [("acme", "a")]


@on_posix
def test_a_stream_left_open_is_logged_at_exit_by_its_own_process_alone():
    code = """
        import logging, os, sys, warnings
        from rushlight.testing import fake_model
        model = fake_model(["x" * 500])
        logging.basicConfig(level="INFO", stream=sys.stdout, format="%(outcome)s")
        stream = model.stream("Hi").start()
        warnings.simplefilter("ignore")
        if os.fork():
            os.wait()
            print([name for name in sys.modules if name.startswith("opentelemetry")])
    """
    assert run_script(code) == "[]\ncancelled\n"


def test_a_reply_is_plain_json_data():
    with fake_model([["é", ToolCall("", "now", "{}")]]) as model:
        chat = [{"role": "user", "content": "Hi"}]
        reply = model.generate(chat, tools=TOOLS, logprobs=2, prompt_logprobs=True)
    data = reply.to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    assert (data["text"], data["tool_calls"][0]["name"]) == ("é", "now")
    assert data["usage"]["total_tokens"] == len(data["prompt_logprobs"]) + len(data["logprobs"])
    assert [it["bytes"] for it in data["logprobs"][:2]] == [[0xC3], [0xA9]]
    public = {name for name in dir(reply) if not name.startswith("_")}
    assert public - data.keys() == {"message", "parsed", "to_dict"}
