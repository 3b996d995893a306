"""ASGI middleware for services that use a model. It needs none of the `server` extra."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from typing import Any

__all__ = ["CancelOnDisconnect"]

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
_App = Callable[[_Message, _Receive, _Send], Awaitable[None]]

# A disconnect arrives after the body, so the body is read ahead of the handler, by this much.
_READ_AHEAD_BYTES = 1 << 20
# nginx's status for a client that has left. Only outer middleware, such as an access log, sees it.
_CLIENT_CLOSED = 499


class CancelOnDisconnect:
    """Middleware that cancels a handler whose client has left, and with it the model's work.

    Add it with `app.add_middleware(CancelOnDisconnect)`, or wrap any ASGI app in it. The handler
    gets `asyncio.CancelledError` at its current `await`. Nothing is cancelled once the response
    is complete, so background tasks run to their end. A streaming response that watches for the
    disconnect itself, as Starlette's does, is left to stop in its own way. A handler that runs on
    a thread, as a plain `def` does in FastAPI, can't be cancelled.
    """

    def __init__(self, app: _App) -> None:
        self.app = app
        """The ASGI app that the middleware wraps."""

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        # A timeout cancels this very task, so context variables reach outer middleware as before.
        cancellation = asyncio.timeout(None)
        connection = _Connection(scope, receive, send)
        try:
            async with cancellation:
                watcher = asyncio.create_task(connection.watch(lambda: cancellation.reschedule(0)))
                try:
                    await self.app(scope, connection.receive, connection.send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not cancellation.expired():
                raise
            await connection.answer_closed()


class _Connection:
    """Stands between the server and the app for one request, and tracks the response's progress."""

    def __init__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        self._receive, self._send = receive, send
        self._unread: deque[_Message] = deque()
        self._unread_bytes = self._readers = 0
        self._last: _Message | Exception | None = None
        """The disconnect, or the server's error, which every later `receive` gets."""
        self._arrived, self._has_room = asyncio.Event(), asyncio.Event()
        # Reading makes the server say `100 Continue`, which is for the handler to decide.
        if all(name != b"expect" for name, _ in scope.get("headers", ())):
            self._has_room.set()
        self._has_started, self._unsent_bytes = False, math.inf

    async def watch(self, cancel: Callable[[], None]) -> None:
        """Reads the server's messages, and calls `cancel` if the client leaves too early."""
        try:
            while await self._has_room.wait():
                if (message := await self._receive())["type"] == "http.disconnect":
                    break
                self._unread.append(message)
                self._unread_bytes += len(message.get("body", b""))
                if message.get("more_body") and self._unread_bytes >= _READ_AHEAD_BYTES:
                    self._has_room.clear()
                self._arrived.set()
                # A `receive` that never suspends mustn't keep the handler from running.
                await asyncio.sleep(0)
        except Exception as error:
            self._last = error
        else:
            self._last = message
            if self._unsent_bytes > 0 and not (self._has_started and self._readers):
                cancel()
                # The cancellation comes first, or a reader of the body would raise its own error.
                await asyncio.sleep(0)
        self._arrived.set()

    async def receive(self) -> _Message:
        self._readers += 1
        try:
            while not self._unread and self._last is None:
                self._has_room.set()
                self._arrived.clear()
                await self._arrived.wait()
        finally:
            self._readers -= 1
        if self._unread:
            self._unread_bytes -= len(self._unread[0].get("body", b""))
            if self._unread_bytes < _READ_AHEAD_BYTES:
                self._has_room.set()
            return self._unread.popleft()
        if isinstance(self._last, Exception):
            raise self._last
        assert self._last is not None
        return self._last

    async def send(self, message: _Message) -> None:
        # A client may leave as soon as it has the stated length, before the app's last message.
        if message["type"] == "http.response.start":
            self._has_started = True
            message["headers"] = list(message.get("headers", ()))
            for name, value in message["headers"]:
                if name.lower() == b"content-length" and value.isdigit():
                    self._unsent_bytes = int(value)
            if message["status"] in (204, 304):
                self._unsent_bytes = 0
        elif message.get("more_body"):
            self._unsent_bytes -= len(message.get("body", b""))
        elif self._has_started:
            self._unsent_bytes = 0
        await self._send(message)

    async def answer_closed(self) -> None:
        """Gives outer middleware the response that it expects from every request."""
        if not self._has_started:
            with suppress(OSError):
                await self._send(
                    {"type": "http.response.start", "status": _CLIENT_CLOSED, "headers": []}
                )
                await self._send({"type": "http.response.body", "body": b""})
