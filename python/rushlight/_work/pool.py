"""A fixed set of threads on which cheap work never waits behind dear work.

What a request costs to prepare isn't known until it is tried, so this is a multilevel feedback
queue. Work starts in the first lane. If its input is large, or it uses up the lane's time, it is
started anew in the next. The host's default executor is never used.
"""

import asyncio
import contextvars
import math
import os
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from .job import Interrupted, Job
from .lane import Lane
from .size import exceeds

T = TypeVar("T")


_lanes: list[Lane] = []


def _make_lanes() -> None:
    # A chat of some pages stays in the first, and a document of 200 pages in the second.
    _lanes[:] = [
        Lane("quick", threads=2, size=32 << 10, seconds=0.025),
        Lane("medium", threads=1, size=1 << 20, seconds=0.5),
        Lane("slow", threads=1, size=None, seconds=math.inf),
    ]


_make_lanes()
if hasattr(os, "register_at_fork"):
    # A forked child has none of its parent's threads.
    os.register_at_fork(after_in_child=_make_lanes)


async def run(
    work: Callable[[], T],
    inputs: object = None,
    *,
    size: int = 0,
    repeatable: bool = True,
    queue_limit: int | None = None,
    priority: int = 0,
) -> T:
    """Awaits `work()`. If the task is cancelled, the work stops at its next checkpoint.

    The size of `inputs`, or else `size` in characters, decides where it starts. Unless it is
    `repeatable`, it is never started anew. `queue_limit` bounds the queue of each later lane.
    Within a lane, work with a lower `priority` goes first.
    """
    context = contextvars.copy_context()
    for index, lane in enumerate(_lanes):
        if lane.size is not None and size > lane.size:
            continue
        job = Job(lane.seconds if repeatable else math.inf)
        # A cancelled attempt stays in its lane's queue, but mustn't keep its input alive.
        attempt = [(work, inputs)]
        try:
            with lane.place(queue_limit if index > 0 else None, priority):
                task = partial(context.run, _try, attempt, job, lane.size)
                results = await asyncio.wrap_future(lane.submit(task, priority))
        finally:
            job.cancelled = True
            attempt.clear()
        if results:
            return results[0]
    raise AssertionError("the last lane has no limits")


def start(work: Callable[[], None]) -> None:
    """Runs work that can't fail, and that nobody waits for, in the last lane."""
    _lanes[-1].submit(work, priority=0)


def _try(attempt: list[tuple[Callable[[], T], object]], job: Job, size: int | None) -> list[T]:
    """Returns the result alone in a list, or an empty list if the work is beyond this lane."""
    try:
        with job.running():
            return [work() for work, it in attempt[:] if size is None or not exceeds(it, size)]
    except Interrupted:
        return []
