"""HTTP clients that call an app in this process, with no port, for the SDKs' `http_client`.

Responses stream, and closing one early looks to the app like a disconnect. It needs `httpx2`, which
the `openai` and `anthropic` packages bring.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any, TypeVar

import httpx2
from starlette.types import ASGIApp, Message

T = TypeVar("T")

BASE_URL = "http://localhost"
"""The `base_url` to give a client. No name is looked up, and no socket is opened."""

# Pieces of a response that may wait for their reader, after which the app waits.
_BUFFERED = 16


def async_client(app: ASGIApp) -> httpx2.AsyncClient:
    """Returns an HTTP client for an async SDK, which runs `app` on the caller's event loop."""
    transport = _AsyncTransport(app)
    return httpx2.AsyncClient(transport=transport, base_url=BASE_URL, trust_env=False, timeout=None)


def client(app: ASGIApp) -> httpx2.Client:
    """Returns an HTTP client for a blocking SDK, whose requests run `app` in this process.

    The app runs on a thread of its own until the client is closed.
    """
    transport = _Transport(app)
    return httpx2.Client(transport=transport, base_url=BASE_URL, trust_env=False, timeout=None)


class _Exchange(httpx2.AsyncByteStream):
    """One request in the app, and the body of its response."""

    def __init__(self, app: ASGIApp, request: httpx2.Request) -> None:
        url, self._request = request.url, request
        scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "method": request.method,
            "scheme": url.scheme,
            "path": url.path,
            "query_string": url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
        }
        incoming, self._outgoing = asyncio.Queue[Message](), asyncio.Queue[Message](_BUFFERED)
        incoming.put_nowait({"type": "http.request", "body": request.content})
        self._answering = asyncio.ensure_future(app(scope, incoming.get, self._outgoing.put))

    async def next_message(self) -> Message:
        """Returns what the app sends next. If this fails or is cancelled, the app's work stops."""
        seconds = self._request.extensions.get("timeout", {}).get("read")
        getting = asyncio.ensure_future(self._outgoing.get())
        try:
            both = [getting, self._answering]
            await asyncio.wait(both, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if getting.done() or not self._outgoing.empty():
                return await getting
            if not self._answering.done():
                raise httpx2.ReadTimeout("the app sent nothing in time", request=self._request)
            self._answering.result()
            raise httpx2.RemoteProtocolError("the app ended early", request=self._request)
        except BaseException:
            getting.cancel()
            self._answering.cancel()
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while True:
            message = await self.next_message()
            yield message.get("body", b"")
            if not message.get("more_body"):
                return

    async def aclose(self) -> None:
        self._answering.cancel()
        await asyncio.wait([self._answering])


class _AsyncTransport(httpx2.AsyncBaseTransport):
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        start, exchange = await _begin(self._app, request)
        return httpx2.Response(start["status"], headers=start["headers"], stream=exchange)


class _Transport(httpx2.BaseTransport):
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._loop = app, asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        start, exchange = self.wait(_begin(self._app, request))
        body = _BlockingBody(self, exchange)
        return httpx2.Response(start["status"], headers=start["headers"], stream=body)

    def close(self) -> None:
        async def cancel_others() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self.wait(cancel_others())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def is_closed(self) -> bool:
        return self._loop.is_closed()


class _BlockingBody(httpx2.SyncByteStream):
    def __init__(self, transport: _Transport, exchange: _Exchange) -> None:
        self._transport, self._exchange = transport, exchange

    def __iter__(self) -> Iterator[bytes]:
        while True:
            message = self._transport.wait(self._exchange.next_message())
            yield message.get("body", b"")
            if not message.get("more_body"):
                return

    def close(self) -> None:
        if not self._transport.is_closed:
            self._transport.wait(self._exchange.aclose())


async def _begin(app: ASGIApp, request: httpx2.Request) -> tuple[Message, _Exchange]:
    exchange = _Exchange(app, request)
    return await exchange.next_message(), exchange
