"""Waits for the engine, on a thread or in an event loop. A wait that is interrupted cancels."""

import asyncio
import itertools
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

from . import _core

T = TypeVar("T")
Poll = Callable[[_core.Waker], T | None]


def block(request: _core.Request, poll: Poll[T]) -> T:
    latch = _core.Latch()
    waker = latch.waker()
    try:
        while (result := poll(waker)) is None:
            latch.wait()
    except BaseException:
        request.cancel()
        raise
    return result


async def suspend(request: _core.Request, poll: Poll[T]) -> T:
    loop = asyncio.get_running_loop()
    porter = _porters.get(loop) or _porters.setdefault(loop, _Porter(loop))
    key = next(porter.keys)
    waker = porter.doorbell.waker(key)
    try:
        while (result := poll(waker)) is None:
            await porter.wait(loop, key, request.time_left())
    except BaseException:
        request.cancel()
        raise
    return result


class _Porter:
    """Answers one event loop's doorbell, and wakes the tasks that it was rung for."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.doorbell = _core.Doorbell()
        self.keys = itertools.count()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.doorbell.fileno(), self._answer)

    async def wait(self, loop: asyncio.AbstractEventLoop, key: int, limit: float | None) -> None:
        self._waiting[key] = loop.create_future()
        timer = None if limit is None else loop.call_later(limit, self._wake, key)
        try:
            await self._waiting[key]
        finally:
            del self._waiting[key]
            if timer:
                timer.cancel()

    def _answer(self) -> None:
        for key in self.doorbell.answer():
            self._wake(key)

    def _wake(self, key: int) -> None:
        if (future := self._waiting.get(key)) and not future.done():
            future.set_result(None)


_porters: WeakKeyDictionary[asyncio.AbstractEventLoop, _Porter] = WeakKeyDictionary()
