"""Measures this process: its memory, and how promptly its event loop runs."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

TICK = 0.01


def memory(field: str, file: str = "/proc/self/status") -> int:
    """In bytes, from a line of such a file."""
    status = dict(line.split(":", 1) for line in Path(file).read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def count(folder: str) -> int:
    """Of `task`, the threads; of `fd`, the descriptors."""
    return len(list(Path("/proc/self", folder).iterdir()))


@asynccontextmanager
async def ticker() -> AsyncIterator[list[float]]:
    """Gathers the seconds by which each sleep of 10 ms ends late."""
    lags: list[float] = []
    running = True

    async def tick() -> None:
        while running:
            start = time.perf_counter()
            await asyncio.sleep(TICK)
            lags.append(time.perf_counter() - start - TICK)

    task = asyncio.create_task(tick())
    await asyncio.sleep(0)
    try:
        yield lags
    finally:
        running = False
        await task
