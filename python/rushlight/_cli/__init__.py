"""The `rushlight` command. Generated text and reports go to stdout, all else to stderr."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from .. import RushlightError, __version__
from . import (
    batch,
    bench,
    cache,
    chat,
    classify,
    convert,
    doctor,
    embed,
    grammar,
    inspect,
    logs,
    perplexity,
    rerank,
    run,
    serve,
)

_COMMANDS = {
    "run": run,
    "chat": chat,
    "serve": serve,
    "batch": batch,
    "classify": classify,
    "embed": embed,
    "rerank": rerank,
    "grammar": grammar,
    "convert": convert,
    "perplexity": perplexity,
    "inspect": inspect,
    "bench": bench,
    "cache": cache,
    "doctor": doctor,
}
_ASCII = ("ascii", "us-ascii", "ansi_x3.4-1968")


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="rushlight", description="Run open language models.")
    parser.add_argument("--version", action="version", version=f"rushlight {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))

    # Only a parser without subcommands lets flags stand between its positional arguments.
    name = argv[0] if argv and argv[0] in _COMMANDS else parser.parse_args(argv).command
    args = commands.choices[name].parse_intermixed_args(argv[1:])
    # A model may write any character.
    if isinstance(sys.stdout, io.TextIOWrapper) and _nobody_chose(sys.stdout.encoding):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        with logs.configured(args):
            _COMMANDS[name].execute(args)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would report the same failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (RushlightError, ValueError, OSError) as error:
        print(f"rushlight: error: {error}", file=sys.stderr)
        return 1
    return 0


def _nobody_chose(encoding: str) -> bool:
    """Whether stdout's encoding is an accident: an ASCII locale, or Windows' old code page."""
    by_windows = sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING")
    return by_windows or encoding.lower() in _ASCII
