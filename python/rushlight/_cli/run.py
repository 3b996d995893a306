"""Stream the answer to one prompt."""

import argparse
import sys

from .. import Model, Prompt
from .._files import decode_text, read_text
from . import shared


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_loading(parser)
    parser.add_argument("prompt", nargs="?", help="a user message; without it, stdin is read")
    parser.add_argument("-p", "--prompt", dest="flagged_prompt", metavar="TEXT", help="the same")
    parser.add_argument("-f", "--file", help="read the prompt from this file")
    parser.add_argument("--raw", action="store_true", help="continue the text, with no template")
    shared.add_generation(parser)


def execute(args: argparse.Namespace) -> None:
    text = _text(args)
    if args.raw and args.system is not None:
        raise ValueError("--raw uses no chat template, so it can't take --system")
    prompt: Prompt = (
        text if args.raw else [*shared.opening(args), {"role": "user", "content": text}]
    )
    options = shared.generate_options(args)
    with Model.load(args.model, **shared.load_options(args)) as model:
        reply = shared.answer(model, prompt, options)

    usage, timings, info = reply.usage, reply.timings, model.info
    # The first token comes from prefill, and an end token takes a step without being counted.
    steps = usage.completion_tokens - (reply.finish_reason == "length")
    shared.note(
        f"prompt {usage.prompt_tokens} tokens{_rate(usage.prompt_tokens, timings.prefill)}, "
        f"reply {usage.completion_tokens} tokens{_rate(steps, timings.decode)}, "
        f"seed {reply.seed}, {info.kernels} kernels on {info.threads} threads"
    )


def _text(args: argparse.Namespace) -> str:
    given = [text for text in (args.prompt, args.flagged_prompt, args.file) if text is not None]
    if len(given) > 1 or (not given and sys.stdin.isatty()):
        raise ValueError("give one prompt: as an argument, with --file, or on stdin")
    if given and args.file is None:
        return str(given[0])
    text = read_text(args.file) if given else decode_text(sys.stdin.buffer.read(), "stdin")
    return text.removesuffix("\n")


def _rate(tokens: int, seconds: float) -> str:
    return f" at {tokens / seconds:.1f}/s" if tokens > 0 and seconds > 0 else ""
