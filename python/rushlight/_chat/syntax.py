"""The turns that a request allows, as a grammar."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .._errors import GrammarError
from .._grammar import Grammar
from .._grammar.schema import MAX_WHITESPACE, read_schema
from .formats import FORMATS, Format
from .tools import ToolChoice

MAX_CALLS = 16


@dataclass(frozen=True, slots=True)
class Syntax:
    """What it takes to tell a turn's calls from its text. Snapshots store it."""

    format: str
    names: list[str]
    after_text: bool
    """Whether calls may follow text. Otherwise a turn has only the one or the other."""
    forced: bool
    """Whether the turn has nothing but calls."""
    key: str
    """The calls' ids are made from this."""

    @property
    def spelling(self) -> Format:
        return FORMATS[self.format]

    @property
    def heads(self) -> dict[str, str]:
        """Each way to begin a call, with the tool that it names."""
        return {h.replace("NAME", name): name for name in self.names for h in self.spelling.heads}

    @property
    def openings(self) -> list[str]:
        """Without a mark, a call can't be told from an answer that is JSON too."""
        return [opening for opening in self.spelling.openings if opening or self.after_text]

    @property
    def mark(self) -> str | None:
        """What ends the text and begins the calls, wherever it stands."""
        found = [mark for mark in self.spelling.marks if self.openings[0].startswith(mark)]
        return found[0] if found and self.after_text else None

    @property
    def starts(self) -> dict[str, str]:
        """Each way to begin the first call, with the tool that it names."""
        return {o + head: name for o in self.openings for head, name in self.heads.items()}


def grammar(
    syntax: Syntax,
    schemas: Mapping[str, Mapping[str, Any]],
    choice: ToolChoice,
    several: bool,
    answer: Grammar | None,
    token_id: Callable[[str], int | None],
) -> Grammar:
    """`answer` is a schema for the text, and `token_id` finds the marks that the vocabulary has."""
    spelling = syntax.spelling
    tokens = {mark: found for mark in spelling.marks if (found := token_id(mark)) is not None}

    def either(texts: Iterable[str]) -> str:
        return "(" + " | ".join(_with_tokens(text, tokens) for text in texts) + ")"

    calls = (
        f"{either(head for head, named in syntax.heads.items() if named == name)} schema{index}"
        for index, name in enumerate(schemas)
    )
    more = ""
    if several and spelling.separator is not None and not isinstance(choice, Mapping):
        more = f"({either([spelling.separator])} call){{0,{MAX_CALLS - 1}}}"
    rules = [
        f"calls ::= {either(syntax.openings)} call {more} {either([spelling.closing])}",
        f"call ::= ({' | '.join(calls)}) {either([spelling.tail])}",
    ]
    parts: list[tuple[Any, ...]] = [
        (read_schema(schema).text, (), MAX_WHITESPACE, False) for schema in schemas.values()
    ]
    if choice not in ("auto", "none"):
        rules.append("root ::= calls")
    elif answer:
        rules.append(f"root ::= schema{len(parts)} | calls")
        parts.append(answer._recipe[1])
    else:
        # Under "none" the text must turn away in time, and not from a head's last character.
        starts = [
            start.rpartition(",")[0] if choice == "none" else start for start in syntax.starts
        ]
        rules += _text_without(syntax.mark) if syntax.mark else _text_unlike(starts)
        or_calls = "" if choice == "none" else " calls?" if syntax.mark else " | calls"
        rules.append(f"root ::= text0{or_calls}")
    try:
        return Grammar._of(("composed", ("\n".join(rules), tuple(parts))))
    except GrammarError:
        for name, schema in schemas.items():
            try:
                Grammar.json_schema(schema)
            except GrammarError as error:
                message = f"the parameters of {name}: {error}"
                raise GrammarError(message, pointer=error.pointer) from None
        raise


def _escape(text: str) -> str:
    return "".join(f"\\U{ord(character):08x}" for character in text)


def _with_tokens(text: str, tokens: Mapping[str, int]) -> str:
    """A text in which each of `tokens` may be that token, or be spelled out."""
    pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
    return " ".join(
        f'(<[{tokens[piece]}]> | "{_escape(piece)}")' if piece in tokens else f'"{_escape(piece)}"'
        for piece in pieces
    )


def _text_without(mark: str) -> list[str]:
    """Rule `n` follows `n` characters of the mark, whose first doesn't recur in it."""
    first = _escape(mark[0])
    rules = [f'text0 ::= [^{first}]* ("{first}" text1)?']
    for at, character in enumerate(map(_escape, mark[1:]), 1):
        further = f' | "{character}" text{at + 1}' * (at + 1 < len(mark))
        rules.append(f'text{at} ::= ([^{first}{character}] text0 | "{first}" text1{further})?')
    return rules


def _text_unlike(starts: list[str]) -> list[str]:
    """Any text that begins with none of `starts`. A rule follows each of their prefixes."""
    whole, onward = set(starts), dict[str, dict[str, None]]()
    for start in starts:
        for end, character in enumerate(start):
            onward.setdefault(start[:end], {})[character] = None
    numbers = {prefix: number for number, prefix in enumerate(onward)}
    rules = []
    for prefix, characters in onward.items():
        options = [f"[^{_escape(''.join(characters))}] .*"]
        options += (
            f'"{_escape(c)}" text{numbers[prefix + c]}'
            for c in characters
            if prefix + c not in whole
        )
        rules.append(f"text{numbers[prefix]} ::= ({' | '.join(options)})?")
    return rules
