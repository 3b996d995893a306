"""One lane of the pool: a few threads, and the work that waits for them in order of priority."""

import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from .._errors import OverloadedError

T = TypeVar("T")

OLDEST_EVERY = 8
"""One start in so many goes to the oldest work, whatever its priority, so that none starves."""


class _Waiting(NamedTuple):
    number: int
    """Counts up in order of arrival."""
    work: Callable[[], Any]
    future: Future[Any]


class Lane:
    """Takes an input of up to `size` characters, for up to so many `seconds` of CPU time."""

    def __init__(self, name: str, threads: int, size: int | None, seconds: float) -> None:
        self.size, self.seconds = size, seconds
        self._executor = ThreadPoolExecutor(threads, f"rushlight-{name}")
        self._lock = threading.Lock()
        self._places = Counter[int]()
        self._waiting: dict[int, deque[_Waiting]] = {}
        self._arrivals, self._starts = itertools.count(), itertools.count(1)

    @contextmanager
    def place(self, limit: int | None, priority: int) -> Iterator[None]:
        """Holds a place in the lane's queue, or raises if that is full for this `priority`."""
        with self._lock:
            if limit is not None and self._is_full(limit, priority):
                raise OverloadedError(
                    f"{limit} large requests are already being prepared; retry later, "
                    "or raise max_queue"
                )
            self._places[priority] += 1
        try:
            yield
        finally:
            with self._lock:
                self._places[priority] -= 1
                if not self._places[priority]:
                    del self._places[priority]

    def _is_full(self, limit: int, priority: int) -> bool:
        """As in the engine's queue, less urgent work doesn't count, and the priorities on one side
        of 0 have twice the limit between them."""
        places = self._places.items()
        as_urgent = sum(count for other, count in places if other <= priority)
        on_its_side = sum(count for other, count in places if other * priority > 0)
        return as_urgent >= limit or on_its_side >= 2 * limit

    def submit(self, work: Callable[[], T], priority: int) -> Future[T]:
        """Queues `work`. Cancelling the result keeps it from starting."""
        future = Future[T]()
        with self._lock:
            waiting = _Waiting(next(self._arrivals), work, future)
            self._waiting.setdefault(priority, deque()).append(waiting)
        # Which work runs is decided only once a thread is free.
        self._executor.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        _, work, future = self._take_next()
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            # The error's traceback has this frame, and a cycle would keep the work's input alive.
            del work, future

    def _take_next(self) -> _Waiting:
        with self._lock:
            if next(self._starts) % OLDEST_EVERY:
                priority = min(self._waiting)
            else:
                priority = min(self._waiting, key=lambda it: self._waiting[it][0].number)
            queue = self._waiting[priority]
            if len(queue) == 1:
                del self._waiting[priority]
            return queue.popleft()
