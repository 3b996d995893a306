"""The playground's files, and the route behind its grammar editor."""

from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .. import GrammarError
from .._work.job import checkpoint
from ._access import ROUTE_KEY
from ._call import Call
from ._responses import as_json

_FILES = {
    "index.html": "text/html",
    "style.css": "text/css",
    "icon.svg": "image/svg+xml",
    **dict.fromkeys(["main.js", "api.js", "chat.js", "editor.js", "presets.js"], "text/javascript"),
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_SAMPLES = 4
# The shortest sentence of a grammar may be far longer than the grammar.
_MAX_SAMPLE = 2000


def routes() -> list[Route]:
    def route(name: str, kind: str) -> Route:
        content = (files(__package__) / "playground" / name).read_bytes()
        path = "/" if name == "index.html" else f"/playground/{name}"

        async def serve(request: Request) -> Response:
            request.scope[ROUTE_KEY] = path
            return Response(content, headers=_HEADERS, media_type=kind)

        return Route(path, serve)

    return [route(name, kind) for name, kind in _FILES.items()]


async def check_grammar(call: Call) -> Response:
    grammar = await call.take_grammar()
    call.finish()
    if grammar is None:
        raise ValueError("give a grammar or a json_schema")

    def report() -> dict[str, list[str]]:
        kind, (source, *options) = grammar._recipe
        # Random whitespace would only hide the shape of a schema's instances.
        is_schema = kind == "json_schema"
        shown = grammar._of((kind, (source, options[0], 0, False))) if is_schema else grammar
        size = min(shown._max_size(None), _MAX_SAMPLE)
        samples: dict[str, None] = {}
        try:
            for _ in range(_SAMPLES):
                checkpoint()
                samples[shown.sample(max_size=size)] = None
        except GrammarError as error:
            return {"warnings": [*grammar.warnings, f"no samples: {error}"], "samples": []}
        return {"warnings": grammar.warnings, "samples": list(samples)}

    return as_json(await call.off_loop(report, grammar._recipe))
