"""What only Windows needs, tried on every system, and what an import brings along."""

import asyncio
import ctypes
import gc
import io
import struct
import sys
import threading
from types import SimpleNamespace

import pytest

from platforms import LoopWithoutReaders, run_without_readers
from rushlight import AsyncModel, _cli
from rushlight._generate import waiting
from rushlight._load import sources, system
from scripts import run_script


@pytest.fixture
def pretend(monkeypatch):
    """Changes the platform for one module alone."""

    def change(module, platform, **more):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform=platform, **more))

    return change


def relays():
    return [thread for thread in threading.enumerate() if thread.name == "rushlight-relay"]


def test_a_loop_without_readers_times_out_cancels_and_gets_no_task(model_file):
    async def main():
        options = {"context_length": 600_000, "batch_tokens": 16}
        async with await AsyncModel.load(model_file, **options) as model:
            with pytest.raises(TimeoutError):
                await model.generate([5] * 500_000, timeout=0.05)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(model.generate([5] * 500_000), 0.05)
            assert len((await model.generate("a", max_tokens=9, ignore_eos=True)).tokens) == 9
            assert asyncio.all_tasks() == {asyncio.current_task()}

    run_without_readers(main())


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("closed", [True, False])
def test_one_relay_serves_a_loop_until_that_ends(model_file, monkeypatch, eventually, closed):
    monkeypatch.setattr(waiting, "_RELAY_SECONDS", 0.01)
    eventually(lambda: not relays())
    loop = LoopWithoutReaders()
    model = asyncio.run(AsyncModel.load(model_file))
    for _ in range(3):
        loop.run_until_complete(model.generate("a", max_tokens=3))
        assert len(relays()) == 1
    if closed:
        loop.close()
    else:
        del loop
    eventually(lambda: (gc.collect(), not relays())[1])


def test_a_relay_lets_the_process_exit(model_file):
    code = """
        import asyncio, sys, rushlight
        class Loop(asyncio.SelectorEventLoop):
            add_reader = asyncio.AbstractEventLoop.add_reader
        loop = Loop()
        model = loop.run_until_complete(rushlight.AsyncModel.load(sys.argv[1]))
        stream = model.stream("a", ignore_eos=True)
        print(len(loop.run_until_complete(anext(stream)).tokens))
    """
    assert run_script(code, model_file) == "1\n"


@pytest.mark.parametrize(
    ("source", "on_windows", "elsewhere"),
    [
        (r"C:\absent\model", True, False),
        ("c:/absent/model", True, False),
        ("D:absent", True, False),
        (r"absent\model", True, False),
        (r"\absent", True, False),
        ("./absent", True, True),
        ("owner/name", False, False),
        ("owner/name:Q4_K_M", False, False),
        ("name:Q4_K_M", False, False),
    ],
)
def test_drives_and_backslashes_make_a_path_on_windows(pretend, source, on_windows, elsewhere):
    for platform, local in [("win32", on_windows), ("linux", elsewhere)]:
        pretend(sources, platform)
        assert sources._is_local(source) == local


def test_the_cache_is_in_local_app_data_on_windows(pretend, monkeypatch, tmp_path):
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    pretend(system, "win32")
    assert system.cache_folder() == tmp_path / "cache"
    monkeypatch.delenv("RUSHLIGHT_CACHE")
    assert system.cache_folder() == tmp_path / "rushlight"
    pretend(system, "darwin")
    assert system.cache_folder().parts[-2:] == (".cache", "rushlight")


def test_limits_need_no_cgroups(pretend, monkeypatch, tmp_path):
    assert system.memory_limit(tmp_path) > 1 << 28

    def fill(status):
        assert (ctypes.sizeof(status), *struct.unpack_from("<I", status)) == (64, 64)
        struct.pack_into("<IIQQ", status, 0, 64, 50, 16 << 30, 8 << 30)
        return 1

    windows = SimpleNamespace(kernel32=SimpleNamespace(GlobalMemoryStatusEx=fill))
    monkeypatch.setattr(ctypes, "windll", windows, raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 12)
    pretend(system, "win32")
    assert (system.memory_limit(tmp_path), system.cpu_limit(tmp_path)) == (16 << 30, 12)


@pytest.mark.parametrize(
    ("platform", "chosen", "written"),
    [("win32", "", "utf-8"), ("win32", "cp1252", "cp1252"), ("linux", "", "cp1252")],
)
def test_a_pipe_gets_utf_8_on_windows(pretend, monkeypatch, platform, chosen, written):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\n", write_through=True)
    monkeypatch.setattr(sys, "stdout", pipe)
    monkeypatch.setenv("PYTHONIOENCODING", chosen)
    pretend(_cli, platform, stdout=pipe)
    assert _cli.main(["grammar", "sample", "--regex", "é", "-n1"]) == 0
    assert pipe.buffer.getvalue() == "é\n".encode(written)


@pytest.mark.parametrize("module", ["rushlight", "rushlight._cli"])
def test_an_import_loads_only_the_standard_library(module):
    code = f"""
        import sys
        before = set(sys.modules)
        import {module}
        loaded = {{name.partition(".")[0] for name in sys.modules.keys() - before}}
        print(*loaded - sys.stdlib_module_names)
    """
    assert run_script(code) == "rushlight\n"


def test_blocking_calls_do_without_asyncio(model_file):
    code = """
        import sys, rushlight
        rushlight.Model.load(sys.argv[1]).generate("a", max_tokens=1)
        print("asyncio" in sys.modules)
    """
    assert run_script(code, model_file) == "False\n"
