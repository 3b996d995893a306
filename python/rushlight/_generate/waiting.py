"""Waits for the engine, on a thread or in an event loop. A wait that is interrupted cancels."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary, ref

from .. import _core
from .._errors import RushlightError

if TYPE_CHECKING:
    import asyncio

    import numpy as np
    from numpy.typing import NDArray

    Numbers: TypeAlias = NDArray[np.float32]

T = TypeVar("T")
Procedure: TypeAlias = Generator[_core.Request, "Numbers", T]
"""Work of several requests. It yields each one whose numbers it needs, and is sent them."""
Poll = Callable[[_core.Waker], T | None]

# How long a relay may outlive its event loop, which tells nobody that it has closed.
_RELAY_SECONDS = 1.0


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
    import asyncio  # It takes a while to import, and blocking calls never need it.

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


def finite(numbers: Numbers) -> Numbers:
    if not (math.isfinite(numbers.min()) and math.isfinite(numbers.max())):
        raise RushlightError("the model computed NaN or infinity; its weights are probably damaged")
    return numbers


def run(procedure: Procedure[T]) -> T:
    with closing(procedure):
        step = _advance(procedure, None)
        while isinstance(step, _core.Request):
            step = _advance(procedure, block(step, step.poll_numbers))
        return step


async def arun(procedure: Procedure[T]) -> T:
    """Its own work, between the requests, is done on a thread."""
    import asyncio

    try:
        step = await asyncio.to_thread(_advance, procedure, None)
        while isinstance(step, _core.Request):
            numbers = await suspend(step, step.poll_numbers)
            step = await asyncio.to_thread(_advance, procedure, numbers)
        return step
    finally:
        # If that thread is still in it, its requests end when it is dropped.
        with suppress(ValueError):
            procedure.close()


def _advance(procedure: Procedure[T], numbers: Any) -> _core.Request | T:
    try:
        return procedure.send(numbers)
    except StopIteration as end:
        result: T = end.value
        return result


class _Porter:
    """Answers one event loop's doorbell, and wakes the tasks that it was rung for."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.doorbell = _core.Doorbell()
        self.keys = itertools.count()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        try:
            loop.add_reader(self.doorbell.fileno(), self._answer)
        except NotImplementedError:
            threading.Thread(
                target=self._relay, args=(ref(loop),), name="rushlight-relay", daemon=True
            ).start()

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

    def _relay(self, weak_loop: ref[asyncio.AbstractEventLoop]) -> None:
        """Watches the doorbell for a loop that can't, such as the default one on Windows.

        A task that read the socket would be cancelled with the caller's, or be left pending.
        """
        import selectors

        with selectors.DefaultSelector() as selector:
            selector.register(self.doorbell.fileno(), selectors.EVENT_READ)
            while True:
                selector.select(_RELAY_SECONDS)
                if (loop := weak_loop()) is None or loop.is_closed():
                    return
                try:
                    for key in self.doorbell.answer():
                        loop.call_soon_threadsafe(self._wake, key)
                except RuntimeError:  # It has closed since.
                    return
                del loop

    def _wake(self, key: int) -> None:
        if (future := self._waiting.get(key)) and not future.done():
            future.set_result(None)


_porters: WeakKeyDictionary[asyncio.AbstractEventLoop, _Porter] = WeakKeyDictionary()
