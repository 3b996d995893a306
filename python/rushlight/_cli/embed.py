"""Print the embedding of each text, as a line of JSON."""

import argparse
import json

from .. import Model
from . import shared
from .texts import add_texts, read_texts

_POOLINGS = ["mean", "last", "cls", "max", "mean_sqrt_len_tokens", "weightedmean"]


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_loading(parser)
    add_texts(parser)
    add = parser.add_argument
    add("--pooling", choices=_POOLINGS, help="by default the model's own, or else the mean")
    add("--dimensions", type=int, metavar="N", help="keep only the first values")
    add("--normalize", action=argparse.BooleanOptionalAction, default=True, help="to a length of 1")
    add("--truncate", action="store_true", help="cut a text that is too long")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--prompt-name", metavar="NAME", help="one of the model's own prompts, such as query")
    add("--prompt", metavar="TEXT", help="goes before each text")


def execute(args: argparse.Namespace) -> None:
    texts = read_texts(args)
    names = ("pooling", "dimensions", "normalize", "truncate", "prompt_name", "prompt")
    with Model.load(args.model, **shared.load_options(args)) as model:
        vectors = model.embed(texts, **{name: getattr(args, name) for name in names})
    for vector in vectors:
        print(json.dumps(vector.tolist()))
