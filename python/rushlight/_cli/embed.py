"""Print the embedding of each text, as a line of JSON."""

import argparse
import json
import sys

from .. import Model
from . import shared


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_loading(parser)
    add = parser.add_argument
    add("texts", nargs="*", metavar="TEXT", help="without any, each line of stdin is one")
    add("-f", "--file", help="a text on each line")
    add("--pooling", choices=["mean", "last"], help="by default the model's own, or else the mean")
    add("--dimensions", type=int, metavar="N", help="keep only the first values")
    add("--normalize", action=argparse.BooleanOptionalAction, default=True, help="to a length of 1")


def execute(args: argparse.Namespace) -> None:
    if (args.texts and args.file) or (not (args.texts or args.file) and sys.stdin.isatty()):
        raise ValueError("give the texts as arguments, with --file, or on stdin")
    texts = args.texts or shared.read_input(args.file).rstrip("\n").split("\n")
    with Model.load(args.model, **shared.load_options(args)) as model:
        vectors = model.embed(
            texts, pooling=args.pooling, dimensions=args.dimensions, normalize=args.normalize
        )
    for vector in vectors:
        print(json.dumps(vector.tolist()))
