"""Runs many prompts with the same options, and hands their replies over in order.

The prompts are read only as fast as the engine and the caller take them. That is why the rows are
submitted as paced requests, which take no place in `max_queue` and are never refused for load.
"""

from __future__ import annotations

from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from operator import length_hint
from typing import Any, Generic, TypeVar

from .. import _checks, _core
from .._grammar import Grammar
from .._load.loader import LoadedModel
from .._load.tokenizer import Prompt
from .._progress import Progress
from .._results import Reply
from .generation import Generation
from .options import GenerateOptions, check_priority, resolve_options
from .stream import AsyncStream, Stream

S = TypeVar("S", Stream, AsyncStream)

PRIORITY = 1
"""The default for rows, which is behind that of `generate`."""
MAX_AHEAD = 1024
"""The most rows that are read beyond one that is still running, unless the slots need more."""

# These decide the type of the results, and so are in the overloads.
_TYPING_OPTIONS = ("response_format", "return_exceptions")
# What is costly to check, or may be an iterator, is given to each row as it was checked once.
_CHECKED_ONCE = ("tools", "stop", "negative_prompt")


class ManyOptions(GenerateOptions, total=False):
    """The keyword arguments of `Model.generate_many`. Those of `generate` apply to each prompt."""

    progress: bool | None
    """Whether to show a progress bar on stderr: by default, if that is a terminal."""


class Rows(Generic[S]):
    """The state of one `generate_many` call: which rows run, and which wait to be handed over."""

    def __init__(self, model: LoadedModel, prompts: object, options: Mapping[str, Any]) -> None:
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(
            prompts, Iterable | AsyncIterable
        ):
            raise TypeError(f"prompts must be an iterable of prompts, not {type(prompts).__name__}")
        # Iterating over a pandas DataFrame gives its column names, which would pass for prompts.
        if getattr(prompts, "ndim", None) == 2 and hasattr(prompts, "keys"):
            raise TypeError('prompts is a table; pass one of its columns, such as table["prompt"]')
        _checks.known_options(options, [*ManyOptions.__annotations__, *_TYPING_OPTIONS])
        self._model, self.options = model, dict(options)
        given = options.get("priority")
        self.options["priority"] = PRIORITY if given is None else check_priority("priority", given)
        returns, progress = (self.options.pop(it, None) for it in ("return_exceptions", "progress"))
        self._returns_exceptions = _checks.instance("return_exceptions", returns or False, bool)
        visible = None if progress is None else _checks.instance("progress", progress, bool)
        self._progress = Progress(visible, "row")
        # Wrappers such as tqdm have a `__len__` that raises if what they wrap has no length.
        self._total = length_hint(prompts)
        # A row waits for each slot, so that no slot stays empty while the next row is prepared.
        window = 2 * model.info.max_concurrency
        self._window = min(window, model.queue_limit or window)
        self._reach = self._window
        """How far reading may get ahead of the caller: as far as slow rows have made it go."""
        self.running: dict[int, S] = {}
        self._outcomes: dict[int, Reply | Exception] = {}
        self._read = self._handed_over = 0
        self.is_reading = True
        self._source_error: Exception | None = None

    def prepare(self) -> None:
        """Checks the options and compiles the schema, once. A mistake here fails the whole call."""
        checked = resolve_options(self.options, self._model.core.recommended())
        options = self.options
        options |= {name: checked[name] for name in _CHECKED_ONCE if checked[name]}
        if not isinstance(schema := checked["response_format"], Grammar | None):
            options["response_format"] = Grammar.json_schema(schema)
        self._report()

    @property
    def has_room(self) -> bool:
        """Whether another row should be read."""
        reach = self._reach if self.has_next else max(MAX_AHEAD, 4 * self._window)
        is_within_reach = self._read - self._handed_over < reach
        return self.is_reading and len(self.running) < self._window and is_within_reach

    @property
    def has_next(self) -> bool:
        """Whether the next row in order has ended."""
        return self._handed_over in self._outcomes

    @property
    def is_done(self) -> bool:
        return not self.is_reading and self._handed_over == self._read

    def add(self, kind: type[S], prompt: Prompt) -> int:
        """Makes a stream for the next row, which has yet to be started, and returns its index."""
        index, options = self._read, self.options
        if (name := options.get("request_id")) is not None:
            options = options | {"request_id": f"{name}-{index}"}
        generation = Generation(self._model, prompt, options)
        generation.paced = True
        self.running[index] = kind(generation)
        self._read += 1
        self._reach = max(self._reach, self._read - self._handed_over)
        return index

    def finish(self, index: int, outcome: Reply | Exception) -> None:
        del self.running[index]
        self._outcomes[index] = outcome
        if isinstance(outcome, Exception) and not self._returns_exceptions:
            outcome.add_note(f"in the prompt at index {index} of generate_many")
            self.is_reading = False
        self._report()

    def end_source(self, error: Exception | None = None) -> None:
        """Records the end of the prompts. Their error is raised after the rows that came before."""
        self.is_reading, self._source_error = False, error

    def take_next(self) -> Reply | Exception:
        outcome = self._outcomes.pop(self._handed_over)
        self._handed_over += 1
        if isinstance(outcome, Exception) and not self._returns_exceptions:
            raise outcome
        return outcome

    def raise_source_error(self) -> None:
        if self._source_error is not None:
            raise self._source_error

    def close(self) -> list[S]:
        """Cancels the running rows, and returns their streams, which may still borrow a buffer."""
        streams = list(self.running.values())
        for stream in streams:
            stream._generation.close()
        self._progress.close()
        return streams

    def _report(self) -> None:
        self._progress.report("generating", self._read - len(self.running), self._total)


def replies(
    rows: Rows[Stream], source: Iterator[Prompt]
) -> Generator[Reply | Exception, None, None]:
    """Drives the rows on the caller's thread, which waits for all that run at once."""
    wakeups = _core.ThreadWakeups()
    waker = wakeups.waker()

    def start_row() -> None:
        try:
            prompt = next(source)
        except Exception as error:
            return rows.end_source(None if isinstance(error, StopIteration) else error)
        index = rows.add(Stream, prompt)
        try:
            rows.running[index].start()
        except Exception as error:
            rows.finish(index, error)

    try:
        rows.prepare()
        while not rows.is_done:
            for index in [at for at, it in rows.running.items() if _has_ended(it, waker)]:
                try:
                    outcome: Reply | Exception = rows.running[index].result()
                except Exception as error:
                    outcome = error
                rows.finish(index, outcome)
            # One row at a time, so that a slow source doesn't hold back a reply that is ready.
            if had_room := rows.has_room:
                start_row()
            if rows.has_next:
                yield rows.take_next()
            elif not had_room:
                wakeups.wait()
        rows.raise_source_error()
    finally:
        for stream in rows.close():
            stream.close()


def _has_ended(stream: Stream, waker: _core.Waker) -> bool:
    """Polls a stream. That lets it run on unread, and has `waker` woken at its end."""
    try:
        return stream._generation.start().poll_end(waker) is not None
    except Exception:  # `result` raises it again.
        return True


async def areplies(
    rows: Rows[AsyncStream], prompts: Iterable[Prompt] | AsyncIterable[Prompt]
) -> AsyncGenerator[Reply | Exception, None]:
    """Drives the rows with a task that reads and starts them in order, and one to await each."""
    import asyncio  # These take a while to import, and blocking calls never need them.

    from .._work import pool

    may_read, may_yield = asyncio.Event(), asyncio.Event()
    tasks: set[asyncio.Task[None]] = set()

    def finish(index: int, outcome: Reply | Exception) -> None:
        rows.finish(index, outcome)
        may_read.set()
        may_yield.set()

    async def await_row(index: int) -> None:
        try:
            outcome: Reply | Exception = await rows.running[index].result()
        except Exception as error:
            outcome = error
        finish(index, outcome)

    async def feed() -> None:
        try:
            async for prompt in prompts if isinstance(prompts, AsyncIterable) else _each(prompts):
                if not rows.is_reading:
                    return
                index = rows.add(AsyncStream, prompt)
                try:
                    await rows.running[index].start()
                except Exception as error:
                    finish(index, error)
                else:
                    tasks.add(task := asyncio.create_task(await_row(index)))
                    task.add_done_callback(tasks.discard)
                while not rows.has_room:
                    may_read.clear()
                    await may_read.wait()
            rows.end_source()
        except Exception as error:
            rows.end_source(error)
        finally:
            may_yield.set()

    try:
        await pool.run(rows.prepare, rows.options, priority=rows.options["priority"])
        tasks.add(feeder := asyncio.create_task(feed()))
        while not rows.is_done:
            if rows.has_next:
                may_read.set()
                yield rows.take_next()
                continue
            if feeder.done():
                feeder.result()  # It raises if the source was cancelled.
            may_yield.clear()
            await may_yield.wait()
        rows.raise_source_error()
    finally:
        streams = rows.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, *(it.aclose() for it in streams), return_exceptions=True)


async def _each(prompts: Iterable[Prompt]) -> AsyncGenerator[Prompt, None]:
    """Reads on the event loop's thread, since a source such as a database cursor may need that."""
    for prompt in prompts:
        yield prompt
