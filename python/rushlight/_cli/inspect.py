"""Show a model's settings and tensors, and whether it can be run, without loading its weights."""

import argparse
import json
import math
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from .. import _checks, _core
from .._errors import ModelLoadError
from .._load.sources import previewed
from .._load.tokenizer import Tokenizer
from . import shared

_WIDTH = 70


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_source(parser)
    parser.add_argument("-c", "--context-length", type=int, metavar="N", help="to show memory for")
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")


def execute(args: argparse.Namespace) -> None:
    context = args.context_length
    context = _checks.integer("--context-length", context, 1, 2**24) if context else None
    with previewed(args.model, args.revision, progress=sys.stderr.isatty()) as path:
        found, chat_format = _core.inspect(path, context), _chat_format(path)
    settings, tensors, problem = json.loads(found["settings"]), found["tensors"], found["problem"]
    summary = {
        "architecture": found["architecture"],
        "parameters": sum(_parameters(it["name"], it["format"], it["shape"]) for it in tensors),
        "bytes": sum(tensor["bytes"] for tensor in tensors),
        "formats": dict(Counter(tensor["format"] for tensor in tensors).most_common()),
        "supported": problem is None,
        "chat_format": chat_format,
    }
    memory = found["memory"]
    if args.json:
        details = {"memory": memory, "problem": problem, "settings": settings, "tensors": tensors}
        print(json.dumps(summary | details, indent=2))
        return

    if memory:
        weights, kv = (f"{memory[part] / 2**20:,.0f} MiB" for part in ("weights", "kv"))
        summary["memory"] = f"{weights}, and {kv} for a context of {memory['context_length']}"
    _table(summary)
    if problem:
        print(_printable(problem))
    print()
    _table(settings)
    if args.tensors:
        print()
        _table({t["name"]: f"{t['format']:7} {' x '.join(map(str, t['shape']))}" for t in tensors})


def _parameters(name: str, stored_as: str, shape: Sequence[int]) -> int:
    """Safetensors keep MXFP4 as bytes: two weights in each of `_blocks`, and none in `_scales`."""
    in_each = {"blocks": 2, "scales": 0}.get(name.rpartition("_")[2], 1) if stored_as == "U8" else 1
    return in_each * math.prod(shape)


def _chat_format(path: Path) -> str | None:
    """Returns `None` for a file with no template, or with no tokenizer that can be read."""
    try:
        return Tokenizer(_core.Tokenizer(path))._chat.format
    except ModelLoadError:
        return None


def _table(rows: dict[str, object]) -> None:
    width = min(_WIDTH, max(map(len, rows), default=0))
    for name, value in rows.items():
        text = value if isinstance(value, str) else json.dumps(value)
        text = text if len(text) <= _WIDTH else f"{text[: _WIDTH - 3]}..."
        print(_printable(f"{name:{width}}  {text}"))


def _printable(text: str) -> str:
    """Escapes control characters, so that a file's strings can't steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
