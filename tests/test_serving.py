"""Many requests at once: threads, tasks, backpressure, cancellation and the process's life."""

import asyncio
import collections.abc
import gc
import os
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from rushlight import AsyncModel, ContextLengthError, Model, OverloadedError, RushlightError

LONG = {"max_tokens": 150, "ignore_eos": True, "seed": 7}
# Far more than a test waits for, in steps that each take little time.
ENDLESS = [5] * 500_000
ROOMY = {"context_length": 600_000, "batch_tokens": 16}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc or affinity")


def idle(model):
    stats = model.stats()
    return stats.running + stats.waiting + stats.paused + stats.kv_bytes == 0


def run_script(code, model_file):
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(code), model_file]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("limits", [{}, {"max_concurrency": 2}, {"kv_memory": 256 * 200}], ids=str)
def test_streams_pulled_in_turn_or_from_threads_equal_their_solo_runs(model_file, limits):
    prompts = ["a", "bb", "the", "other", "x" * 40]
    with Model.load(model_file, **limits) as model:
        solo = [model.generate(prompt, **LONG) for prompt in prompts]
        streams = [model.stream(prompt, **LONG) for prompt in prompts]
        texts = zip(*([c.text for c in row] for row in zip(*streams, strict=True)), strict=True)
        assert ["".join(text) for text in texts] == [reply.text for reply in solo]
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda prompt: model.generate(prompt, **LONG), prompts)) == solo


def test_tasks_in_several_event_loops_equal_their_solo_runs(model, model_file):
    shared = asyncio.run(AsyncModel.load(model_file))

    async def client(prompt):
        async with shared.stream(prompt, **LONG) as stream:
            assert isinstance(stream, collections.abc.AsyncGenerator)
            text = "".join([chunk.text async for chunk in stream])
            assert await stream.result() == await shared.generate(prompt, **LONG)
        return text

    async def clients(prompts):
        assert np.array_equal(await shared.logits([1, 2]), model.logits([1, 2]))
        return await asyncio.gather(*map(client, prompts))

    groups = [[f"{loop} {task}" for task in range(12)] for loop in range(3)]
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda prompts: asyncio.run(clients(prompts)), groups))
    assert texts == [[model.generate(p, **LONG).text for p in prompts] for prompts in groups]


def test_an_unread_stream_pauses_alone(model, eventually):
    stream = model.stream("a", **LONG).start()
    eventually(lambda: model.stats().paused == 1)
    reply = model.generate("a", **LONG)
    assert model.stats().generated_tokens == 150 + 64
    assert next(stream).tokens == reply.tokens[:1]
    assert stream.result() == reply


def test_admission_is_bounded_and_a_closed_stream_frees_its_place(model_file):
    with Model.load(model_file, max_concurrency=1, max_queue=1) as model:
        streams = [model.stream("a", **LONG).start() for _ in range(2)]
        with pytest.raises(OverloadedError, match="max_queue"):
            model.generate("a")
        streams[0].close()
        for _ in range(20):
            model.generate("a", max_tokens=1)
    with Model.load(model_file, max_concurrency=1, max_queue=None) as model:
        streams = [model.stream("a", max_tokens=1, ignore_eos=True).start() for _ in range(400)]
        assert all(len(stream.result().tokens) == 1 for stream in streams)


@pytest.mark.parametrize("how", ["aclose", "cancel", "drop", "timeout", "athrow"])
def test_abandoning_a_stream_stops_its_prefill(model_file, eventually, how):
    async def main():
        async with await AsyncModel.load(model_file, **ROOMY) as model:
            stream = await model.stream(ENDLESS, timeout=0.5 if how == "timeout" else None).start()
            if how == "drop":
                del stream
            elif how == "athrow":
                with pytest.raises(KeyError):
                    await stream.athrow(KeyError())
            else:
                reader = asyncio.ensure_future(anext(stream))
                await asyncio.sleep(0)
                if how == "aclose":
                    await stream.aclose()
                elif how == "cancel":
                    reader.cancel()
                errors = {"aclose": StopAsyncIteration, "cancel": asyncio.CancelledError}
                with pytest.raises(errors.get(how, TimeoutError)):
                    await reader
                assert [chunk async for chunk in stream] == []
            before = model.stats().prefill_tokens
            eventually(lambda: idle(model))
            assert model.stats().prefill_tokens <= before + 16

    asyncio.run(main())


def test_a_timeout_counts_the_queue_and_ends_an_unread_stream(model_file, eventually):
    with Model.load(model_file, max_concurrency=1, **ROOMY) as model:
        with model.stream(ENDLESS), pytest.raises(TimeoutError):
            model.generate("a", timeout=0.05)
        unread = model.stream("a", timeout=0.2, **LONG).start()
        eventually(lambda: idle(model))
        with pytest.raises(TimeoutError):
            unread.result()


def test_a_stream_does_nothing_until_started_and_then_reports_errors(model_file):
    async def main():
        model = await AsyncModel.load(model_file, context_length=32)
        stream = model.stream([1] * 99)
        with pytest.raises(ContextLengthError):
            await stream.start()
        unstarted = model.stream("a")
        await unstarted.aclose()
        assert [chunk async for chunk in unstarted] == []
        with pytest.raises(RushlightError, match="closed"):
            await unstarted.result()
        assert model.stats().steps == 0

    asyncio.run(main())


def test_closing_a_model_fails_its_requests(model):
    stream = model.stream("a", **LONG).start()
    model.close()
    model.close()
    for call in (lambda: list(stream), lambda: model.generate("a"), lambda: model.logits([1])):
        with pytest.raises(RushlightError, match="closed"):
            call()


@on_linux
def test_threads_sleep_when_idle_and_leave_with_the_last_reference(model_file, eventually):
    def states():
        found = []
        for task in Path("/proc/self/task").iterdir():
            with suppress(OSError):
                found += re.findall(r"\(rushlight.*\) (\w)", (task / "stat").read_text())
        return found

    gc.collect()
    eventually(lambda: not states())
    stream = Model.load(model_file, threads=3).stream("a", **LONG)
    assert len(stream.result().tokens) == 150
    eventually(lambda: states() == ["S"] * 3)
    del stream
    eventually(lambda: not states())


@on_linux
def test_event_loops_leave_no_descriptors_behind(model_file, eventually):
    def descriptors():
        gc.collect()
        return len(list(Path("/proc/self/fd").iterdir()))

    model = asyncio.run(AsyncModel.load(model_file))
    before = descriptors()
    for _ in range(20):
        asyncio.run(model.generate("a", max_tokens=3))
    eventually(lambda: descriptors() <= before)


@on_linux
def test_threads_default_to_the_affinity(model_file):
    code = f"""
        import os, sys, rushlight
        os.sched_setaffinity(0, {{{min(os.sched_getaffinity(0))}}})
        print(rushlight.Model.load(sys.argv[1]).info.threads)
    """
    assert run_script(code, model_file) == "1\n"


def test_other_threads_run_during_a_blocking_call_and_ctrl_c_ends_it(model_file):
    code = """
        import logging, os, signal, sys, threading, rushlight
        logging.disable()
        model = rushlight.Model.load(sys.argv[1], context_length=600_000)
        def interrupt():
            while model.stats().prefill_tokens == 0:
                pass
            os.kill(os.getpid(), signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        try:
            model.generate([5] * 500_000)
        except KeyboardInterrupt:
            print(len(model.generate("a", max_tokens=2, ignore_eos=True).tokens))
    """
    assert run_script(code, model_file) == "2\n"


def test_exit_in_the_middle_of_a_stream_is_clean(model_file):
    code = """
        import asyncio, sys, rushlight
        async def main():
            global stream
            model = await rushlight.AsyncModel.load(sys.argv[1])
            stream = model.stream("a", ignore_eos=True)
            print(len((await anext(stream)).tokens))
        asyncio.run(main())
    """
    assert [run_script(code, model_file) for _ in range(10)] == ["1\n"] * 10


def test_a_forked_child_is_told_to_load_its_own(model_file):
    code = """
        import os, sys, rushlight
        model = rushlight.Model.load(sys.argv[1])
        stream = model.stream("a", ignore_eos=True, max_tokens=200).start()
        if os.fork() == 0:
            for call in (lambda: model.generate("a"), stream.result):
                try:
                    call()
                except rushlight.RushlightError as error:
                    print("after the fork" in str(error))
            model.close()
            model = rushlight.Model.load(sys.argv[1])
            print(model.generate("a", max_tokens=1, ignore_eos=True).finish_reason)
            sys.exit()
        print(os.wait()[1], len(stream.result().tokens))
    """
    assert run_script(code, model_file).split() == ["True", "True", "length", "0", "200"]
