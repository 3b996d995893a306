"""Checks of argument types, with messages that name the argument."""

import numbers
import re
import reprlib
from collections.abc import Collection, Iterable, Sized
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

_LARGEST_COUNT = 2**63 - 1
# The most ids from an iterable that has no length, and so may have no end: the largest context.
_MOST_ITERATED_IDS = 2**24
# Ids that are checked at once. Other threads can take the GIL between two batches.
_ID_BATCH = 2**16
_LONGEST_REQUEST_ID = 256
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def shown(value: object) -> str:
    """Describes a wrong value for an error message, in few words however large it is."""
    if isinstance(value, list | tuple | dict) and len(value) > 100:
        return f"a {type(value).__name__} of {len(value)} items"
    return reprlib.repr(value)


def known_options(given: Iterable[str], known: Collection[str]) -> None:
    """Raises `TypeError` for the first name that isn't known, and suggests a close one."""
    for name in given:
        if name not in known:
            import difflib

            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
            raise TypeError(f"unexpected option {name!r}; {hint}")


def instance(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def strings(name: str, values: object) -> tuple[str, ...]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of strings, not {type(values).__name__}")
    return tuple(instance(f"each of {name}", value, str) for value in values)


def integer(name: str, value: object, low: int = 0, high: int = _LARGEST_COUNT) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        # NaN is a bad value wherever a number goes.
        error = ValueError if isinstance(value, float) and value != value else TypeError
        raise error(f"{name} must be an integer, not {shown(value)}")
    if not low <= int(value) <= high:
        rule = f"at least {low}" if int(value) < low else f"at most {high}"
        raise ValueError(f"{name} is {value}, but must be {rule}")
    return int(value)


def number(name: str, value: object) -> float:
    """Returns any real number but a bool as a float. NaN and infinities pass."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {shown(value)}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large") from None


def seconds(name: str, value: object) -> float:
    """Returns a duration, which may be 0 or infinite."""
    if not (limit := number(name, value)) >= 0:
        raise ValueError(f"{name} is {value}, but must be 0 or more")
    return limit


def request_id(name: str, value: object) -> str:
    """Returns an id that is safe to write into a line of a log."""
    text = instance(name, value, str)
    if not (0 < len(text) <= _LONGEST_REQUEST_ID and text.isprintable()):
        raise ValueError(f"{name} must have 1 to {_LONGEST_REQUEST_ID} printable characters")
    return text


def token_ids(values: Iterable[object], vocab_size: int) -> list[int]:
    """Returns the ids as a list, each checked to be below `vocab_size`."""
    if isinstance(values, str | bytes | bytearray):
        raise TypeError(f"expected token ids, not {type(values).__name__}")
    ids: list[int] = []
    unread = iter(values)
    while batch := [
        value if type(value) is int else integer("a token id", value, low=-_LARGEST_COUNT)
        for value in islice(unread, _ID_BATCH)
    ]:
        for token in (min(batch), max(batch)):
            if not 0 <= token < vocab_size:
                raise ValueError(
                    f"token id {token} is out of range for a vocabulary of {vocab_size}"
                )
        ids += batch
        if len(ids) > _MOST_ITERATED_IDS and not isinstance(values, Sized):
            raise ValueError(
                f"the token ids go beyond the limit of {_MOST_ITERATED_IDS} for an iterable "
                "without a length; pass a list"
            )
    return ids


def well_formed(text: str) -> str:
    """Replaces each lone surrogate, as JavaScript leaves when it cuts an emoji, with U+FFFD."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
