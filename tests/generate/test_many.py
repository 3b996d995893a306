"""`generate_many`, on both kinds of model. Nothing is timed."""

import asyncio
import itertools
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing

import pytest
from pydantic import BaseModel
from tqdm import tqdm

from rushlight import AsyncModel, ContextLengthError, Grammar, GrammarError, Model
from rushlight._generate import many
from rushlight.testing import fake_model

SEEDED = {"seed": 3, "max_tokens": 6, "ignore_eos": True}
PROMPTS = [f"row {number} " * (1 + number % 7) for number in range(40)]
# This runs until it is cancelled.
ENDLESS = {"ignore_eos": True, "overflow": "shift"}


class Person(BaseModel):
    name: str


@pytest.fixture(params=["blocking", "async"])
def generate_many(request):
    """Either kind of call, as a blocking generator."""

    def awaited(model, prompts, **options):
        with asyncio.Runner() as runner:
            replies = AsyncModel(model._loaded).generate_many(prompts, **options)

            async def step():
                return await anext(replies, None)

            try:
                yield from iter(lambda: runner.run(step()), None)
            finally:
                runner.run(replies.aclose())

    return Model.generate_many if request.param == "blocking" else awaited


def counted(prompts, read):
    for prompt in prompts:
        read.append(prompt)
        yield prompt


def is_idle(model):
    stats = model.stats()
    return stats.running + stats.waiting + stats.paused + stats.kv_bytes == 0


def test_the_replies_are_those_of_generate_in_order(generate_many, model):
    replies = list(generate_many(model, iter(PROMPTS), stop=iter(["zzz"]), **SEEDED))
    assert [it.tokens for it in replies] == [model.generate(it, **SEEDED).tokens for it in PROMPTS]
    assert list(generate_many(model, [])) == []


def test_rows_draw_their_own_seeds(generate_many, model):
    assert len({reply.seed for reply in generate_many(model, ["a"] * 16, max_tokens=1)}) == 16


def test_a_fake_models_script_follows_the_rows(generate_many):
    names = [f"P{number}" for number in range(50)]
    with fake_model([{"name": name} for name in names]) as model:
        replies = list(generate_many(model, names, response_format=Person, request_id="job"))
    assert [reply.parsed for reply in replies] == [Person(name=name) for name in names]
    assert [reply.request_id for reply in replies] == [f"job-{at}" for at in range(50)]
    assert {request.options["priority"] for request in model.requests} == {1}


def test_a_schema_is_compiled_once(generate_many, model, monkeypatch):
    schemas, compile_ = [], Grammar.json_schema
    monkeypatch.setattr(Grammar, "json_schema", lambda it: schemas.append(it) or compile_(it))
    assert len(list(generate_many(model, PROMPTS, response_format=Person, max_tokens=2))) == 40
    assert schemas == [Person]


def test_a_failed_row_is_yielded_or_raised_in_its_place(generate_many, model, eventually):
    prompts = ["a", "b", [1] * 100_000, 5, "c"]
    outcomes = list(generate_many(model, prompts, return_exceptions=True, **SEEDED))
    kinds = [type(it).__name__ for it in outcomes]
    assert kinds == ["Reply", "Reply", "ContextLengthError", "TypeError", "Reply"]
    replies = generate_many(model, itertools.cycle(prompts), **SEEDED)
    assert [next(replies).text, next(replies).text] == [it.text for it in outcomes[:2]]
    with pytest.raises(ContextLengthError, match="at index 2"):
        next(replies)
    eventually(lambda: is_idle(model))


def test_each_row_has_the_timeout(generate_many, model):
    outcomes = generate_many(model, ["a", "b"], return_exceptions=True, timeout=0.02, **ENDLESS)
    assert [isinstance(it, TimeoutError) for it in outcomes] == [True, True]


def test_the_sources_own_error_comes_after_its_rows(generate_many, model):
    def source():
        yield from "ab"
        raise OSError("the disk")

    replies = generate_many(model, source(), return_exceptions=True, **SEEDED)
    assert [len(next(replies).tokens) for _ in range(2)] == [6, 6]
    with pytest.raises(OSError, match="the disk"):
        next(replies)


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ("one", {}, TypeError, "an iterable of prompts, not str"),
        (["a"], {"max_token": 1}, TypeError, "did you mean 'max_tokens'"),
        (["a"], {"priority": "low"}, TypeError, "priority must be an integer"),
        (["a"], {"max_tokens": -1}, ValueError, "max_tokens is -1"),
        (["a"], {"response_format": {"type": "nothing"}}, GrammarError, "at #/type"),
    ],
)
def test_a_wrong_call_is_not_a_failed_row(generate_many, model, prompts, options, error, message):
    with pytest.raises(error, match=message):
        list(generate_many(model, prompts, return_exceptions=True, **options))


def test_a_slow_row_stalls_no_other_but_bounds_what_is_read(generate_many, monkeypatch, eventually):
    monkeypatch.setattr(many, "MAX_AHEAD", 30)
    release, read = threading.Event(), []
    script = itertools.chain(["long " * 20_000], itertools.repeat("a"))
    with fake_model(script, max_concurrency=2, delay=0.001) as model:

        def end_the_first():
            eventually(lambda: model.stats().prompts == 30 and model.stats().running == 1)
            steps = model.stats().steps
            eventually(lambda: model.stats().steps > steps + 50)
            release.set()
            model.close()

        with ThreadPoolExecutor(1) as pool:
            ending = pool.submit(end_the_first)
            source = itertools.takewhile(lambda _: not release.is_set(), itertools.repeat("x"))
            outcomes = list(generate_many(model, counted(source, read), return_exceptions=True))
            ending.result()
    assert isinstance(outcomes[0], Exception)
    assert [reply.text for reply in outcomes[1:]] == ["a"] * 29 == ["a"] * (len(read) - 1)


def test_leaving_the_loop_frees_the_rows_in_flight(eventually):
    script = itertools.chain(["a"], itertools.repeat("long " * 2000))
    with fake_model(script, delay=0.01) as model:
        read = []
        for _ in model.generate_many(counted(itertools.repeat("x"), read)):
            break
        assert len(read) <= 2 * 16 + 1
        eventually(lambda: is_idle(model))
        assert model.stats().generated_tokens < 10_000


@pytest.mark.parametrize("how", ["break", "cancel", "aclose"])
def test_an_async_caller_that_leaves_frees_its_rows_and_tasks(how):
    async def main(model):
        replies = model.generate_many

        async def consume():
            if how == "aclose":
                async with aclosing(replies(itertools.repeat("x"))) as it:
                    return await anext(it)
            async for _ in replies(itertools.repeat("x")):
                if how == "break":
                    break

        task = asyncio.create_task(consume())
        async with asyncio.timeout(60):
            while model.stats().generated_tokens < 40 and not task.done():  # noqa: ASYNC110
                await asyncio.sleep(0.002)
            task.cancel() if how == "cancel" else await task
            while len(asyncio.all_tasks()) > 1 or not is_idle(model):  # noqa: ASYNC110
                await asyncio.sleep(0.002)

    script = itertools.chain(["a"], itertools.repeat("long " * 2000))
    with fake_model(script, delay=0.01) as model:
        asyncio.run(main(AsyncModel(model._loaded)))
        assert model.stats().generated_tokens < 10_000


def test_an_async_source_may_wait_for_earlier_replies(model):
    async def main():
        prompts, texts = asyncio.Queue(), []

        async def source():
            while (prompt := await prompts.get()) is not None:
                yield prompt

        prompts.put_nowait("a")
        async for reply in AsyncModel(model._loaded).generate_many(source(), **SEEDED):
            texts.append(reply.text)
            prompts.put_nowait("b" if len(texts) == 1 else None)
        return texts

    assert asyncio.run(main()) == [model.generate(it, **SEEDED).text for it in "ab"]


def test_a_database_cursor_is_read_on_its_own_thread(generate_many, model):
    with closing(sqlite3.connect(":memory:")) as database:
        prompts = (text for [text] in database.execute("VALUES ('a'), ('b')"))
        assert len(list(generate_many(model, prompts, **SEEDED))) == 2


@pytest.mark.parametrize("options", [{}, {"priority": 0, "prompt_logprobs": True}])
def test_calls_at_once_never_overload_the_smallest_queue(generate_many, model_file, options):
    with Model.load(model_file, max_concurrency=1, max_queue=0) as model:
        expected = [model.generate(it, **SEEDED).text for it in PROMPTS[:10]]

        def call(_):
            return [it.text for it in generate_many(model, PROMPTS[:10], **SEEDED, **options)]

        # A stream that nobody reads holds the queue's only place.
        with model.stream("x", **ENDLESS), ThreadPoolExecutor(4) as pool:
            assert list(pool.map(call, range(4))) == [expected] * 4


def test_progress_counts_the_rows_on_stderr(generate_many, model, capsys):
    list(generate_many(model, PROMPTS, max_tokens=1))
    assert capsys.readouterr() == ("", "")
    list(generate_many(model, PROMPTS, max_tokens=1, progress=True))
    out, err = capsys.readouterr()
    assert (out, "0/40" in err) == ("", True)


def test_a_wrapper_may_not_know_its_length(generate_many, model):
    prompts = tqdm((prompt for prompt in "ab"), disable=True)
    assert len(list(generate_many(model, prompts, **SEEDED))) == 2


def test_a_tables_column_names_are_not_taken_for_prompts(generate_many, model):
    table = pytest.importorskip("pandas").DataFrame({"prompt": ["a", "b"]})
    with pytest.raises(TypeError, match="one of its columns"):
        list(generate_many(model, table, **SEEDED))
    assert len(list(generate_many(model, table["prompt"], **SEEDED))) == 2
