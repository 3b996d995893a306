"""Joins a stream's events into few writes.

A write to a socket, with the client's wake-up, costs a tenth of a small model's token, and takes
that from the cores that the model is using.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from starlette.types import Send

# The least time between writes. A stream that is slower than this is never held back.
_INTERVAL_SECONDS = 0.025
# These go out at once. They have a protocol's opening events and the first token.
_PROMPT_WRITES = 2
# Beyond this, `write` waits for the client, so that a slow one pauses its generation.
_MOST_PENDING_BYTES = 16 << 10


class PacedWriter:
    """Sends the body of one response."""

    _send: Send
    _pacer: asyncio.Task[None]

    def __init__(self) -> None:
        self._pending = bytearray()
        self._has_more, self._sending = asyncio.Event(), asyncio.Lock()
        self._is_closed = False

    @contextmanager
    def sending_to(self, send: Send) -> Iterator[None]:
        self._send, self._pacer = send, asyncio.create_task(self._pace())
        try:
            yield
        finally:
            if not self._pacer.cancel():
                self._pacer.exception()  # Marks it as seen: `write` has raised it, or nobody cares.

    async def write(self, data: bytes) -> None:
        """Queues `data`, or raises the error with which an earlier write failed."""
        if self._pacer.done():
            self._pacer.result()
        self._pending += data
        self._has_more.set()
        if len(self._pending) > _MOST_PENDING_BYTES:
            await self._flush()

    async def finish(self, end: bytes) -> None:
        """Sends what is pending and `end` at once, as the last of the body."""
        async with self._sending:
            await self._send({"type": "http.response.body", "body": self.close() + end})

    def close(self) -> bytes:
        """Keeps anything more from being sent, and returns what was pending."""
        self._is_closed = True
        return self._take()

    async def _pace(self) -> None:
        for writes in count(1):
            await self._has_more.wait()
            await self._flush()
            if writes >= _PROMPT_WRITES:
                await asyncio.sleep(_INTERVAL_SECONDS)

    async def _flush(self) -> None:
        async with self._sending:
            if (body := self._take()) and not self._is_closed:
                await self._send({"type": "http.response.body", "body": body, "more_body": True})

    def _take(self) -> bytes:
        body = bytes(self._pending)
        self._pending.clear()
        self._has_more.clear()
        return body
