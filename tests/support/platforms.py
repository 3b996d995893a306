"""Marks for tests that need a certain system, and the kinds of event loop."""

import asyncio
import sys

import pytest

WINDOWS = sys.platform == "win32"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc or affinity")
on_posix = pytest.mark.skipif(WINDOWS, reason="uses POSIX's processes, signals or files")
NO_SUCH_FILE = r".*\(os error [23]\)" if WINDOWS else "No such file"


class LoopWithoutReaders(asyncio.SelectorEventLoop):
    """Lacks what Windows' default loop lacks."""

    def add_reader(self, *arguments):
        raise NotImplementedError


def run_without_readers(main):
    with asyncio.Runner(loop_factory=LoopWithoutReaders) as runner:
        return runner.run(main)


def run_on_other_loop(main):
    """On uvloop, or where there is none, on the selector loop, which isn't the default there."""
    if WINDOWS:
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            return runner.run(main)
    import uvloop

    return uvloop.run(main)
