"""Life in a web process: threads, descriptors, the GIL, signals, forks and the exit."""

import asyncio
import gc
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from platforms import on_linux, on_posix, run_on_other_loop, run_without_readers
from rushlight import AsyncModel, Grammar, Model, Snapshot
from scripts import run_script

LONG = {"max_tokens": 150, "ignore_eos": True, "seed": 7}


def lets_others_run(work):
    """Whether another thread gets the GIL during `work`, when no thread is made to give it up."""
    ticks, done = [], threading.Event()

    def tick():
        while not done.wait(0.0001):
            ticks.append(None)

    usual, ticker = sys.getswitchinterval(), threading.Thread(target=tick)
    sys.setswitchinterval(1000)
    ticker.start()
    try:
        before = len(ticks)
        return any((work(), len(ticks) > before)[1] for _ in range(200))
    finally:
        done.set()
        ticker.join()
        sys.setswitchinterval(usual)


def test_all_real_work_releases_the_gil(model, model_file, tmp_path):
    snapshot, path, counter = model.prefill([5] * 2000), tmp_path / "saved", iter(range(10**6))
    data = snapshot.to_bytes()
    schema = {"properties": {f"p{n}": {"pattern": f"a{n}"} for n in range(50)}}
    works = {
        "load": lambda: Model.load(model_file),
        "compile": lambda: Grammar.json_schema(schema | {"title": str(next(counter))}),
        "prefill": lambda: model.prefill([5] * 500, cache_salt=str(next(counter))),
        "decode": lambda: model.generate("a", **LONG),
        "save": lambda: snapshot.save(path),
        "verify": lambda: Snapshot.load(path),
        "to_bytes": snapshot.to_bytes,
        "from_buffer": lambda: Snapshot.from_buffer(data),
    }
    assert [name for name, work in works.items() if not lets_others_run(work)] == []
    assert not lets_others_run(lambda: sum(range(10_000)))


def test_the_standard_descriptors_stay_as_they_are_during_the_work(model_file, tmp_path):
    def work():
        for number in range(5):
            with Model.load(model_file, quantize="q4_0") as model:
                Grammar.json_schema({"pattern": f"a.{{9}}{number}"})
                model.prefill([5] * 500).save(tmp_path / "saved")
                model.generate("a", **LONG)

    def targets():
        return os.fstat(1)[:3], os.fstat(2)[:3]

    before, seen = targets(), set()
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        while wait([working], timeout=0.0001).not_done:
            seen.add(targets())
    working.result()
    assert seen == {before}


def test_the_event_loop_runs_during_every_awaited_call(model_file):
    async def overtaken(call):
        """Whether a callback that was queued after the call began ran before it ended."""
        ran = []
        asyncio.get_running_loop().call_soon(ran.append, True)
        return await call, bool(ran)

    async def main():
        streams = [os.fstat(fd)[:3] for fd in (1, 2)]
        model, ran = await overtaken(AsyncModel.load(model_file))
        assert ran
        for call in (model.prefill("a"), model.generate("a", response_format=bool), model.aclose()):
            assert (await overtaken(call))[1]
        assert [os.fstat(fd)[:3] for fd in (1, 2)] == streams

    run_on_other_loop(main())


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
    run_on_other_loop(asyncio.sleep(0))  # libuv keeps a pipe for signals from its first loop on.
    before = descriptors()
    for run in [asyncio.run, run_on_other_loop, run_without_readers] * 10:
        run(model.generate("a", max_tokens=3))
    eventually(lambda: descriptors() <= before)


@on_linux
def test_threads_default_to_the_affinity(model_file):
    code = f"""
        import os, sys, rushlight
        os.sched_setaffinity(0, {{{min(os.sched_getaffinity(0))}}})
        print(rushlight.Model.load(sys.argv[1]).info.threads)
    """
    assert run_script(code, model_file) == "1\n"


@on_posix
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
            data = bytearray((await model.prefill("a" * 99)).to_bytes())
            snapshot = rushlight.Snapshot.from_buffer(data)
            stream = model.stream("a" * 99, ignore_eos=True, snapshot=snapshot)
            print(len((await anext(stream)).tokens))
        asyncio.run(main())
    """
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: run_script(code, model_file), range(50))) == ["1\n"] * 50


@on_posix
def test_a_forked_child_is_told_to_load_its_own(model_file):
    code = """
        import os, sys, rushlight
        model = rushlight.Model.load(sys.argv[1])
        stream = model.stream("a", ignore_eos=True, max_tokens=200).start()
        snapshot = model.prefill("a" * 40)
        if os.fork() == 0:
            for call in (lambda: model.generate("a"), stream.result, stream.snapshot):
                try:
                    call()
                except rushlight.RushlightError as error:
                    print("after the fork" in str(error))
            model.close()
            model = rushlight.Model.load(sys.argv[1])
            print(model.generate("a" * 41, max_tokens=1, snapshot=snapshot).usage.cached_tokens)
            sys.exit()
        print(os.wait()[1], len(stream.result().tokens))
    """
    assert run_script(code, model_file).split() == ["True", "True", "True", "40", "0", "200"]
