"""Keeps web pages away from a server on loopback that has no key."""

from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from ._errors import HttpError
from ._responses import error_response


@dataclass(frozen=True)
class LocalNamesOnly:
    """Middleware against DNS rebinding: it refuses any `Host` but localhost or an address.

    A site can point its own name at 127.0.0.1, but its requests then carry that name.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http":
            host = Request(scope).headers.get("host", "localhost").lower()
            name = host.partition(":")[0]
            is_address = host.startswith("[") or name.replace(".", "").isdecimal()
            if not (is_address or name == "localhost" or name.endswith(".localhost")):
                message = "without --api-key this server answers only to localhost and addresses"
                app = error_response(HttpError(403, message))
        await app(scope, receive, send)
