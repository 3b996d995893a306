"""Serve models over HTTP, with OpenAI's, Anthropic's and llama.cpp's routes and a playground."""

import argparse
import ipaddress
import json
import os
import re
import socket
import sys
from contextlib import ExitStack

from .. import RushlightError, _checks
from .._files import read_text
from . import shared

# A URL may have a `=` in its query, which follows a `?`.
_NAMED = re.compile(r"([^=?]+)=(.+)")
_LIMITS = {
    "body_bytes": "in a request",
    "body_memory": "for all large bodies together",
    "grammar_bytes": "in its grammar, schema and tools",
    "choices": "that it asks for",
    "requests": "in progress",
    "store_bytes": "of responses that are kept for previous_response_id",
    "seconds": "for a generation",
}


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_loading(parser)
    parser.add_argument("more", nargs="*", metavar="NAME=MODEL", help="several, each with its name")
    add = parser.add_argument_group("serving").add_argument
    add("--host", default="127.0.0.1", help="by default, only this machine can connect")
    add("--port", type=int, default=8080, help="8080 by default; 0 takes a free one")
    add("--api-key", metavar="KEY", help="or set RUSHLIGHT_API_KEY, which `ps` doesn't show")
    add("--api-key-file", metavar="FILE", help="with a key on each line")
    add("-a", "--name", "--alias", help="of the model in answers")
    add("--snapshot", action="append", default=[], metavar="FILE", help="start prompts from it")
    add("--chat-template-file", metavar="FILE", help="a Jinja template to use instead")
    add("-np", "--max-concurrency", "--parallel", type=int, metavar="N")
    add("--max-queue", type=int, metavar="N")
    add("--access-log", action=argparse.BooleanOptionalAction, help="by default, at the level info")
    add("--drain-seconds", type=int, default=30, metavar="N", help="for requests after SIGTERM")
    for name, text in _LIMITS.items():
        kind, shown = (shared.size, "SIZE") if name.endswith(("bytes", "memory")) else (int, "N")
        add(f"--max-{name.replace('_', '-')}", type=kind, metavar=shown, help=text)


def execute(args: argparse.Namespace) -> None:
    try:
        from ..server import Limits, create_app  # isort: skip
        from ..server._process import Server
    except ModuleNotFoundError as error:
        raise RushlightError(
            f"`serve` needs {error.name}; install Rushlight's `server` extra"
        ) from None
    from starlette.middleware import Middleware

    from ..server._hosts import LocalNamesOnly
    from ..server._service import name_of

    key = os.environ.get("RUSHLIGHT_API_KEY") if args.api_key is None else args.api_key
    key = key if args.api_key_file is None else read_text(args.api_key_file)
    given = {name: getattr(args, f"max_{name}") for name in _LIMITS}
    limits = Limits(**{name: value for name, value in given.items() if value is not None})
    drain_seconds = _checks.integer("--drain-seconds", args.drain_seconds)
    sources = _named([args.model, *args.more]) or {args.name or name_of(args.model): args.model}
    if len(sources) > 1 and (args.name or args.snapshot):
        raise ValueError("--name and --snapshot are for a single model")
    options = shared.load_options(args)
    app = create_app(sources, api_key=key, snapshots=args.snapshot, limits=limits, **options)
    with _bind(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]
        if key is None and ipaddress.ip_address(host).is_loopback:
            # As the innermost, so that its refusals have an id and are logged.
            app.user_middleware.append(Middleware(LocalNamesOnly))
        elif key is None:
            shared.note("anyone who can reach this address can use the model; set --api-key")
        names, url = ", ".join(sources), f"http://{f'[{host}]' if ':' in host else host}:{port}/"

        def announce(is_ready: bool) -> None:
            text = (
                f"serving {names} at {url}" if is_ready else f"listening at {url}; loading {names}"
            )
            if args.log_format == "json":
                print(json.dumps({"message": text, "url": url, "ready": is_ready}), file=sys.stderr)
            else:
                shared.note(text)

        Server(app, drain_seconds, announce).serve_until_stopped(listener)


def _named(arguments: list[str]) -> dict[str, str]:
    """Reads `NAME=MODEL` arguments. It returns nothing for one model that is given no name."""
    pairs = [None if os.path.exists(it) else _NAMED.fullmatch(it) for it in arguments]  # noqa: PTH110
    sources = {pair[1]: pair[2] for pair in pairs if pair}
    if len(sources) < len(arguments) and len(arguments) > 1:
        raise ValueError("give each of several models as NAME=MODEL, with a name of its own")
    return sources


def _bind(host: str, port: int) -> socket.socket:
    """Binds the server's socket. This comes before loading, so that a taken port fails at once."""
    _checks.integer("--port", port, high=65_535)
    with ExitStack() as on_failure:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = found[0]
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            # Windows restarts on a port without this, and with it shares one that is taken.
            if sys.platform != "win32":
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen()
        except OSError as error:
            raise OSError(f"can't listen on {host}:{port}: {error.strerror}") from None
        on_failure.pop_all()
    return listener
