"""`Grammar`: a language of texts, from GBNF, Lark, ABNF, a JSON Schema, a regex or a list."""

from __future__ import annotations

import json
import os
import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, Self

from .. import _checks, _core
from .._errors import GrammarError, MismatchError
from .._files import read_text
from .._work.job import checkpoint
from .cache import Recipe, compiled
from .coverage import Coverage, measure
from .schema import MAX_WHITESPACE, read_order, read_schema
from .vocabulary import Matcher, Vocabulary

_USUAL_SIZE = 200


class Grammar:
    """A set of texts that a reply can be made to match. Pass it to `Model.generate` as `grammar`.

    Make one with a class method such as `Grammar.regex` or `Grammar.json_schema`. A grammar is
    immutable, needs no model, and is safe to share between threads.
    """

    __slots__ = ("_core", "_parse", "_recipe")

    _core: _core.Grammar
    _parse: Callable[[str], Any]
    _recipe: Recipe

    def __init__(self, *arguments: object, **options: object) -> None:
        raise TypeError(
            "use Grammar.gbnf, .lark, .abnf, .json_schema, .regex, .choice, .from_file or .builtin"
        )

    @classmethod
    def gbnf(cls, text: str) -> Self:
        """Compiles a grammar in GBNF, llama.cpp's format. It starts at the rule `root`."""
        return cls._of(("gbnf", (_checks.instance("text", text, str),)))

    @classmethod
    def lark(cls, text: str, start: str = "start") -> Self:
        """Compiles a grammar in Lark's format, with llguidance's additions such as `%json`.

        There is no lexer: a terminal may end wherever the rest of the text can go on.
        """
        arguments = _checks.instance("text", text, str), _checks.instance("start", start, str)
        return cls._of(("lark", arguments))

    @classmethod
    def abnf(cls, text: str, start: str | None = None) -> Self:
        """Compiles ABNF (RFC 5234 and 7405), which may be pasted from an RFC with its page breaks.

        It starts at the rule `start`, or else at the first. The core rules are built in.
        """
        start = None if start is None else _checks.instance("start", start, str)
        return cls._of(("abnf", (_checks.instance("text", text, str), start)))

    @classmethod
    def regex(cls, pattern: str) -> Self:
        """Compiles a grammar of the texts that the regular expression matches in full."""
        return cls._of(("regex", (_checks.instance("pattern", pattern, str),)))

    @classmethod
    def choice(cls, texts: Iterable[str]) -> Self:
        """Compiles a grammar that allows any one of `texts`."""
        return cls._of(("choice", (_checks.strings("texts", texts),)))

    @classmethod
    def json_schema(
        cls,
        schema: object,
        *,
        property_order: Iterable[str] | Literal["any"] = (),
        max_whitespace: int = MAX_WHITESPACE,
        allow_unenforced: bool = False,
    ) -> Self:
        """Compiles a JSON Schema, given as a dict, as JSON text, or as a type that Pydantic reads.

        Properties come in declared order, after those in `property_order`, or in any order if
        that is `"any"`. At most `max_whitespace` characters stand between two JSON tokens. A
        keyword that can't be enforced raises `GrammarError`, or with `allow_unenforced` is listed
        in `unenforced`.
        """
        found = read_schema(schema)
        order = read_order(property_order)
        arguments = (
            found.text,
            () if order == "any" else order,
            _checks.integer("max_whitespace", max_whitespace, high=2**32 - 1),
            _checks.instance("allow_unenforced", allow_unenforced, bool),
            *((True, "") if order == "any" else ()),
        )
        return cls._of(("json_schema", arguments), found.parse)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, start: str | None = None) -> Self:
        """Compiles the grammar in a file, whose format follows from `.lark`, `.abnf` or `.json`.

        A file with any other name is a JSON Schema if it starts with `{`, and otherwise GBNF.
        `start` is the rule at which a Lark or ABNF grammar starts.
        """
        name = os.fspath(path)
        suffix = name[-5:].lower()
        if start is not None and suffix not in (".lark", ".abnf"):
            raise ValueError(f"only a .lark or .abnf file takes a start rule, not {name}")
        try:
            text = read_text(name)
        except ValueError as error:
            raise GrammarError(str(error)) from None
        try:
            if suffix == ".lark":
                return cls.lark(text, "start" if start is None else start)
            if suffix == ".abnf":
                return cls.abnf(text, start)
            is_schema = suffix == ".json" or text.lstrip().startswith("{")
            return cls.json_schema(text) if is_schema else cls.gbnf(text)
        except GrammarError as error:
            raise GrammarError(
                f"{name}: {error}", error.line, error.column, error.pointer
            ) from None

    @classmethod
    def builtin(cls, name: str) -> Self:
        """Returns a shipped grammar: arithmetic, chess, csv, emoji, japanese, json, list or sql."""
        sources = _core.builtin_grammars()
        if name not in sources:
            raise GrammarError(f"no grammar is named {name!r}; there are {', '.join(sources)}")
        return cls.gbnf(sources[name])

    @classmethod
    def _of(cls, recipe: Recipe, parse: Callable[[str], Any] = json.loads) -> Self:
        grammar = cls.__new__(cls)
        grammar._core, grammar._recipe, grammar._parse = compiled(recipe), recipe, parse
        return grammar

    @property
    def unenforced(self) -> list[str]:
        """The JSON pointers of the keywords that `allow_unenforced` let through."""
        return self._core.unenforced()

    @property
    def warnings(self) -> list[str]:
        """Probable mistakes in the source, such as rules that are unused or can't finish."""
        return self._core.warnings()

    def matches(self, text: str | bytes) -> bool:
        """Returns whether the grammar matches the whole of `text`."""
        return self._core.matches(_encode(text))

    def check(self, text: str | bytes) -> None:
        """Raises `MismatchError`, with the offset and what was expected, unless `text` matches."""
        data = _encode(text)
        if (mismatch := self._core.check(data)) is None:
            return
        offset, expected, begun = mismatch
        if isinstance(text, str):
            offset = len(data[:offset].decode(errors="ignore"))
        found = repr(text[offset : offset + 20]) if offset < len(text) else "the end"
        found += f" after {begun[-20:]!r}" if begun else ""
        raise MismatchError(
            f"at offset {offset}: expected {expected}, but found {found}", offset, expected
        )

    def coverage(self, texts: Iterable[str | bytes]) -> Coverage:
        """Measures which of the grammar's alternatives `texts` use.

        The result has the `fraction` that they use, and the alternatives that they `missed`. A text
        with several parses uses the alternatives of all of them. A text that doesn't match raises
        `MismatchError`.
        """
        if isinstance(texts, str | bytes):
            raise TypeError("texts must be a list of texts, not one text")
        sentences = []
        for number, text in enumerate(texts, 1):
            try:
                self.check(text)
            except MismatchError as error:
                message = f"text {number}: {error}"
                raise MismatchError(message, error.offset, error.expected) from None
            sentences.append(_encode(text).decode())
        return measure(self._core, self._recipe, sentences)

    def sample(self, *, seed: int | None = None, max_size: int | None = None) -> str:
        """Returns a random text that the grammar matches, of at most `max_size` characters.

        `max_size` is 200 by default. If the shortest matching text has over 100 characters, the
        default is its length plus 200.
        """
        draw = partial(self._core.sample, self._max_size(max_size), random.Random(seed).randrange)
        # Sampling holds the GIL for its choices. A checkpoint also lets other threads have it.
        return _core.with_checkpoints(checkpoint, draw)

    def matcher(self, vocabulary: Vocabulary, *, cache: bool = True) -> Matcher:
        """Returns a new `Matcher`, which tells any inference engine which tokens may come next.

        With `cache=False` it gives the same masks, far more slowly.
        """
        _checks.instance("vocabulary", vocabulary, Vocabulary)
        return Matcher(_core.Matcher(self._core, vocabulary._core, cache), len(vocabulary))

    def _max_size(self, max_size: int | None) -> int:
        if max_size is not None:
            return _checks.integer("max_size", max_size)
        shortest = min(self._core.shortest(), 2**62)
        return _USUAL_SIZE + (shortest if shortest > _USUAL_SIZE // 2 else 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self._recipe, self._parse)

    def __repr__(self) -> str:
        kind, (source, *_) = self._recipe
        shown = repr(source[:61])
        return f"Grammar.{kind}({shown if len(shown) <= 60 else shown[:57] + '...'})"


def _restore(kind: type[Grammar], recipe: Recipe, parse: Callable[[str], Any]) -> Grammar:
    """Unpickles a grammar. Were this a class method, cloudpickle would copy the cache with it."""
    return kind._of(recipe, parse)


def _encode(text: str | bytes) -> bytes:
    if isinstance(text, str):
        # A lone surrogate becomes bytes that no grammar takes.
        return text.encode(errors="surrogatepass")
    if isinstance(text, bytes | bytearray | memoryview):
        return bytes(text)
    raise TypeError(f"text must be a str or bytes, not {type(text).__name__}")
