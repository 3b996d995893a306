"""Talk with a model, a line at a time."""

import argparse
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from .. import ContextLengthError, Message, Model
from .._files import decode_text
from . import shared

_HELP = """\
/clear  forgets the conversation
/help   shows this
/exit   ends the chat, as do /quit and Ctrl-D
Ctrl-C stops an answer. Any other line is a message; begin it with // to send a word with one /."""
# A path, or a sentence that begins with one, is a message.
_COMMAND = re.compile(r"/([a-z]+|\?)", re.IGNORECASE)


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_loading(parser)
    shared.add_generation(parser, "the system message")


def execute(args: argparse.Namespace) -> None:
    options = shared.generate_options(args)
    negative = options.get("negative_prompt")
    with Model.load(args.model, **shared.load_options(args)) as model:
        shared.note("/help lists the commands; Ctrl-C stops an answer, and Ctrl-D ends")
        history = shared.opening(args)
        for line in _lines():
            command = line.strip().lower() if _COMMAND.fullmatch(line.strip()) else None
            if command in ("/exit", "/quit", "/bye"):
                break
            if command == "/clear":
                history = shared.opening(args)
            elif command in ("/help", "/?"):
                print(_HELP, file=sys.stderr)
            elif command:
                shared.note(f"{command} is no command; /help lists them")
            elif line.strip():
                if line.startswith("//") and _COMMAND.fullmatch(line[1:]):
                    line = line[1:]
                question: Message = {"role": "user", "content": line}
                if negative is not None:
                    turns = [*history[len(shared.opening(args)) :], question]
                    options["negative_prompt"] = [{"role": "system", "content": negative}, *turns]
                try:
                    reply = shared.answer(model, [*history, question], options)
                    history += [question, reply.message]
                    if problem := shared.why_cut(reply, options):
                        shared.note(problem)
                except ContextLengthError as error:
                    shared.note(
                        f"{error}; /clear starts anew, and --truncation auto drops old turns"
                    )
                except KeyboardInterrupt:
                    print(flush=True)
                    shared.note("stopped; this exchange is left out of the conversation")


def _lines() -> Iterator[str]:
    return _typed_lines() if sys.stdin.isatty() else _piped_lines()


def _piped_lines() -> Iterator[str]:
    """Yields stdin's lines: a file's at once, as it may be UTF-16, and a pipe's as they come."""
    source = sys.stdin.buffer
    for piece in [source.read()] if source.seekable() else source:
        yield from decode_text(piece, "stdin").split("\n")


def _typed_lines() -> Iterator[str]:
    if on_terminal := sys.stdout.isatty():
        # Importing it gives `input` editing and history.
        with suppress(ImportError):
            import readline  # noqa: F401
    with suppress(EOFError):
        while True:
            if not on_terminal:
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if on_terminal else "")
