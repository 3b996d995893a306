"""Answers the rows of a batch by calling the server's app in this process, with no port."""

import asyncio
import json
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from starlette.types import ASGIApp, Message

from ... import Model, _checks
from ..._progress import Progress
from ...server import Limits, create_app
from .requests import Request
from .results import Results

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings")

# The server's limits keep its clients from crowding each other out, and a batch has no others. The
# choices of a row are limited as at OpenAI.
_LIMITS = Limits(
    body_bytes=sys.maxsize,
    body_memory=sys.maxsize,
    grammar_bytes=sys.maxsize,
    requests=sys.maxsize,
    seconds=math.inf,
    choices=128,
)


class _Answer(NamedTuple):
    """The fields of a result that say what became of its row."""

    response: dict[str, Any] | None
    error: dict[str, Any] | None


async def answer_all(
    model: Model,
    name: str,
    requests: Iterator[Request],
    results: Results,
    progress: Progress,
    counts: tuple[int, int],
) -> None:
    """Adds a result for each request as soon as it ends. `counts` are the rows done, and all."""
    app = create_app(model, name=name, limits=_LIMITS)
    app.state.models.store.refusal = "a batch keeps no responses"
    done, total = counts
    progress.report("answering", done, total)

    async def work() -> None:
        nonlocal done
        for request in requests:
            results.add(request, *await _answer(app, request))
            done += 1
            progress.report("answering", done, total)

    # A row waits for each slot, so that no slot stays empty while the next row is prepared.
    workers = [asyncio.create_task(work()) for _ in range(2 * model.info.max_concurrency)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)


async def _answer(app: ASGIApp, request: Request) -> _Answer:
    if refusal := _refusal(request):
        return _Answer(None, dict(zip(("code", "message"), refusal, strict=True)))
    status, body = await _post(app, request)
    response = {"status_code": status, "request_id": request.id, "body": body}
    if not (error := body.get("error")):
        return _Answer(response, None)
    return _Answer(response, {"code": error["code"] or error["type"], "message": error["message"]})


def _refusal(request: Request) -> tuple[str, str] | None:
    """Returns the code and the message for a row that can't be sent."""
    if request.url not in URLS:
        return "invalid_url", f"url is {_checks.shown(request.url)}, not one of {', '.join(URLS)}"
    if str(request.method).upper() != "POST":
        return "invalid_method", f"method is {_checks.shown(request.method)}, but must be POST"
    if not isinstance(request.body, dict):
        return "invalid_request_error", "body must be a JSON object"
    if request.body.get("stream"):
        return "unsupported_parameter", "a batch can't stream; leave `stream` out"
    return None


async def _post(app: ASGIApp, request: Request) -> tuple[int, Any]:
    """Returns the status and the parsed body of the app's response."""
    headers = [(b"content-type", b"application/json"), (b"x-request-id", request.id.encode())]
    scope = {"type": "http", "method": "POST", "path": request.url, "headers": headers}
    # The app reads on after the body, to learn of a disconnect, and that read never ends.
    incoming = asyncio.Queue[Message]()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(request.body).encode()})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    await app(scope | {"query_string": b""}, incoming.get, send)
    return sent[0]["status"], json.loads(b"".join(it.get("body", b"") for it in sent[1:]))
