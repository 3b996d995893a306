"""Check a grammar and texts against it, or print sentences of it."""

import argparse
import json
import random
import sys
from pathlib import Path

from .. import Grammar, MismatchError, _checks, _core
from .._files import decode_text
from .._grammar.near_misses import near_miss

# Sentences in a row without a near miss, after which the grammar is taken to have none.
_ATTEMPTS = 100


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=["check", "sample"])
    add("grammar", help="a file of GBNF or JSON Schema, or the name of a shipped grammar")
    add("--regex", action="store_true", help="the grammar is a regular expression")
    add = parser.add_argument_group("check").add_argument
    add("texts", nargs="*", metavar="TEXT", help="texts that must match")
    add("-f", "--file", action="append", default=[], help="a file that must match; - is stdin")
    add("--strict", action="store_true", help="fail on warnings too")
    add = parser.add_argument_group("sample").add_argument
    add("-n", "--count", type=int, default=10, metavar="N")
    add("-s", "--seed", type=int, metavar="N")
    add("--max-size", type=int, metavar="N", help="characters in a sentence")
    add("--near-misses", action="store_true", help="print texts that just fail to match")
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
    if args.regex:
        return Grammar.regex(args.grammar)
    if args.grammar in _core.builtin_grammars() and not Path(args.grammar).is_file():
        return Grammar.builtin(args.grammar)
    return Grammar.from_file(args.grammar)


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
    for _ in range(_checks.integer("--count", args.count)):
        if args.near_misses:
            misses = (near_miss(grammar, size, rng.randrange) for _ in range(_ATTEMPTS))
            text = next((miss for miss in misses if miss is not None), None)
            if text is None:
                raise ValueError("no small edit takes a sentence out of this grammar")
        else:
            text = grammar.sample(seed=rng.getrandbits(64), max_size=size)
        print(json.dumps(text, ensure_ascii=False) if args.json else text)
