"""Print texts in the order of their relevance to a query, each with its score, as lines of JSON."""

import argparse
import json

from .. import Model
from . import shared
from .texts import add_texts, read_texts


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_loading(parser)
    add = parser.add_argument
    add("query", metavar="QUERY")
    add_texts(parser)
    add("-n", "--top-n", type=int, metavar="N", help="print only so many of the best")
    add("--truncate", action="store_true", help="cut a text that is too long with the query")
    add("--instruction", metavar="TEXT", help="tells Qwen3-Reranker what relevant means")


def execute(args: argparse.Namespace) -> None:
    texts = read_texts(args)
    with Model.load(args.model, **shared.load_options(args)) as model:
        ranking = model.rerank(
            args.query,
            texts,
            top_n=args.top_n,
            truncate=args.truncate,
            instruction=args.instruction,
        )
    for ranked in ranking:
        line = {"index": ranked.index, "score": ranked.score, "text": texts[ranked.index]}
        print(json.dumps(line, ensure_ascii=False))
