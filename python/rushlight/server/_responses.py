"""JSON and server-sent events, and the fields that OpenAI's and llama.cpp's routes share."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .. import Logprob, Reply
from ._errors import HttpError, to_http_error

T = TypeVar("T")
Json = dict[str, Any]
Emit = Callable[[object], Awaitable[None]]

# All in ASCII, so that no character can end an event's line, in any client.
_dump = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def as_json(content: object, status: int = 200) -> Response:
    return Response(_dump(content), status, _HEADERS.get(status), "application/json")


def as_event(content: object) -> bytes:
    return f"data: {_dump(content)}\n\n".encode()


def error_response(error: HttpError) -> Response:
    return as_json(error.body, error.status)


class Events(Response):
    """A response of server-sent events, which `produce` emits. A failure becomes the last event."""

    def __init__(self, produce: Callable[[Emit], Awaitable[None]], *, done: bool) -> None:
        self.status_code, self._produce, self._done = 200, produce, done
        self.media_type = "text/event-stream"
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        turn = asyncio.Lock()

        async def emit(event: object) -> None:
            body = as_event(event)
            async with turn:
                await send({"type": "http.response.body", "body": body, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        end = b"data: [DONE]\n\n" * self._done
        try:
            await self._produce(emit)
        except Exception as error:
            end = as_event(to_http_error(error).body)
        await send({"type": "http.response.body", "body": end})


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
