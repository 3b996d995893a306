"""The two kinds of stream.

They are classes, because a generator that never started skips its cleanup, and web frameworks
don't always close what they iterate over. The work stops when the last reference goes.
"""

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Generic, NoReturn, Self

from .._errors import RushlightError
from .._results import Chunk, Parsed, Reply
from .._snapshot import Snapshot
from .generation import Generation
from .waiting import block, suspend


class _BaseStream:
    def __init__(self, job: Generation) -> None:
        self._job = job

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Like a generator, a stream is over once it has raised. A reader that is waiting when
        someone else closes the stream sees it end."""
        try:
            yield
        except BaseException as error:
            was_closed = self._job.closed
            self._job.close()
            if not (was_closed and isinstance(error, RushlightError)):
                raise

    def _check_sent(self, value: None) -> None:
        if value is not None:
            raise TypeError("a stream takes no values")

    def _throw(
        self,
        kind: type[BaseException] | BaseException,
        value: object,
        traceback: TracebackType | None,
    ) -> NoReturn:
        self._job.close()
        if isinstance(kind, BaseException):
            error = kind
        else:
            error = value if isinstance(value, kind) else kind() if value is None else kind(value)
        raise error.with_traceback(traceback or error.__traceback__)


class Stream(_BaseStream, Generator[Chunk, None, None], Generic[Parsed]):
    """A generation, chunk by chunk. Closing or dropping it stops the work."""

    def start(self) -> Self:
        """Validates and queues the request. Entering or iterating the stream does that too."""
        self._job.start()
        return self

    def result(self) -> Reply[Parsed]:
        """Runs to the end, and returns the whole reply, with the chunks already read."""
        request = self._job.start()
        return self._job.reply(block(request, request.poll_end))

    def snapshot(self, *, timeout: float | None = None) -> Snapshot:
        """All that `resume` needs to go on after the last chunk read. The stream goes on too."""
        request = self._job.bookmark(self._job.start(), timeout)
        return Snapshot._of(block(request, request.poll_snapshot), self._job.borrows)

    def close(self) -> None:
        """Stops the work. If it reads from a borrowed buffer, waits until it has let go of that."""
        self._job.close()
        if self._job.borrows and (request := self._job.request):
            block(request, request.poll_retired)

    def send(self, value: None, /) -> Chunk:
        self._check_sent(value)
        if not self._job.closed:
            with self._reading():
                request = self._job.start()
                for output in block(request, request.poll_chunk):
                    return self._job.chunk(output)
                if chunk := self._job.last_chunk():
                    return chunk
        raise StopIteration

    def throw(
        self,
        kind: type[BaseException] | BaseException,
        value: object = None,
        traceback: TracebackType | None = None,
        /,
    ) -> NoReturn:
        self._throw(kind, value, traceback)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(_BaseStream, AsyncGenerator[Chunk, None], Generic[Parsed]):
    """A generation, chunk by chunk. Closing, cancelling or dropping it stops the work."""

    async def start(self) -> Self:
        """Validates and queues the request, so that a handler can answer 4xx before it streams.

        Entering or iterating the stream does that too.
        """
        await self._job.astart()
        return self

    async def result(self) -> Reply[Parsed]:
        """Runs to the end, and returns the whole reply, with the chunks already read."""
        import asyncio  # It takes a while to import, and blocking calls never need it.

        request = await self._job.astart()
        end = await suspend(request, request.poll_end)
        # An object for each token's alternatives takes long enough to stall the loop.
        has_logprobs = bool(end[0][3])
        return (
            await asyncio.to_thread(self._job.reply, end) if has_logprobs else self._job.reply(end)
        )

    async def snapshot(self, *, timeout: float | None = None) -> Snapshot:  # noqa: ASYNC109
        """All that `resume` needs to go on after the last chunk read. The stream goes on too."""
        request = self._job.bookmark(await self._job.astart(), timeout)
        return Snapshot._of(await suspend(request, request.poll_snapshot), self._job.borrows)

    async def aclose(self) -> None:
        """Stops the work. If it reads from a borrowed buffer, waits until it has let go of that."""
        self._job.close()
        if self._job.borrows and (request := self._job.request):
            await suspend(request, request.poll_retired)

    async def asend(self, value: None, /) -> Chunk:
        self._check_sent(value)
        if not self._job.closed:
            with self._reading():
                request = await self._job.astart()
                for output in await suspend(request, request.poll_chunk):
                    return self._job.chunk(output)
                if chunk := self._job.last_chunk():
                    return chunk
        raise StopAsyncIteration

    async def athrow(
        self,
        kind: type[BaseException] | BaseException,
        value: object = None,
        traceback: TracebackType | None = None,
        /,
    ) -> NoReturn:
        self._throw(kind, value, traceback)

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
