"""The table of routes, and the ASGI app that serves them."""

import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Unpack

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .. import LoadOptions, Snapshot, _checks
from . import _anthropic, _embeddings, _llama_cpp, _openai, _playground, _rerank, _responses_api
from ._access import ROUTE_KEY, AccessLog
from ._call import Call
from ._errors import HttpError
from ._metrics import render
from ._middleware import Admission, Endpoint, Handler
from ._models import Models
from ._responses import as_json
from ._service import Limits, Service, Source


async def _live(request: Request) -> Response:
    """Answers whether or not the models have been loaded."""
    request.scope[ROUTE_KEY] = "/live"
    return as_json({"status": "ok"})


async def _health(call: Call) -> Response:
    for service in call.models:
        await service.model()
    return as_json({"status": "ok"})


async def _metrics(call: Call) -> Response:
    families = {it.name: it.metrics.families(await it.model()) for it in call.models}
    return Response(render(families), media_type="text/plain; version=0.0.4")


_ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", "/v1/chat/completions", _openai.chat),
    ("POST", "/v1/completions", _openai.completions),
    ("POST", "/v1/responses", _responses_api.create),
    ("GET", "/v1/responses/{id}", _responses_api.retrieve),
    ("DELETE", "/v1/responses/{id}", _responses_api.delete),
    ("POST", "/v1/messages", _anthropic.messages),
    ("POST", "/v1/messages/count_tokens", _anthropic.count_tokens),
    ("POST", "/v1/embeddings", _embeddings.embeddings),
    # Cohere's current clients ask for the second, and llama.cpp's and vLLM's may ask for the third.
    *(("POST", path, _rerank.rerank) for path in ("/v1/rerank", "/v2/rerank", "/rerank")),
    ("GET", "/v1/models", _openai.models),
    ("GET", "/v1/models/{name:path}", _openai.model),
    ("POST", "/completion", _llama_cpp.completion),
    ("POST", "/infill", _llama_cpp.infill),
    ("POST", "/tokenize", _llama_cpp.tokenize),
    ("POST", "/detokenize", _llama_cpp.detokenize),
    ("POST", "/grammar/check", _playground.check_grammar),
    ("GET", "/health", _health),
    ("GET", "/metrics", _metrics),
]


def create_app(
    model_or_source: Source | Mapping[str, Source],
    *,
    api_key: str | None = None,
    name: str | None = None,
    snapshots: Iterable[Snapshot | str | os.PathLike[str]] = (),
    limits: Limits | None = None,
    **options: Unpack[LoadOptions],
) -> Starlette:
    """Returns an ASGI app that serves a model, to run by itself or to mount in another.

    A source is loaded with `options` at start-up, or in a mounted app by the first request. Each
    request starts from the one of `snapshots` that shares the most with its prompt.

    A mapping from names to models serves them all, and a request's `model` chooses one.
    """
    if api_key is not None and not _checks.instance("api_key", api_key, str).strip():
        raise ValueError("api_key is empty; give one, or None for a server without")
    limits = limits or Limits()
    models = Models(_services(model_or_source, name, snapshots, options), limits)
    admission = Admission(models, limits, api_key)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with AsyncExitStack() as started:
            for service in models:
                await service.start()
                started.push_async_callback(service.stop)
            yield

    def route(method: str, path: str, handler: Handler) -> Route:
        endpoint = Endpoint(admission, path, handler, is_probe=handler is _health)
        if path.startswith("/v1/messages"):
            endpoint = replace(endpoint, error_body=_anthropic.error_body)
        return Route(path, endpoint, methods=[method])

    app = Starlette(
        routes=[*(route(*row) for row in _ROUTES), Route("/live", _live), *_playground.routes()],
        middleware=[Middleware(AccessLog)],
        lifespan=lifespan,
        exception_handlers={HTTPException: _no_route},
    )
    app.state.models = models
    return app


def _services(
    given: Source | Mapping[str, Source],
    name: str | None,
    snapshots: Iterable[Snapshot | str | os.PathLike[str]],
    options: LoadOptions,
) -> list[Service]:
    if not isinstance(given, Mapping):
        return [Service(given, name, snapshots, options)]
    if not given or not all(isinstance(it, str) and it for it in given):
        raise ValueError("the mapping of models needs at least one, and a name for each")
    if name is not None or (snapshots and len(given) > 1):
        raise ValueError(f"{'snapshots are' if name is None else 'name is'} for a single model")
    return [
        Service(source, each, snapshots, options, shares_options=len(given) > 1)
        for each, source in given.items()
    ]


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    refusal = HttpError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    # In a mounted app, the path begins with that of the mount.
    is_anthropic = "/v1/messages" in request.url.path
    response = as_json(
        _anthropic.error_body(refusal) if is_anthropic else refusal.body, refusal.status
    )
    response.headers.update(error.headers or {})
    return response
