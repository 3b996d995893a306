"""The input of the commands that take many texts."""

import argparse
import sys

from . import shared


def add_texts(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("texts", nargs="*", metavar="TEXT", help="without any, each line of stdin is one")
    add("-f", "--file", help="a text on each line")


def read_texts(args: argparse.Namespace) -> list[str]:
    if (args.texts and args.file) or (not (args.texts or args.file) and sys.stdin.isatty()):
        raise ValueError("give the texts as arguments, with --file, or on stdin")
    return args.texts or shared.read_nonempty(args.file).rstrip("\n").split("\n")
