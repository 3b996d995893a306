"""What every API request passes through: authentication, limits, and the watch for a disconnect."""

import asyncio
import json
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ._call import Call
from ._errors import HttpError, to_http_error
from ._responses import error_response
from ._service import Limits, Service

Handler = Callable[[Call], Awaitable[Response]]

# The status that metrics record for a client that disconnected, as nginx does.
_CLIENT_CLOSED = 499
_BODY_SECONDS = 60


@dataclass
class Admission:
    """Admission control for one app: checks the API key, and limits the requests in progress."""

    service: Service
    limits: Limits
    api_key: str | None
    in_progress: int = 0

    def admit(self, request: Request) -> None:
        authorize(request, self.api_key)
        if self.in_progress >= self.limits.requests:
            message = f"{self.limits.requests} requests are already in progress; retry later"
            raise HttpError(429, message, code="rate_limit_exceeded")


@dataclass(frozen=True)
class Endpoint:
    """The ASGI app for one route. It admits a request, runs the handler, and counts the status."""

    admission: Admission
    route: str
    handler: Handler
    is_open: bool = False
    """Whether the route needs no key, and answers even when the server is full."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, status = Request(scope, receive), _CLIENT_CLOSED
        try:
            if not self.is_open:
                self.admission.admit(request)
            self.admission.in_progress += 1
            try:
                status = await self._serve(request, send)
            finally:
                self.admission.in_progress -= 1
        except (ClientDisconnect, ConnectionError):
            pass
        except Exception as error:
            response = error_response(to_http_error(error))
            status = response.status_code
            await response(scope, receive, send)
        finally:
            self.admission.service.metrics.answers.labels(self.route, status).inc()

    async def _serve(self, request: Request, send: Send) -> int:
        """Answers, and returns the status. A disconnect cancels the work, even before any token."""
        admission = self.admission
        body = (
            await read_body(request, admission.limits.body_bytes)
            if request.method == "POST"
            else b"{}"
        )
        call = Call(
            _parse(body), admission.service, admission.limits, await admission.service.model()
        )

        async def answer() -> int:
            async with call.streams:
                response = await self.handler(call)
                await response(request.scope, request.receive, send)
            return response.status_code

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        work, watcher = asyncio.create_task(answer()), asyncio.create_task(watch())
        try:
            await asyncio.wait([work, watcher], return_when=asyncio.FIRST_COMPLETED)
            return work.result() if work.done() else _CLIENT_CLOSED
        finally:
            work.cancel()
            watcher.cancel()
            await asyncio.gather(work, watcher, return_exceptions=True)


def authorize(request: Request, api_key: str | None) -> None:
    """Raises unless the request has a valid key, and isn't a form that another site posted."""
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
    # A file of keys has one on each line.
    keys = [line.strip().encode() for line in (api_key or "").splitlines() if line.strip()]
    if api_key is not None and not any(secrets.compare_digest(given, known) for known in keys):
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        raise HttpError(401, message, code="invalid_api_key")
    # A page of any site may post a form or plain text here. For JSON, its browser asks first.
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if request.method == "POST" and "origin" in request.headers and kind != "application/json":
        raise HttpError(415, "a browser must send its request as application/json")


async def read_body(request: Request, limit: int) -> bytes:
    """Reads a request's body, unless it is over `limit` bytes or too slow to arrive."""
    too_large = HttpError(
        413, f"the body is beyond the limit of {limit} bytes", code="body_too_large"
    )
    stated, body = request.headers.get("content-length", ""), bytearray()
    if stated.isdecimal() and int(stated) > limit:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise HttpError(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from None
    return bytes(body)


def _parse(body: bytes) -> dict[str, Any]:
    def refuse(name: str) -> NoReturn:
        raise ValueError(f"{name} is not a number")

    try:
        parsed = json.loads(body, parse_constant=refuse)
    except ValueError as error:
        raise ValueError(f"the body is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError("the body must be a JSON object")
    return parsed
