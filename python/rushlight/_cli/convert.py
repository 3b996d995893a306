"""Write a model as a GGUF file, which llama.cpp reads too."""

import argparse
from pathlib import Path

from .. import convert
from . import shared


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_source(parser)
    add = parser.add_argument
    add("target", nargs="?", type=Path, help="the file to write")
    add("kind", nargs="?", metavar="KIND", help=f"{shared.RECIPES}; f16 by default")
    add("-o", "--output", "--outfile", type=Path, metavar="FILE", help="the same as the target")
    add("-q", "--quantize", "--outtype", metavar="KIND", help="the same as KIND")
    add("--tokenizer", "--copy-vocab-from-model", metavar="SOURCE", help=shared.TOKENIZER)
    add("-t", "--threads", type=int, metavar="N")


def execute(args: argparse.Namespace) -> None:
    if (args.target is None) == (args.output is None) or (args.kind and args.quantize):
        raise ValueError("give one file to write, and at most one kind")
    target = args.target or args.output
    formats = convert(
        args.model,
        target,
        quantize=args.kind or args.quantize,
        tokenizer=args.tokenizer,
        revision=args.revision,
        threads=args.threads,
    )
    sizes = ", ".join(f"{size / 1e6:,.1f} MB of {name}" for name, size in formats.items())
    shared.note(f"wrote {target}: {sizes}")
