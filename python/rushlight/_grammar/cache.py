"""Compiles grammars, and keeps the most recently used in a cache bounded by count and bytes."""

import threading
from collections import OrderedDict
from typing import Any, Literal, TypeAlias

from .. import _core
from .._errors import GrammarError

Kind: TypeAlias = Literal["gbnf", "regex", "choice", "json_schema", "composed"]
Recipe: TypeAlias = tuple[Kind, tuple[Any, ...]]
"""A grammar's source: the name of a `_core.Grammar` constructor, and its arguments.

It is the cache's key, and snapshots and pickles store it.
"""

MAX_GRAMMARS = 128
MAX_BYTES = 256 << 20


class _Cache:
    def __init__(self) -> None:
        self._entries: OrderedDict[Recipe, _core.Grammar] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, recipe: Recipe) -> _core.Grammar:
        with self._lock:
            if (known := self._entries.get(recipe)) is not None:
                self._entries.move_to_end(recipe)
                return known
        # Outside the lock, so that a slow grammar keeps no other waiting.
        grammar = _compile(recipe)
        with self._lock:
            if self._entries.setdefault(recipe, grammar) is grammar:
                self._bytes += _size(recipe, grammar)
            while len(self._entries) > MAX_GRAMMARS or self._bytes > MAX_BYTES:
                self._bytes -= _size(*self._entries.popitem(last=False))
        return grammar


def _compile(recipe: Recipe) -> _core.Grammar:
    kind, arguments = recipe
    try:
        grammar: _core.Grammar = getattr(_core.Grammar, kind)(*arguments)
    except UnicodeEncodeError as error:
        found = ascii(error.object[error.start])
        raise GrammarError(f"the grammar holds {found}, which is half of a character") from None
    return grammar


def _size(recipe: Recipe, grammar: _core.Grammar) -> int:
    return grammar.memory() + _length(recipe[1])


def _length(source: object) -> int:
    if isinstance(source, tuple):
        return sum(map(_length, source))
    return len(source) if isinstance(source, str) else 0


compiled = _Cache().get
