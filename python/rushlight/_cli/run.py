"""Stream the answer to one prompt."""

import argparse
import sys
from pathlib import Path

from .. import Model, Prompt, Snapshot
from . import shared


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_loading(parser)
    parser.add_argument("prompt", nargs="?", help="a user message; without it, stdin is read")
    parser.add_argument("-p", "--prompt", dest="flagged_prompt", metavar="TEXT", help="the same")
    parser.add_argument("-f", "--file", help="read the prompt from this file")
    parser.add_argument("--stdin", action="store_true", help="add stdin after the prompt")
    parser.add_argument("--raw", action="store_true", help="continue the text, with no template")
    parser.add_argument("--suffix", metavar="TEXT", help="fill in between the raw prompt and this")
    shared.add_generation(parser, "the prompt")
    add = parser.add_argument_group("prompt cache").add_argument
    add("--prompt-cache", type=Path, metavar="FILE", help="keep the prompt's work for the next run")
    add("--prompt-cache-ro", action="store_true", help="read that file, and never write it")


def execute(args: argparse.Namespace) -> None:
    text = _text(args)
    if args.suffix is not None and (args.system is not None or args.prompt_cache is not None):
        raise ValueError("--suffix can't take --system or --prompt-cache")
    args.raw |= args.suffix is not None
    if args.raw and args.system is not None:
        raise ValueError("--raw uses no chat template, so it can't take --system")

    def as_prompt(text: str) -> Prompt:
        return text if args.raw else [*shared.opening(args), {"role": "user", "content": text}]

    prompt, options = as_prompt(text), shared.generate_options(args)
    if isinstance(negative := options.get("negative_prompt"), str):
        options["negative_prompt"] = as_prompt(negative)
    with Model.load(args.model, **shared.load_options(args)) as model:
        if args.prompt_cache is not None:
            options["snapshot"] = _cached(model, prompt, args.prompt_cache, args.prompt_cache_ro)
        reply = shared.answer(model, prompt, options)

    usage, timings, info, stats = reply.usage, reply.timings, model.info, model.stats()
    found = max(usage.prompt_tokens - stats.prefill_tokens, 0)
    # The first token comes from prefill, and an end token takes a step without being counted.
    steps = usage.completion_tokens - (reply.finish_reason == "length")
    shared.note(
        f"prompt {usage.prompt_tokens} tokens{_rate(stats.prefill_tokens, stats.prefill_seconds)}"
        f"{f' ({found} from the cache)' if args.prompt_cache else ''}, "
        f"reply {usage.completion_tokens} tokens{_rate(steps, timings.decode)}, "
        f"seed {reply.seed}, {info.kernels} kernels on {info.threads} threads"
    )
    if problem := shared.why_cut(reply, options):
        raise ValueError(problem)


def _cached(model: Model, prompt: Prompt, path: Path, read_only: bool) -> Snapshot:
    """Returns the snapshot in the file `path`, first bringing it up to date with the prompt.

    Only an empty file, or this model's snapshot of a prompt, is ever overwritten.
    """
    if not path.parent.is_dir():
        raise ValueError(f"the folder of {path} doesn't exist")
    old = Snapshot.load(path) if read_only or (path.exists() and path.stat().st_size) else None
    tokens = model.tokenize(prompt)
    if old and (read_only or old.tokens[: len(tokens)] == tokens):
        return old
    if old and old._core.generation():
        raise ValueError(f"{path} is a stream's snapshot; name another, or add --prompt-cache-ro")
    new = model.prefill(tokens, snapshot=old)
    new.save(path)
    return new


def _text(args: argparse.Namespace) -> str:
    given = [text for text in (args.prompt, args.flagged_prompt, args.file) if text is not None]
    if len(given) > 1 or (not given and not args.stdin and sys.stdin.isatty()):
        raise ValueError("give one prompt: as an argument, with --file, or on stdin")
    # Code may be filled in at the very start of a file.
    read = shared.read_nonempty if args.suffix is None else shared.read_input
    if given and args.file is None:
        # In an ASCII locale, Python hands over other bytes escaped.
        text = str(given[0]).encode(errors="surrogateescape").decode()
    else:
        text = read(args.file).removesuffix("\n")
    return "\n\n".join([text, read(None).removesuffix("\n")]) if given and args.stdin else text


def _rate(tokens: int, seconds: float) -> str:
    return f" at {tokens / seconds:.1f}/s" if tokens > 0 and seconds > 0 else ""
