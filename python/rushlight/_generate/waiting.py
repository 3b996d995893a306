"""Waits for the engine's output, on a thread or in an event loop.

A wait that is interrupted, by Ctrl-C or by a task's cancellation, cancels its request.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary, ref

from .. import _core
from .._errors import RushlightError
from .._monitor.record import RequestRecord

if TYPE_CHECKING:
    import asyncio

    import numpy as np
    from numpy.typing import NDArray

    Numbers: TypeAlias = NDArray[np.float32]

T = TypeVar("T")
Procedure: TypeAlias = Generator[_core.RequestHandle, "Numbers", T]
"""A computation over several requests, written once for both `run` and `arun`.

It is a generator that yields each request whose output it needs, and is sent that output.
"""
Poll = Callable[[_core.Waker], T | None]
"""A `poll_*` method of a request. It returns a result, or `None` after registering the waker."""

# How often a relay thread checks whether its event loop has closed, which no callback reports.
_RELAY_SECONDS = 1.0


def block(request: _core.RequestHandle, poll: Poll[T]) -> T:
    """Blocks this thread, without the GIL, until `poll` has a result."""
    wakeups = _core.ThreadWakeups()
    waker = wakeups.waker()
    try:
        while (result := poll(waker)) is None:
            wakeups.wait()
    except BaseException:
        request.cancel()
        raise
    return result


async def suspend(request: _core.RequestHandle, poll: Poll[T]) -> T:
    """Suspends this task until `poll` has a result."""
    import asyncio  # It takes a while to import, and blocking calls never need it.

    loop = asyncio.get_running_loop()
    watcher = _watchers.get(loop) or _watchers.setdefault(loop, _LoopWatcher(loop))
    key = next(watcher.keys)
    waker = watcher.wakeups.waker(key)
    try:
        while (result := poll(waker)) is None:
            await watcher.wait(loop, key, request.time_left())
    except BaseException:
        request.cancel()
        raise
    return result


def finite(numbers: Numbers) -> Numbers:
    """Returns `numbers`, or raises if any is NaN or infinite."""
    if not (math.isfinite(numbers.min()) and math.isfinite(numbers.max())):
        raise RushlightError("the model computed NaN or infinity; its weights are probably damaged")
    return numbers


def run(procedure: Procedure[T], record: RequestRecord | None = None) -> T:
    """Runs a procedure to its end, blocking for each request. `record` counts their usage."""
    with closing(procedure):
        step = _advance(procedure, None)
        while isinstance(step, _core.RequestHandle):
            if record:
                record.track(step)
            step = _advance(procedure, block(step, step.poll_numbers))
        return step


async def arun(procedure: Procedure[T], inputs: object, record: RequestRecord | None = None) -> T:
    """Runs a procedure to its end, awaiting each request. Its own code runs on the pool, in the
    lane for the size of its `inputs`. `record` counts their usage."""
    from .._work import pool

    try:
        step = await pool.run(partial(_advance, procedure, None), inputs, repeatable=False)
        while isinstance(step, _core.RequestHandle):
            if record:
                record.track(step)
            numbers = await suspend(step, step.poll_numbers)
            step = await pool.run(partial(_advance, procedure, numbers), numbers, repeatable=False)
        return step
    finally:
        # A generator that a thread is still running can't be closed. Dropping it ends its requests.
        with suppress(ValueError):
            procedure.close()


def _advance(procedure: Procedure[T], numbers: Any) -> _core.RequestHandle | T:
    """Runs a procedure up to its next request, and returns that or else its result."""
    try:
        return procedure.send(numbers)
    except StopIteration as end:
        result: T = end.value
        return result


class _LoopWatcher:
    """Wakes the tasks of one event loop when the engine has output for them.

    The engine thread never takes the GIL. It records a waiting task's key and writes a byte to a
    socket, which the loop watches.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.wakeups = _core.LoopWakeups()
        self.keys = itertools.count()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        try:
            loop.add_reader(self.wakeups.fileno(), self._on_readable)
        except NotImplementedError:
            threading.Thread(
                target=self._relay, args=(ref(loop),), name="rushlight-relay", daemon=True
            ).start()

    async def wait(self, loop: asyncio.AbstractEventLoop, key: int, limit: float | None) -> None:
        """Waits until the engine wakes `key`, or for `limit` seconds."""
        self._waiting[key] = loop.create_future()
        timer = None if limit is None else loop.call_later(limit, self._wake, key)
        try:
            await self._waiting[key]
        finally:
            del self._waiting[key]
            if timer:
                timer.cancel()

    def _on_readable(self) -> None:
        for key in self.wakeups.take_woken():
            self._wake(key)

    def _relay(self, weak_loop: ref[asyncio.AbstractEventLoop]) -> None:
        """Watches the socket on a thread, for a loop that can't, such as Windows' default one.

        A task that read the socket would be cancelled with the caller's, or be left pending.
        """
        import selectors

        with selectors.DefaultSelector() as selector:
            selector.register(self.wakeups.fileno(), selectors.EVENT_READ)
            while True:
                selector.select(_RELAY_SECONDS)
                if (loop := weak_loop()) is None or loop.is_closed():
                    return
                try:
                    for key in self.wakeups.take_woken():
                        loop.call_soon_threadsafe(self._wake, key)
                except RuntimeError:  # It has closed since.
                    return
                del loop

    def _wake(self, key: int) -> None:
        if (future := self._waiting.get(key)) and not future.done():
            future.set_result(None)


_watchers: WeakKeyDictionary[asyncio.AbstractEventLoop, _LoopWatcher] = WeakKeyDictionary()
