"""The Ray Serve application: an ingress that takes requests, and the replicas it routes them to."""

import os
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any, Unpack

import numpy as np
import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import BackPressureError
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from .. import Chunk, LoadOptions, OverloadedError, Prompt, Reply, Snapshot, Stats, _checks
from .._load.loader import MAX_CONCURRENCY, MAX_QUEUE
from ..server import Limits
from ..server._access import id_headers, request_id
from ..server._anthropic import error_body
from ..server._body import read_body
from ..server._errors import HttpError, to_http_error
from ..server._middleware import authorize
from ..server._responses import as_event, as_json, as_named_event
from ..server._service import name_of
from ._replica import Replica
from ._routing import PrefixRouter, prefix, prefix_of_body

_ATTEMPTS = 3
_SCOPE = (
    "type",
    "http_version",
    "method",
    "scheme",
    "path",
    "root_path",
    "query_string",
    "headers",
)


def put_snapshot(snapshot: Snapshot) -> "ray.ObjectRef[Any]":
    """Puts a snapshot in the object store, for as long as this process lives."""
    return ray.put(np.frombuffer(snapshot.to_bytes(), np.uint8))


def deployment(
    source: str | os.PathLike[str],
    *,
    replicas: int = 1,
    snapshot: "Snapshot | ray.ObjectRef[Any] | None" = None,
    actor_options: Mapping[str, Any] | None = None,
    api_key: str | None = None,
    name: str | None = None,
    limits: Limits | None = None,
    **options: Unpack[LoadOptions],
) -> serve.Application:
    """Returns an application for `serve.run`: the server's routes, and a handle that generates.

    Each replica loads `source` with `options`, and reserves a CPU for each of its `threads`.
    """
    _checks.known_options(options, LoadOptions.__annotations__)
    options["threads"] = options.get("threads") or 1
    limits, queue = limits or Limits(), options.get("max_queue", MAX_QUEUE)
    stored = put_snapshot(snapshot) if isinstance(snapshot, Snapshot) else snapshot
    name = name or name_of(source)
    serving = {"api_key": api_key, "name": name, "limits": limits}
    # Prompts are users' data, and an address may hold one.
    logs = {"enable_access_log": False}
    router: dict[str, Any] = {"request_router_class": PrefixRouter}
    workers: Any = serve.deployment(
        num_replicas=_checks.integer("replicas", replicas, low=1),
        max_ongoing_requests=options.get("max_concurrency", MAX_CONCURRENCY),
        max_queued_requests=-1 if queue is None else max(queue, 1),
        ray_actor_options={"num_cpus": options["threads"], **(actor_options or {})},
        request_router_config=RequestRouterConfig(**router),
        logging_config=logs,
    )(Replica)
    # The ingress takes more requests than the limit, so that it can refuse the excess itself.
    front: Any = serve.deployment(
        max_ongoing_requests=2 * limits.requests + 16,
        ray_actor_options={"num_cpus": 0},
        logging_config=logs,
    )(Front)
    bound = workers.bind(os.fspath(source), options, [stored] if stored else [], serving)
    application: serve.Application = front.bind(bound, limits, api_key)
    return application


class Front:
    """The ingress deployment, which routes HTTP requests and a handle's calls to the replicas."""

    def __init__(self, replicas: Any, limits: Limits, api_key: str | None) -> None:
        self._replicas, self._limits = replicas.options(stream=True), limits
        self._api_key, self._in_progress = api_key, 0

    async def generate(self, prompt: Prompt, **options: Any) -> Reply:
        """Runs `AsyncModel.generate` on a replica."""
        replies: list[Reply] = [
            it async for it in self._ask("generate", prefix(prompt), prompt, options)
        ]
        return replies[0]

    async def stream(self, prompt: Prompt, **options: Any) -> AsyncIterator[Chunk]:
        """Runs `AsyncModel.stream` on a replica, and yields its chunks."""
        async with aclosing(self._ask("stream", prefix(prompt), prompt, options)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def stats(self, prompt: Prompt) -> Stats:
        """Returns the statistics of the replica that this prompt would go to."""
        found: list[Stats] = [it async for it in self._ask("stats", prefix(prompt))]
        return found[0]

    async def __call__(self, request: Request) -> Response:
        identity = request_id(request.headers)
        response = await self._answer(request, identity)
        response.headers.update(id_headers(request.url.path, identity))
        # Serve's proxy draws an id for a request that has none, and puts it on the response itself.
        del response.headers["x-request-id"]
        return response

    async def _answer(self, request: Request, identity: str) -> Response:
        # Answered here: a busy replica would keep a health check waiting, and so look dead.
        if request.url.path.endswith(("/health", "/live")):
            return as_json({"status": "ok"})
        try:
            if request.method == "POST":
                authorize(request, self._api_key)
            body = await read_body(request, self._limits.body_bytes)
            scope = {key: request.scope[key] for key in _SCOPE if key in request.scope}
            scope["headers"] = [(b"x-request-id", identity.encode()), *scope["headers"]]
            messages = self._ask("http", prefix_of_body(body), scope, body)
            start = await anext(messages)
        except Exception as error:
            refusal = to_http_error(error)
            return as_json(_error_body(request, refusal), refusal.status)
        headers = {name.decode(): value.decode() for name, value in start["headers"]}

        async def relay() -> AsyncIterator[bytes]:
            async with aclosing(messages):
                try:
                    async for message in messages:
                        yield message.get("body", b"")
                except ray.exceptions.RayActorError:
                    if "content-length" in headers:
                        raise
                    lost = HttpError(503, "the replica was lost; send the request again")
                    event = _error_body(request, lost)
                    yield as_named_event(event) if "type" in event else as_event(event)

        return StreamingResponse(relay(), start["status"], headers)

    async def _ask(self, method: str, *arguments: object) -> AsyncGenerator[Any, None]:
        """Yields a replica's answers, unless the limit on requests in progress has been reached."""
        if self._in_progress >= (limit := self._limits.requests):
            raise OverloadedError(f"{limit} requests are already in progress; retry later")
        self._in_progress += 1
        try:
            async with aclosing(self._ask_a_replica(method, *arguments)) as answers:
                async for answer in answers:
                    yield answer
        finally:
            self._in_progress -= 1

    async def _ask_a_replica(self, method: str, *arguments: object) -> AsyncGenerator[Any, None]:
        """Yields a replica's answers. If it dies before the first, another replica takes over."""
        has_answered = False
        for attempts_left in reversed(range(_ATTEMPTS)):
            answers = getattr(self._replicas, method).remote(*arguments)
            try:
                async for answer in answers:
                    has_answered = True
                    yield answer
                return
            except BackPressureError:
                raise OverloadedError(
                    "every replica is busy; retry later, or raise max_queue"
                ) from None
            except ray.exceptions.RayActorError:
                if has_answered or not attempts_left:
                    raise
            except BaseException:
                answers.cancel()
                raise


def _error_body(request: Request, error: HttpError) -> dict[str, Any]:
    """Returns an error in the shape that the route's protocol has."""
    return error_body(error) if "/v1/messages" in request.url.path else error.body
