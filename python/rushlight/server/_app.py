"""The table of routes, and the ASGI app that serves them."""

import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Unpack

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .. import LoadOptions, Snapshot, _checks
from . import _embeddings, _llama_cpp, _openai, _playground
from ._call import Call
from ._errors import HttpError
from ._middleware import Admission, Endpoint, Handler
from ._responses import as_json, error_response
from ._service import Limits, Service, Source


async def _health(call: Call) -> Response:
    return as_json({"status": "ok"})


async def _metrics(call: Call) -> Response:
    text = call.service.metrics.render(call.model.stats())
    return Response(text, media_type="text/plain; version=0.0.4")


_ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", "/v1/chat/completions", _openai.chat),
    ("POST", "/v1/completions", _openai.completions),
    ("POST", "/v1/embeddings", _embeddings.embeddings),
    ("GET", "/v1/models", _openai.models),
    ("GET", "/v1/models/{name:path}", _openai.model),
    ("POST", "/completion", _llama_cpp.completion),
    ("POST", "/tokenize", _llama_cpp.tokenize),
    ("POST", "/detokenize", _llama_cpp.detokenize),
    ("POST", "/grammar/check", _playground.check_grammar),
    ("GET", "/health", _health),
    ("GET", "/metrics", _metrics),
]


def create_app(
    model_or_source: Source,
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
    """
    if api_key is not None and not _checks.instance("api_key", api_key, str).strip():
        raise ValueError("api_key is empty; give one, or None for a server without")
    service = Service(model_or_source, name, snapshots, options)
    admission = Admission(service, limits or Limits(), api_key)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        await service.start()
        try:
            yield
        finally:
            await service.stop()

    routes = [
        Route(
            path, Endpoint(admission, path, handler, is_open=handler is _health), methods=[method]
        )
        for method, path, handler in _ROUTES
    ]
    return Starlette(
        routes=routes + _playground.routes(),
        lifespan=lifespan,
        exception_handlers={HTTPException: _no_route},
    )


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = error_response(
        HttpError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    )
    response.headers.update(error.headers or {})
    return response
