"""Check a grammar and texts against it, or print sentences of it."""

import argparse
import json
import random
import sys
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from .. import Grammar, MismatchError, _checks
from .._files import decode_text
from .._grammar.near_misses import NearMiss, NearMisses
from .shared import named_grammar

# Sentences in a row without a near miss, after which the grammar is taken to have none.
_ATTEMPTS = 100


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=["check", "sample"])
    add("grammar", help="a file of GBNF, Lark, ABNF or JSON Schema, or a shipped grammar's name")
    add("--start", metavar="RULE", help="the rule at which Lark or ABNF starts")
    add("--regex", action="store_true", help="the grammar is a regular expression")
    add = parser.add_argument_group("check").add_argument
    add("texts", nargs="*", metavar="TEXT", help="texts that must match")
    add("-f", "--file", action="append", default=[], help="a file that must match; - is stdin")
    add("--strict", action="store_true", help="fail on warnings too")
    add = parser.add_argument_group("sample").add_argument
    add("-n", "--count", type=int, default=10, metavar="N")
    add("-s", "--seed", type=int, metavar="N")
    add("--max-size", type=int, metavar="N", help="characters in a sentence")
    add("--near-misses", action="store_true", help="print texts that just fail, and mark edits")
    add("--json", action="store_true", help="print each as a JSON string, on one line")


def execute(args: argparse.Namespace) -> None:
    grammar = _load(args)
    for warning in grammar.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if args.strict and grammar.warnings:
        raise ValueError("the grammar has warnings")
    if args.action == "check":
        _check(grammar, args)
    elif args.texts or args.file:
        raise ValueError("only `grammar check` takes texts")
    else:
        _sample(grammar, args)


def _load(args: argparse.Namespace) -> Grammar:
    if args.start is not None:
        return Grammar.from_file(args.grammar, start=args.start)
    if args.regex:
        return Grammar.regex(args.grammar)
    return named_grammar(args.grammar)


def _check(grammar: Grammar, args: argparse.Namespace) -> None:
    texts = [(f"text {number}", text) for number, text in enumerate(args.texts, 1)]
    for path in args.file:
        name = "stdin" if path == "-" else path
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        text = decode_text(data, name)
        # The grammar may or may not want a last line end, and may want those of Windows.
        forms = [text, text.removesuffix("\n")]
        if b"\r" in data:
            forms += [form.replace("\n", "\r\n") for form in forms]
        texts.append((name, next(filter(grammar.matches, forms), forms[1])))
    failures = 0
    for name, text in texts:
        try:
            grammar.check(text)
            print(f"{name}: matches")
        except MismatchError as error:
            failures += 1
            lines = text[: error.offset].split("\n")
            print(f"{name}: line {len(lines)}, column {len(lines[-1]) + 1}, {error}")
    if failures:
        raise ValueError(f"{failures} of {len(texts)} texts don't match")
    if not texts:
        print(f"{args.grammar}: ok")


def _sample(grammar: Grammar, args: argparse.Namespace) -> None:
    rng, size = random.Random(args.seed), grammar._max_size(args.max_size)
    count = _checks.integer("--count", args.count)

    def shown(text: str) -> str:
        return json.dumps(text, ensure_ascii=False) if args.json else text

    if not args.near_misses:
        for _ in range(count):
            print(shown(grammar.sample(seed=rng.getrandbits(64), max_size=size)))
        return
    for miss in islice(_near_misses(NearMisses(grammar, args.max_size), rng), count):
        # The mark goes to stderr, so that the texts can be piped to a parser.
        print(shown(miss.text), flush=True)
        before = shown(miss.before)[:-1] if args.json else miss.before
        print(_mark(miss, before, is_one_line=shown(miss.text).isprintable()), file=sys.stderr)


def _near_misses(misses: NearMisses, rng: random.Random) -> Iterator[NearMiss]:
    """Yields each rank's near misses in a random order, and then random ones without end."""
    for rank in misses.ranks:
        yield from rng.sample(rank, len(rank))
    while True:
        attempts = (misses.draw(rng.randrange) for _ in range(_ATTEMPTS))
        if (miss := next(filter(None, attempts), None)) is None:
            raise ValueError("no small edit takes a sentence out of this grammar")
        yield miss


def _mark(miss: NearMiss, before: str, is_one_line: bool) -> str:
    """Returns a line that points at the edit, which comes after the printed text `before`."""
    old, new = (json.dumps(part, ensure_ascii=False) for part in (miss.removed, miss.inserted))
    change = f"{old} -> {new}" if miss.removed and miss.inserted else old if miss.removed else new
    if is_one_line:
        width = sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in before)
        return f"{' ' * width}^ {miss.reason}: {change}"
    lines = miss.before.split("\n")
    return f"^ line {len(lines)}, column {len(lines[-1]) + 1}, {miss.reason}: {change}"
