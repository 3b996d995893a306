"""Translates a call's arguments from their notation to JSON, as they arrive."""

import json
import re
from collections.abc import Callable

from .. import _core
from .cursor import Cursor, Emit, Parser
from .notation import Members, Notation

_WORDS = {"True": "true", "False": "false", "None": "null"}
_OTHER_STARTS = frozenset("-0123456789[{tfnTFN")
_SCALAR_END = re.compile(r"[^\w+.-]")
# What can't be copied to JSON without a look, inside brackets and inside a string.
_STRUCTURE = {
    "json": re.compile(r'["{}\[\]]'),
    "python": re.compile(r"""["'{}\[\]TFN]"""),
    "quoted": re.compile(r"[<,:{}\[\]TFN]"),
}
_STRING_BREAK = {'"': re.compile(r'["\\\n\t]'), "'": re.compile(r"""['"\\\n\t]""")}
# A bare value that may be of two types is looked at after each piece until it is this long.
_SHORT_VALUE = 64


def read_arguments(
    cursor: Cursor, notation: Notation, tails: tuple[str, ...], emit: Emit, types: "Types"
) -> Parser[None]:
    """Consumes one call's arguments, which one of `tails` follows, and emits them as JSON."""
    if (members := notation.members) is None:
        return (yield from _value(cursor, notation, emit))

    def write(text: str) -> None:
        types.push(text)
        emit(text)

    write("{")
    lead, comma = members.before_name, ""
    while (yield from _has_member(cursor, lead, tails)):
        cursor.skip(len(lead))
        name: list[str] = []
        cursor.skip(len((yield from cursor.until((members.after_name,), name.append))))
        write(f'{comma}"{_escaped("".join(name))}": ')
        yield from _member_value(cursor, notation, members, tails, write, types)
        lead, comma = members.separator + members.before_name, ", "
    write("}")


class Types:
    """Tells what a tool's schema allows next, by following the JSON of its arguments.

    Without a cursor into the schema's grammar, any JSON is allowed.
    """

    def __init__(self, prefix: _core.Prefix | None) -> None:
        self._prefix = prefix

    def push(self, text: str) -> None:
        # A later argument may rule out the type that an ambiguous one was given.
        if self._prefix and not self._prefix.push(text.encode()):
            self._prefix = None

    def allows(self, text: str) -> bool:
        return self._prefix is None or self._prefix.allows(text.encode())


def _has_member(cursor: Cursor, lead: str, tails: tuple[str, ...]) -> Parser[bool]:
    if lead:
        return (yield from cursor.looking_at((lead,))) is not None
    return (yield from cursor.looking_at(tails)) is None


def _member_value(
    cursor: Cursor,
    notation: Notation,
    members: Members,
    tails: tuple[str, ...],
    emit: Emit,
    types: Types,
) -> Parser[None]:
    is_bare = members.bare_strings
    if members.before_string:
        flag = yield from cursor.looking_at(members.labels)
        cursor.skip(len(flag or ""))
        is_bare &= flag == members.before_string
    if not is_bare or not types.allows('"'):
        yield from _value(cursor, notation, emit)
        yield from cursor.until((members.after_value,), emit)
    elif notation.is_untyped:
        value = _AmbiguousValue(notation, types, emit)
        end, lead = members.after_value, members.separator + members.before_name
        endings = [end + after for after in (lead, *tails)]
        # A string inside an array or an object has escapes, and so may hold the delimiter.
        while (yield from cursor.until((end,), value.add)) and value.is_unfinished():
            if (yield from cursor.looking_at(endings)):
                break
            cursor.skip(len(end))
            value.add(end)
        value.finish()
    else:
        yield from _raw_string(cursor, members.after_value, emit)
    cursor.skip(len(members.after_value))


class _AmbiguousValue:
    """Bare text that is a string, unless all of it is another value that the schema allows."""

    def __init__(self, notation: Notation, types: Types, emit: Emit) -> None:
        self._types, self._emit = types, emit
        self._held: list[str] | None = []
        """The text so far, or `None` once it is known to be a string."""
        self._length = self._checked = 0
        self._cursor = Cursor()
        self._as_json: list[str] = []
        self._parser = _value(self._cursor, notation, self._as_json.append)
        self._is_whole = False

    def add(self, text: str) -> None:
        if self._held is None:
            self._emit(_escaped(text))
            return
        self._held.append(text)
        self._length += len(text)
        if self._held[0][0] not in _OTHER_STARTS or not self._may_be_other(text):
            self._begin_string()

    def is_unfinished(self) -> bool:
        """Whether the text is only the start of an array or an object."""
        return bool(self._held) and not self._is_whole and self._as_json[:1] in (["["], ["{"])

    def finish(self) -> None:
        if self._held is not None:
            # A number or a word ends only at the character after it.
            self._advance(",")
            other = "".join(self._as_json)
            is_value = self._is_whole and self._cursor.unread == "," and is_json(other)
            if is_value and any(self._types.allows(other + after) for after in ",}"):
                self._emit(other)
                return
            self._begin_string()
        self._emit('"')

    def _may_be_other(self, text: str) -> bool:
        self._advance(text)
        if self._is_whole and self._cursor.unread:
            return False
        # The schema reads the value from its start, so a long one is shown to it ever more rarely.
        if _SHORT_VALUE < self._length < 2 * self._checked:
            return True
        self._checked = self._length
        return self._types.allows("".join(self._as_json))

    def _advance(self, text: str) -> None:
        self._cursor.feed(text)
        self._is_whole = next(self._parser, True) is True

    def _begin_string(self) -> None:
        self._emit('"' + _escaped("".join(self._held or ())))
        self._held = None


def is_json(text: str) -> bool:
    def refuse(word: str) -> None:
        raise ValueError(word)

    # Numbers are left as text, since Python limits an integer's digits.
    keep: Callable[[str], str] = str
    try:
        json.loads(text, parse_constant=refuse, parse_int=keep)
    except (ValueError, RecursionError):
        return False
    return True


def _value(cursor: Cursor, notation: Notation, emit: Emit) -> Parser[None]:
    """Translates one value. Nesting is kept in a list, as it may be deeper than Python's stack."""
    is_quoted, brackets = notation.values == "quoted", list[str]()
    while True:
        if brackets:
            yield from cursor.run(_STRUCTURE[notation.values], emit)
        character = yield from cursor.peek()
        if is_quoted and character == notation.quote[0]:
            yield from _quoted_string(cursor, notation.quote, emit)
        elif character in _STRING_BREAK:
            yield from _string(cursor, character, emit)
        elif character in "{[,:]}":
            cursor.skip(1)
            emit(character + " " * (character in ",:"))
            if character in "{[":
                brackets.append(character)
            elif character in "]}":
                del brackets[-1:]
            if is_quoted and character in "{," and brackets[-1:] == ["{"]:
                yield from _bare_key(cursor, notation.quote, emit)
        else:
            word: list[str] = []
            yield from cursor.run(_SCALAR_END, word.append if character in "TFN" else emit)
            emit(_WORDS.get("".join(word), "".join(word)))
        if not brackets:
            return


def _string(cursor: Cursor, quote: str, emit: Emit) -> Parser[None]:
    """Translates a string of JSON, or of Python with either quote."""
    cursor.skip(1)
    emit('"')
    while True:
        yield from cursor.run(_STRING_BREAK[quote], emit)
        character = yield from cursor.peek()
        cursor.skip(1)
        if character == quote:
            emit('"')
            return
        if character == "\\":
            escape = yield from cursor.peek()
            cursor.skip(1)
            emit("'" if escape == "'" else "\\" + escape)
        else:
            emit(_escaped(character))


def _raw_string(cursor: Cursor, end: str, emit: Emit) -> Parser[None]:
    emit('"')
    yield from cursor.until((end,), lambda text: emit(_escaped(text)))
    emit('"')


def _quoted_string(cursor: Cursor, quote: str, emit: Emit) -> Parser[None]:
    cursor.skip(len((yield from cursor.looking_at((quote,))) or quote[0]))
    yield from _raw_string(cursor, quote, emit)
    cursor.skip(len(quote))


def _bare_key(cursor: Cursor, quote: str, emit: Emit) -> Parser[None]:
    """Translates a key, unless it is written as a string or the object is empty."""
    if (yield from cursor.peek()) not in (quote[0], "}"):
        yield from _raw_string(cursor, ":", emit)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
