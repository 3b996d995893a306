"""The two kinds of stream.

They are classes, because a generator that never started skips its cleanup, and web frameworks
don't always close what they iterate over. The work stops when the last reference goes.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import TracebackType
from typing import Any, Generic, NoReturn, Self

from .. import _core
from .._errors import RushlightError
from .._results import Chunk, Logprob, Parsed, Reply, Usage
from .._snapshot import Snapshot
from .._work.size import logprobs_size
from .generation import Generation, Sibling
from .logprobs import MAX_IN_REPLY, LogprobTable, check_size
from .partials import PartialJson
from .waiting import arun, block, run, suspend

# So many `Logprob` objects take about a millisecond to make.
_ENTRIES_ON_LOOP = 512


def _rows(table: LogprobTable | None) -> list[Logprob] | None:
    return None if table is None else table.rows()


async def _rows_off_loop(table: LogprobTable | None) -> list[Logprob] | None:
    if table is None or table.entries <= _ENTRIES_ON_LOOP:
        return _rows(table)
    from .._work import pool

    return await pool.run(table.rows, size=logprobs_size(table.entries), repeatable=False)


class _BaseStream:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._tokens_read = 0

    @property
    def request_id(self) -> str:
        """The request's id: the `request_id` option if it was given, and otherwise a random one."""
        return self._generation.record.request_id

    @property
    def usage(self) -> Usage:
        """The request's token counts so far, including unread chunks, even after a close."""
        return self._generation.record.measure()[0]

    def _finished(self, reply: Reply[Parsed]) -> Reply[Parsed]:
        self._generation.record.finish(reply.finish_reason)
        return reply

    def _last_chunk(self, request: _core.RequestHandle) -> Chunk | None:
        chunk = self._generation.last_chunk()
        self._generation.record_end(request)
        return chunk

    def _chunk_table(self, output: _core._Output) -> LogprobTable | None:
        self._tokens_read += len(output["tokens"])
        if table := self._generation.logprob_table(output):
            check_size(self._tokens_read, table.width, self._generation.max_logprobs)
        return table

    def _reply_table(self, end: _core._End) -> LogprobTable | None:
        if table := self._generation.logprob_table(end["output"]):
            check_size(len(table), table.width, MAX_IN_REPLY)
        return table

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Wraps a read, and closes the stream if that raises, as a generator would end.

        If another thread or task closed the stream meanwhile, the reader sees its end and no error.
        """
        self._generation.record.span_attributes["gen_ai.request.stream"] = True
        try:
            with self._generation.recording_errors():
                yield
        except BaseException as error:
            was_closed = self._generation.closed
            self._generation.close()
            if not (was_closed and isinstance(error, RushlightError)):
                raise

    def _partial_json(self, request: _core.RequestHandle) -> PartialJson:
        if request.received()["tokens"]:
            raise ValueError("partials() must be called before any chunk is read")
        parser = PartialJson()
        parser.feed(self._generation.text_before)
        return parser

    def _check_sent(self, value: None) -> None:
        if value is not None:
            raise TypeError("a stream takes no values")

    def _throw(
        self,
        kind: type[BaseException] | BaseException,
        value: object,
        traceback: TracebackType | None,
    ) -> NoReturn:
        self._generation.close()
        if isinstance(kind, BaseException):
            error = kind
        else:
            error = value if isinstance(value, kind) else kind() if value is None else kind(value)
        raise error.with_traceback(traceback or error.__traceback__)


class Stream(_BaseStream, Generator[Chunk, None, None], Generic[Parsed]):
    """A reply that is being generated. Iterate over it to get each `Chunk`.

    `Model.stream` returns one. Closing it, dropping it or leaving its `with` block stops the work.
    """

    def start(self) -> Self:
        """Validates and queues the request. Entering or iterating the stream does that too."""
        self._generation.start()
        return self

    def result(self) -> Reply[Parsed]:
        """Generates the rest of the reply, and returns all of it, with the chunks already read."""
        self._generation.max_logprobs = MAX_IN_REPLY
        request = self._generation.start()
        with self._generation.recording_errors():
            end = block(request, request.poll_end)
            reply = self._generation.reply(end, _rows(self._reply_table(end)))
            scoring = self._generation.scoring_of_prompt()
            rows = _rows(run(scoring)) if scoring else None
        return self._finished(_with_prompt_logprobs(reply, rows))

    def snapshot(self, *, timeout: float | None = None) -> Snapshot:
        """Returns a snapshot from which `Model.resume` continues after the last chunk read.

        Taking it doesn't stop this stream.
        """
        request = self._generation.submit_snapshot(self._generation.start(), timeout)
        return Snapshot._of(block(request, request.poll_snapshot), self._generation.borrows)

    def partials(self) -> Iterator[Any]:
        """Yields the reply's JSON so far, as dicts and lists, each time that it has grown.

        Strings grow, and numbers and literals appear only whole. Leaving early stops the work.
        """
        request = self._generation.start()
        parser = self._partial_json(request)
        with self._reading():
            for chunk in self:
                yield from parser.read(chunk.text)
            if not self._generation.closed:
                yield from parser.end(block(request, request.poll_end)["reason"] == "end")

    def close(self) -> None:
        """Stops the generation.

        If the request uses a snapshot from a buffer or a file, this waits until that is released.
        """
        self._generation.close()
        if self._generation.borrows and (request := self._generation.request):
            block(request, request.poll_retired)

    def send(self, value: None, /) -> Chunk:
        """Returns the next chunk. As for any generator, `value` must be `None`."""
        self._check_sent(value)
        if not self._generation.closed:
            with self._reading():
                request = self._generation.start()
                for output in block(request, request.poll_chunk):
                    return self._generation.chunk(output, _rows(self._chunk_table(output)))
                if chunk := self._last_chunk(request):
                    return chunk
        raise StopIteration

    def throw(
        self,
        kind: type[BaseException] | BaseException,
        value: object = None,
        traceback: TracebackType | None = None,
        /,
    ) -> NoReturn:
        """Cancels the request, and raises the given exception."""
        self._throw(kind, value, traceback)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(_BaseStream, AsyncGenerator[Chunk, None], Generic[Parsed]):
    """A reply that is being generated. Iterate over it with `async for` to get each `Chunk`.

    `AsyncModel.stream` returns one. Closing it, dropping it, leaving its `async with` block or
    cancelling the task that reads it stops the work.
    """

    async def start(self) -> Self:
        """Validates and queues the request, so that a handler can answer 4xx before it streams.

        Entering or iterating the stream does that too.
        """
        await self._generation.astart()
        return self

    def _sibling(self, seed: int | None) -> AsyncStream[Parsed]:
        """Another stream like this one, which has started, without preparing its prompt again."""
        return AsyncStream(Sibling(self._generation, seed))

    @property
    def _prompt_tokens(self) -> int:
        """The length of the prompt of a stream that has started."""
        return len(self._generation._engine_prompt["tokens"])

    async def result(self) -> Reply[Parsed]:
        """Generates the rest of the reply, and returns all of it, with the chunks already read."""
        self._generation.max_logprobs = MAX_IN_REPLY
        request = await self._generation.astart()
        with self._generation.recording_errors():
            end = await suspend(request, request.poll_end)
            reply = self._generation.reply(end, await _rows_off_loop(self._reply_table(end)))
            rows = await _rows_off_loop(await self._prompt_table())
        return self._finished(_with_prompt_logprobs(reply, rows))

    async def _prompt_table(self) -> LogprobTable | None:
        scoring = self._generation.scoring_of_prompt()
        return await arun(scoring, self._generation._engine_prompt["tokens"]) if scoring else None

    async def _packed_result(self) -> tuple[Reply[Parsed], LogprobTable | None]:
        """Like `result`, but the logprobs stay packed, with any of the prompt's before them."""
        request = await self._generation.astart()
        with self._generation.recording_errors():
            end = await suspend(request, request.poll_end)
            if table := self._generation.logprob_table(end["output"]):
                check_size(len(table), table.width, self._generation.max_logprobs)
            if table is not None and (before := await self._prompt_table()):
                table = before + table
            return self._finished(self._generation.reply(end, None)), table

    async def snapshot(self, *, timeout: float | None = None) -> Snapshot:  # noqa: ASYNC109
        """Returns a snapshot from which `Model.resume` continues after the last chunk read.

        Taking it doesn't stop this stream.
        """
        request = self._generation.submit_snapshot(await self._generation.astart(), timeout)
        return Snapshot._of(await suspend(request, request.poll_snapshot), self._generation.borrows)

    async def partials(self) -> AsyncIterator[Any]:
        """Yields the reply's JSON so far, as dicts and lists, each time that it has grown.

        Strings grow, and numbers and literals appear only whole. Leaving early stops the work.
        """
        request = await self._generation.astart()
        parser = self._partial_json(request)
        with self._reading():
            async for chunk in self:
                for value in parser.read(chunk.text):
                    yield value
            if not self._generation.closed:
                end = await suspend(request, request.poll_end)
                for value in parser.end(end["reason"] == "end"):
                    yield value

    async def aclose(self) -> None:
        """Stops the generation.

        If the request uses a snapshot from a buffer or a file, this waits until that is released.
        """
        self._generation.close()
        if self._generation.borrows and (request := self._generation.request):
            await suspend(request, request.poll_retired)

    async def asend(self, value: None, /) -> Chunk:
        """Returns the next chunk. As for any generator, `value` must be `None`."""
        self._check_sent(value)
        if not self._generation.closed:
            with self._reading():
                request = await self._generation.astart()
                for output in await suspend(request, request.poll_chunk):
                    reported = await _rows_off_loop(self._chunk_table(output))
                    return self._generation.chunk(output, reported)
                if chunk := self._last_chunk(request):
                    return chunk
        raise StopAsyncIteration

    async def athrow(
        self,
        kind: type[BaseException] | BaseException,
        value: object = None,
        traceback: TracebackType | None = None,
        /,
    ) -> NoReturn:
        """Cancels the request, and raises the given exception."""
        self._throw(kind, value, traceback)

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def _with_prompt_logprobs(reply: Reply[Parsed], rows: list[Logprob] | None) -> Reply[Parsed]:
    return reply if rows is None else replace(reply, prompt_logprobs=[None, *rows[1:]])
