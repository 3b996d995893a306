"""What every API request passes through: authentication, limits, and the watch for a disconnect."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ._access import CLIENT_CLOSED, ID_KEY, ROUTE_KEY
from ._body import Allowance, MemoryBudget, parse_body, read_body
from ._call import Call, Origin
from ._errors import HttpError, to_http_error
from ._models import Models
from ._responses import Events, Json, as_json
from ._service import Limits

Handler = Callable[[Call], Awaitable[Response]]

SHUTDOWN = "shutdown"
"""A request that is cancelled with this word in the message, as uvicorn's has it at the end of a
drain, tells its client so."""

_SEND_SECONDS = 60


@dataclass
class Admission:
    """Admission control for one app: checks the API key, and limits the requests in progress."""

    models: Models
    limits: Limits
    api_key: str | None
    in_progress: int = 0
    memory: MemoryBudget = field(init=False)

    def __post_init__(self) -> None:
        self.memory = MemoryBudget(self.limits.body_memory)

    def admit(self, request: Request) -> None:
        authorize(request, self.api_key)
        if self.in_progress >= self.limits.requests:
            message = f"{self.limits.requests} requests are already in progress; retry later"
            raise HttpError(429, message, code="rate_limit_exceeded")


class _Exchange:
    """Accounts for one request, until the last byte of its response is sent.

    A client may send its next request at once, before this one's tasks have been cleaned up.
    """

    def __init__(self, admission: Admission, route: str, send: Send) -> None:
        self._admission, self._route, self._send = admission, route, send
        self.allowance = Allowance(admission.memory)
        self.service = admission.models.first
        """The model whose metrics count the request."""
        self.response: Response | None = None
        self._status = CLIENT_CLOSED
        self.has_started = self._is_in_progress = self._has_ended = False

    def begin(self) -> None:
        self._admission.in_progress += 1
        self._is_in_progress = True

    async def send(self, message: Message) -> None:
        await self._send(message)
        if message["type"] == "http.response.start":
            self._status, self.has_started = message["status"], True
        elif not message.get("more_body"):
            self.end(self._status)

    async def end_stream(self, error: HttpError) -> None:
        """Ends a stream with its protocol's error event. JSON that has begun can only be cut."""
        if isinstance(self.response, Events) and not self._has_ended:
            await self.send({"type": "http.response.body", "body": self.response.cut_short(error)})

    def release(self) -> None:
        """Gives up its memory and its place among the requests in progress."""
        self.allowance.shrink_to(0)
        self._admission.in_progress -= self._is_in_progress
        self._is_in_progress = False

    def end(self, status: int) -> None:
        """Releases it and counts its status, unless it has ended already."""
        self.release()
        if not self._has_ended:
            self._has_ended = True
            self.service.metrics.answers.labels(self._route, status).inc()


@dataclass(frozen=True)
class Endpoint:
    """The ASGI app for one route. It admits a request, runs the handler, and counts the status."""

    admission: Admission
    route: str
    handler: Handler
    is_probe: bool = False
    """Whether the route needs no key, answers when the server is full, and waits for no load."""
    error_body: Callable[[HttpError], Json] = lambda error: error.body
    """Writes an error in the shape that the route's protocol has."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, exchange = Request(scope, receive), _Exchange(self.admission, self.route, send)
        scope[ROUTE_KEY] = self.route
        try:
            if not self.is_probe:
                self.admission.admit(request)
            elif self.admission.models.is_loading:
                raise HttpError(503, "the model is being loaded", code="model_loading")
            exchange.begin()
            await self._serve(request, exchange)
        except (ClientDisconnect, ConnectionError):
            pass
        except asyncio.CancelledError as error:
            if SHUTDOWN not in str(error):
                raise
            await self._answer_shutdown(request, exchange)
        except Exception as error:
            refusal = to_http_error(error)
            _drop_tracebacks(error)
            await self._refuse(request, exchange, refusal)
        finally:
            exchange.end(CLIENT_CLOSED)

    async def _refuse(self, request: Request, exchange: _Exchange, error: HttpError) -> None:
        exchange.release()
        response = as_json(self.error_body(error), error.status)
        await response(request.scope, request.receive, exchange.send)

    async def _answer_shutdown(self, request: Request, exchange: _Exchange) -> None:
        message = "the server is shutting down; send the request again"
        error = HttpError(503, message, code="server_shutdown")
        if exchange.has_started:
            await exchange.end_stream(error)
        else:
            await self._refuse(request, exchange, error)

    async def _serve(self, request: Request, exchange: _Exchange) -> None:
        """Answers. A disconnect cancels the work, even before any token."""
        models, limits = self.admission.models, self.admission.limits
        send, allowance = exchange.send, exchange.allowance
        key = _valid_key(request, self.admission.api_key)
        identity, query = request.scope[ID_KEY], QueryParams(request.scope.get("query_string", b""))
        origin = Origin(models, limits, key or b"", request.path_params, identity, query)
        has_body = request.method == "POST"
        # In a list, so that it can be freed once it is parsed.
        body = [await read_body(request, limits.body_bytes, allowance) if has_body else b"{}"]

        async def send_in_time(message: Message) -> None:
            # A client that has stopped reading mustn't keep memory from others for ever.
            if not allowance.is_large:
                return await send(message)
            timer = asyncio.get_running_loop().call_later(_SEND_SECONDS, watcher.cancel)
            try:
                await send(message)
            finally:
                timer.cancel()

        async def answer() -> None:
            try:
                await handle()
            except asyncio.CancelledError as error:
                _drop_tracebacks(error)
                raise

        async def handle() -> None:
            parameters = await parse_body(body.pop(), allowance)
            service = exchange.service = models.named(parameters.get("model"))
            call = Call(parameters, origin, service, await service.model(), allowance)
            del parameters
            async with call.streams:
                response = exchange.response = await self.handler(call)
                await response(request.scope, request.receive, send_in_time)

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        work, watcher = asyncio.create_task(answer()), asyncio.create_task(watch())
        tasks = [work, watcher]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        except asyncio.CancelledError as error:
            # After its drain uvicorn stops the loop at once, so the answer can't wait for cleanup.
            if SHUTDOWN in str(error):
                tasks = []
            raise
        finally:
            work.cancel()
            watcher.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def _drop_tracebacks(error: BaseException | None) -> None:
    """Frees the frames that an exception has left.

    A task's exception is part of a reference cycle. Its frames would keep a request's parsed body
    until the next full garbage collection, and make that stall the event loop.
    """
    while error is not None:
        error.__traceback__, error = None, error.__context__


def _valid_key(request: Request, api_key: str | None) -> bytes | None:
    """Returns the request's key if that is valid, or an empty one if the server wants none."""
    if api_key is None:
        return b""
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    texts = (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    # A file of keys has one on each line.
    keys = [line.strip().encode() for line in api_key.splitlines() if line.strip()]
    given = (text.strip().encode("latin-1") for text in texts)
    return next((it for it in given for key in keys if secrets.compare_digest(it, key)), None)


def authorize(request: Request, api_key: str | None) -> None:
    """Raises unless the request has a valid key, and isn't a form that another site posted."""
    if _valid_key(request, api_key) is None:
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        raise HttpError(401, message, code="invalid_api_key")
    # A page of any site may post a form or plain text here. For JSON, its browser asks first.
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if request.method == "POST" and "origin" in request.headers and kind != "application/json":
        raise HttpError(415, "a browser must send its request as application/json")
