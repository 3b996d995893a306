"""Limits the size and nesting of what a caller passes to a chat template."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

MAX_CHARACTERS = 2**26
MAX_VALUES = 2**22
# Twice what a JSON Schema may have, and well within Python's limit on recursion.
MAX_DEPTH = 256
# A record of every small container would take more memory than the containers.
_WORTH_REMEMBERING = 64


class LimitError(ValueError):
    """A template or its input is beyond a limit, so no other form of the chat is worth trying."""


class Size(NamedTuple):
    """What an `InputSize` has counted."""

    characters: int = 0
    values: int = 0


class InputSize:
    """The total size of JSON-like values, as if each shared reference were a copy.

    A large container is walked only once, so a tree of exponential size is refused at once.
    """

    def __init__(self, counted: Size | None = None) -> None:
        self.characters, self.values = counted or Size()
        # The items that were visited, but for those in containers that need no second walk.
        self._visits = 0
        # By id: a container, which is kept so that its id is not reused, and its characters, values
        # and levels of nesting.
        self._walked: dict[int, tuple[object, int, int, int]] = {}

    def add(self, name: str, value: object) -> None:
        """Counts `value`, and raises `LimitError` beyond a limit. `name` is for the message."""
        self._add_each(name, (value,), 0)

    def _add_each(self, name: str, items: Collection[object], depth: int) -> int:
        """Counts `items`, which lie inside `depth` containers. Returns their levels of nesting."""
        deepest = in_scalars = 0
        self.values += len(items)
        if self.values > MAX_VALUES:
            raise _too_many(name)
        for item in items:
            if isinstance(item, str):
                in_scalars += len(item)
            elif isinstance(item, int):
                in_scalars += item.bit_length() // 3
            elif walked := self._walked.get(id(item)):
                _, characters, values, levels = walked
                self.characters += characters
                self.values += values
                deepest = max(deepest, levels)
            elif isinstance(item, (list, dict, tuple, Mapping)) and item:
                if depth == MAX_DEPTH:
                    raise _too_deep(name)
                characters, values, visits = self.characters, self.values, self._visits
                inside = item if isinstance(item, (list, tuple)) else [*item, *item.values()]
                levels = 1 + self._add_each(name, inside, depth + 1)
                self._visits += len(item)
                if self._visits - visits > _WORTH_REMEMBERING:
                    added = (self.characters - characters, self.values - values)
                    self._walked[id(item)] = (item, *added, levels)
                    self._visits = visits
                if levels > deepest:
                    deepest = levels
        self.characters += in_scalars
        if self.values > MAX_VALUES:
            raise _too_many(name)
        if self.characters > MAX_CHARACTERS:
            raise LimitError(f"with {name}, the chat has more than {MAX_CHARACTERS:,} characters")
        if depth + deepest > MAX_DEPTH:
            raise _too_deep(name)
        return deepest


def _too_many(name: str) -> LimitError:
    return LimitError(f"with {name}, the chat has more than {MAX_VALUES:,} values")


def _too_deep(name: str) -> LimitError:
    return LimitError(f"{name} is nested more than {MAX_DEPTH} levels deep, or contains itself")
