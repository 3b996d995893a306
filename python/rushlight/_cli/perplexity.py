"""Measure how well a model predicts a text, and how far it is from another model."""

import argparse
import json
import sys
from contextlib import ExitStack
from dataclasses import asdict

from .. import Model, PerplexityOptions
from .._generate.perplexity import divergence
from .._generate.waiting import run
from . import shared

_LINES = {
    "perplexity": "perplexity {:.4f}",
    "tokens": "tokens scored {:,}",
    "reference_perplexity": "the reference's perplexity {:.4f}",
    "kl": "mean KL divergence {:.3e}",
    "kl_p99": "its 99th percentile {:.3e}",
    "same_top": "same likeliest token {:.2%}",
}


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_loading(parser)
    add = parser.add_argument
    add("text", nargs="?", metavar="FILE", help="the text; without it, stdin is read")
    add("-f", "--file", help="the same")
    add("--window", type=int, metavar="N", help="tokens seen at once; by default the context")
    add("--stride", "--ppl-stride", type=int, metavar="N", help="from one window to the next")
    add("--reference", "--against", metavar="MODEL", help="also report the KL divergence from it")
    add("--json", action="store_true", help="print the figures as JSON")


def execute(args: argparse.Namespace) -> None:
    if (args.text and args.file) or (not (args.text or args.file) and sys.stdin.isatty()):
        raise ValueError("give one text: as a file, or on stdin")
    text = shared.read_input(args.text or args.file)
    options: PerplexityOptions = {"window": args.window, "stride": args.stride or None}
    with ExitStack() as models:
        model = models.enter_context(Model.load(args.model, **shared.load_options(args)))
        reference = None
        if args.reference is not None:
            # The reference is as it is stored: the other flags are what is being measured.
            other = Model.load(
                args.reference, context_length=model.info.context_length, threads=args.threads
            )
            reference = models.enter_context(other)._loaded
        figures = asdict(run(divergence(model._loaded, reference, text, options)))
    shown = {name: figures[name] for name in list(_LINES)[: None if reference else 2]}
    lines = (_LINES[name].format(value) for name, value in shown.items())
    print(json.dumps(shown) if args.json else "\n".join(lines))
