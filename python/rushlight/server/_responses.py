"""JSON and server-sent events, and the fields that OpenAI's and llama.cpp's routes share."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from .. import Logprob, Reply
from .._generate.logprobs import LogprobTable
from ._errors import HttpError, to_http_error
from ._pacing import PacedWriter

T = TypeVar("T")
Json = dict[str, Any]
Emit = Callable[[object], Awaitable[None]]
Logprobs = list[Logprob] | LogprobTable
"""Those of a chunk, or of a whole reply."""

# So many tokens and alternatives take about a millisecond to write.
_LOGPROBS_PER_BATCH = 256
_PIECE_BYTES = 16 << 10
# All in ASCII, so that no character can end an event's line, in any client.
dump = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def as_json(content: object, status: int = 200) -> Response:
    return Response(dump(content), status, _HEADERS.get(status), "application/json")


def as_json_in_pieces(start: str, pieces: Iterator[str], end: str) -> Response:
    """Sends JSON that is too large to hold. Each piece must take only a millisecond to make."""
    first = list(islice(pieces, 2))
    if len(first) < 2:
        return Response("".join([start, *first, end]), media_type="application/json")

    async def body() -> AsyncIterator[str]:
        for piece in chain([start], first, pieces, [end]):
            yield piece
            await asyncio.sleep(0)

    return _Pieces(body(), media_type="application/json")


class _Pieces(StreamingResponse):
    """Leaves watching for a disconnect to the middleware."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)


def as_event(content: object) -> bytes:
    return f"data: {dump(content)}\n\n".encode()


def as_named_event(content: Any) -> bytes:
    return f"event: {content['type']}\n".encode() + as_event(content)


async def discard(event: object) -> None:
    """Takes the place of `emit` for a response that isn't streamed."""


def error_response(error: HttpError) -> Response:
    return as_json(error.body, error.status)


class Events(Response):
    """A response of server-sent events, which `produce` emits. A failure becomes the last event."""

    def __init__(
        self,
        produce: Callable[[Emit], Awaitable[object]],
        *,
        done: bool = False,
        named: bool = False,
        on_error: Callable[[HttpError], Json] = lambda error: error.body,
    ) -> None:
        """With `done`, `[DONE]` ends the events. With `named`, each has its `type` as its name."""
        self.status_code, self._produce, self._done = 200, produce, done
        self._as_event, self._on_error = as_named_event if named else as_event, on_error
        self._writer = PacedWriter()
        self.media_type = "text/event-stream"
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        end = b"data: [DONE]\n\n" * self._done
        with self._writer.sending_to(send):
            try:
                await self._produce(lambda event: self._writer.write(self._as_event(event)))
            except Exception as error:
                end = self._as_event(self._on_error(to_http_error(error)))
            await self._writer.finish(end)

    def cut_short(self, error: HttpError) -> bytes:
        """Stops sending, and returns the rest of the body, which ends with the error's event."""
        return self._writer.close() + self._as_event(self._on_error(error))


class Deferred(Response):
    """A response that is made as it is sent, when its handler has let go of the request's body."""

    def __init__(self, make: Callable[[], Awaitable[Response]]) -> None:
        self._make = make

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._make()
        await response(scope, receive, send)


@dataclass(frozen=True, slots=True)
class _LazyList:
    """A list in JSON whose items are made batch by batch, while the response is sent."""

    batches: Iterator[list[Any]]


def for_each_token(
    logprobs: Logprobs, describe: Callable[[Logprob], object], *, top: bool = True
) -> object:
    """Returns what `describe` makes of each token, as a list for `as_whole_reply` or an event.

    Unless `top` is true, it may not get the tokens' alternatives.
    """
    if isinstance(logprobs, list):
        return list(map(describe, logprobs))
    step = max(1, _LOGPROBS_PER_BATCH // (logprobs.width if top else 1))
    rows = (logprobs.rows(at, at + step, top=top) for at in range(0, len(logprobs), step))
    return _LazyList(list(map(describe, some)) for some in rows)


def as_whole_reply(content: Json, has_logprobs: bool) -> Response:
    """Responds with `content`. Logprobs as JSON are too large to hold, so they go in pieces."""
    if not has_logprobs:
        return as_json(content)
    return as_json_in_pieces("", _joined(_fragments(content)), "")


def _fragments(value: object) -> Iterator[str]:
    """Writes JSON in which objects, and lists of them, may hold a `_LazyList`."""
    if isinstance(value, _LazyList):
        yield "["
        yield from ("," * (at > 0) + dump(some)[1:-1] for at, some in enumerate(value.batches))
        yield "]"
    elif isinstance(value, dict) and value:
        for at, (key, item) in enumerate(value.items()):
            yield ("," if at else "{") + dump(key) + ":"
            yield from _fragments(item)
        yield "}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for at, item in enumerate(value):
            yield "," if at else "["
            yield from _fragments(item)
        yield "]"
    else:
        yield dump(value)


def _joined(fragments: Iterator[str]) -> Iterator[str]:
    """Joins small fragments into pieces that are worth sending."""
    piece = ""
    for fragment in fragments:
        if len(piece := piece + fragment) >= _PIECE_BYTES:
            yield piece
            piece = ""
    yield piece


async def run_all(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs coroutines concurrently and returns their results. A failure cancels the rest."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in work]
    return [task.result() for task in tasks]


def timings(reply: Reply) -> dict[str, float]:
    """Returns llama.cpp's `timings` object. The first token's time counts toward the prompt."""
    usage, seconds = reply.usage, reply.timings
    figures: dict[str, float] = {"cache_n": usage.cached_tokens}
    read = usage.prompt_tokens - usage.cached_tokens
    for name, count, timed, time in (
        ("prompt", read, read, seconds.prefill),
        ("predicted", usage.completion_tokens, usage.completion_tokens - 1, seconds.decode),
    ):
        figures |= {
            f"{name}_n": count,
            f"{name}_ms": 1e3 * time,
            f"{name}_per_token_ms": 1e3 * time / timed if timed > 0 else 0.0,
            f"{name}_per_second": timed / time if timed > 0 and time else 0.0,
        }
    return figures


def reasoning_fields(text: str | None) -> Json:
    """Returns a reply's reasoning under both of the names that clients know."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


def describe(entry: Logprob) -> Json:
    """Returns a token's log-probability as JSON."""
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.bytes)}
