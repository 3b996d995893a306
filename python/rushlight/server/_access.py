"""Gives each HTTP request an id, and writes the access log."""

import logging
import re
import secrets
import time
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

CLIENT_CLOSED = 499
"""The status that is recorded for a client that disconnected, as in nginx."""
ID_KEY, ROUTE_KEY = "rushlight.request_id", "rushlight.route"
"""The keys in an ASGI scope of the request's id, and of the pattern that its path matched."""

_log = logging.getLogger("rushlight.access")
# UUIDs, trace ids and base64 pass. Nothing that could break a log's line or its fields does.
_SANE_ID = re.compile(r"[A-Za-z0-9._:/+=@|-]{1,128}")
_PROBES = ("/health", "/live", "/metrics")


def request_id(headers: Headers) -> str:
    """Returns the client's `x-request-id` if that is sane, and else a new id."""
    given = headers.get("x-request-id", "")
    return given if _SANE_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"


def id_headers(path: str, identity: str) -> dict[str, str]:
    """Returns the headers that give a response its id. Anthropic's clients read another name."""
    return dict.fromkeys(["x-request-id", *["request-id"] * ("/v1/messages" in path)], identity)


@dataclass(frozen=True)
class AccessLog:
    """Middleware that puts the request's id on every response, and logs the request at its end."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        identity = scope[ID_KEY] = request_id(Headers(scope=scope))
        start, status, is_logged = time.monotonic(), CLIENT_CLOSED, False

        def log(status: int) -> None:
            nonlocal is_logged
            is_logged = True
            # A URL may hold a prompt by mistake, so only the pattern that it matched is logged.
            _write(scope, scope.get(ROUTE_KEY, "-"), status, time.monotonic() - start)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                own = id_headers(scope["path"], identity).items()
                added = [(name.encode(), value.encode()) for name, value in own]
                message = {**message, "headers": [*message.get("headers", ()), *added]}
                status = message["status"]
            elif not message.get("more_body"):
                log(status)
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        finally:
            if not is_logged:
                log(CLIENT_CLOSED)


def _write(scope: Scope, route: str, status: int, seconds: float) -> None:
    level = logging.DEBUG if route in _PROBES and status == 200 else logging.INFO
    if _log.isEnabledFor(level):
        fields = {
            "client": (scope.get("client") or "-")[0],
            "method": scope["method"],
            "route": route,
            "status": status,
            "seconds": round(seconds, 4),
            "request_id": scope[ID_KEY],
        }
        _log.log(level, "%s %s %s %d %.3fs %s", *fields.values(), extra=fields)
