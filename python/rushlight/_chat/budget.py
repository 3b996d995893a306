"""Counts the steps and the memory of one rendering of a chat template.

A step is about 100 ns of work. Memory is counted in characters, and an item of a list or a mapping
counts as `ITEM` of them. One such character takes from one to about five bytes.
"""

import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, MappingView, Set, Sized
from contextvars import ContextVar
from itertools import chain
from types import MethodType
from typing import Any, NamedTuple, TypeVar

from jinja2.runtime import LoopContext, Macro

from .._work.job import checkpoint
from . import sizes
from .sizes import InputSize, LimitError, Size

T = TypeVar("T")

BASE_STEPS = 4_000_000
STEPS_PER_CHARACTER = 4
STEPS_PER_VALUE = 64
# Gemma 4's template goes through the messages for each message, at 4 steps a pair. Cohere's, Kimi
# K3's and others go through the messages and their calls for each tool's result, at up to 60.
STEPS_PER_PAIR = 12
STEPS_PER_RESULT_PAIR = 72
MAX_PAIRED = 2_500
MAX_STEPS = 350_000_000
# The steps between two chances to stop a rendering whose request was cancelled.
_CHECK_INTERVAL = 20_000

BASE_MEMORY = 2**24
MEMORY_PER_CHARACTER = 12
MEMORY_PER_VALUE = 32

MAX_INTEGER_BITS = 2**14
# A template may wrap the caller's deepest value in some levels of its own.
MAX_DEPTH = sizes.MAX_DEPTH + 44

ITEM = 16
COPIED_PER_STEP = 512
SCANNED_PER_STEP = 32
# A value up to this size is not tracked by itself, but as a part of each container that has it.
_SMALL = 64
_LARGE = 2**16
# A macro or a loop keeps variables alive, whose small values nothing else accounts for.
_CLOSURE = 2**16
_CONTAINERS = (list, tuple, dict, Mapping, Set, MappingView)
_HOLDERS = (*_CONTAINERS, MethodType)


class Extent(NamedTuple):
    """How large a value is when it is written out, with a copy for each shared reference."""

    size: int
    """Its characters, roughly, without escapes and indentation."""
    values: int = 1
    depth: int = 0
    indents: int = 0
    """The sum of its values' depths."""


class _Held(NamedTuple):
    value: object
    memory: int
    extent: Extent | None
    changes: int = 0
    """How many changes to lists there had been when the extent was measured."""


def _references(held: _Held) -> int:
    return sys.getrefcount(held.value)


_UNUSED = _references(_Held(object(), 0, None))


def _quadratic_steps(variables: Mapping[str, object]) -> int:
    """Returns the steps that a template gets for pairs of messages, tools and documents."""
    lists = (variables.get(name) for name in ("messages", "tools", "documents"))
    items = [item for it in lists if isinstance(it, list) for item in it[:MAX_PAIRED]]
    results = sum(isinstance(it, dict) and it.get("role") == "tool" for it in items)
    paired = min(len(items), MAX_PAIRED)
    return paired * (STEPS_PER_PAIR * paired + STEPS_PER_RESULT_PAIR * results)


class Budget:
    """What one rendering may still spend. Its limits grow with the caller's input.

    Memory is what the template has at one time, not all that it has made: real templates append to
    one string for every message, which adds up to gigabytes. So the budget holds a reference to
    each large value, and takes its memory back when no other reference is left.
    """

    def __init__(self, variables: Mapping[str, object], tools_size: Size | None = None) -> None:
        """`tools_size` is that of the variable `tools`, if the caller has measured it already."""
        given = InputSize(tools_size)
        for name, value in variables.items():
            if name != "tools" or tools_size is None:
                given.add(name, value)
        linear = STEPS_PER_CHARACTER * given.characters + STEPS_PER_VALUE * given.values
        self.max_steps = min(BASE_STEPS + linear + _quadratic_steps(variables), MAX_STEPS)
        self.max_memory = (
            BASE_MEMORY + MEMORY_PER_CHARACTER * given.characters + MEMORY_PER_VALUE * given.values
        )
        self.steps = 0
        self._check_at = _CHECK_INTERVAL
        self._memory = self._changes = 0
        self._held: dict[int, _Held] = {}
        self._sweep_at = 2**20
        self._newest_large: deque[int] = deque(maxlen=8)

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > self._check_at:
            if self.steps > self.max_steps:
                raise LimitError(f"the chat template takes more than {self.max_steps:,} steps")
            self._check_at = min(self.steps + _CHECK_INTERVAL, self.max_steps)
            checkpoint()

    def need(self, memory: int) -> None:
        """Checks that there is room for a value that is about to be made."""
        if memory > _LARGE:
            # Appending to a long string is ten times slower unless its last copies are freed first,
            # for the allocator to use their pages again.
            self._drop_unused(self._newest_large)
        if self._memory + memory > self.max_memory:
            self._sweep()
            if self._memory + memory > self.max_memory:
                raise self._out_of_memory()

    def take(self, memory: int) -> None:
        """Counts memory as used, until `release`."""
        self._memory += memory
        if self._memory > self._sweep_at:
            self._sweep()
            if self._memory > self.max_memory:
                raise self._out_of_memory()

    def release(self, memory: int) -> None:
        self._memory -= memory

    def close(self) -> None:
        """Drops the tracked values, some of which refer back to the budget."""
        self._held.clear()

    def forget_extents(self) -> None:
        """Records a change to a list, which may be inside any container that has been measured."""
        self._changes += 1

    def made(self, value: T) -> T:
        """Accounts for the result of an operation, and returns it."""
        if not isinstance(value, str) or len(value) > _SMALL:
            self.measure(value)
        return value

    def sliced(self, value: object) -> object:
        """Accounts for a slice. It is within the limits as its source was, so it isn't walked."""
        if not isinstance(value, (list, tuple)):
            self.made(value)
        elif id(value) not in self._held:
            self.spend(10 + len(value) // 8)
            self._hold(value, ITEM * len(value), None)
        return value

    def joined(self, value: T, parts: Iterable[object], times: int = 1) -> T:
        """Accounts for a list or tuple of the items of `parts`, repeated, without walking it."""
        if isinstance(value, Sized) and len(value) and id(value) not in self._held:
            size, values, depths, indents = zip(*map(self.measure, parts), strict=True)
            extent = Extent(
                sum(size) * times, sum(values) * times, max(depths), sum(indents) * times
            )
            self.spend(len(value) // 8)
            self._hold(value, ITEM * len(value), extent)
        return value

    def lazy(self, items: Iterator[T], sources: Iterable[object]) -> Iterator[T]:
        """Wraps the result of a lazy filter, so that each item is paid for when it is made."""

        def metered() -> Iterator[T]:
            for item in items:
                self.spend(8)
                yield self.made(item)

        # Python frees a chain of generators by recursion, so a chain counts as nesting.
        chained = (self.measure(it).depth for it in sources if isinstance(it, Iterator))
        result = metered()
        self._hold(result, 16 * ITEM, Extent(_SMALL, depth=1 + max(chained, default=0)))
        return result

    def listed(self, items: Iterable[T]) -> Collection[T]:
        """Pays for a pass over `items`, and returns them in a form that allows another."""
        if isinstance(items, Collection) and not isinstance(items, Iterator):
            self.spend(len(items))
            self.need(ITEM * len(items))
            return items
        result = []
        for item in items:
            result.append(item)
            self.spend(2)
            self.need(ITEM * len(result))
        return result

    def read(self, value: object) -> Extent:
        """Pays for one pass over all of `value`, as to print, hash or search it."""
        extent = self.measure(value)
        self.spend(extent.values + extent.size // SCANNED_PER_STEP)
        return extent

    def measure(self, value: Any) -> Extent:
        """Returns the extent of `value`, checks it against the limits, and tracks its memory."""
        if held := self._held.get(id(value)):
            is_stale = held.changes != self._changes and isinstance(value, _HOLDERS)
            if held.extent and not is_stale:
                return held.extent
            self.release(self._held.pop(id(value)).memory)
        if isinstance(value, (str, bytes)):
            extent = Extent(len(value))
        elif isinstance(value, int):
            check_bits(value.bit_length())
            extent = Extent(value.bit_length() // 3 + 1)
        elif value is None or isinstance(value, float):
            return Extent(24)
        elif isinstance(value, range):
            each = self.measure(max(abs(value.start), abs(value.stop))).size + 2
            return Extent(_SMALL + each * len(value), 1 + len(value), 1, len(value))
        elif isinstance(value, _CONTAINERS):
            return self._measure_container(value)
        else:
            # A method prints the object that it is bound to.
            bound = self.measure(value.__self__).size if isinstance(value, MethodType) else 0
            memory = _CLOSURE if isinstance(value, (Macro, LoopContext)) else 8 * ITEM
            name = len(value.name or "") if isinstance(value, Macro) else 0
            self._hold(value, memory, extent := Extent(_SMALL + bound + name))
            return extent
        if extent.size > _SMALL:
            self.spend(8 + extent.size // COPIED_PER_STEP)
            self._hold(value, extent.size, extent)
        return extent

    def _measure_container(self, value: Any) -> Extent:
        is_mapping = isinstance(value, Mapping)
        count = len(value) * (1 + is_mapping)
        self.spend(20 + 2 * count)
        size, values, depth, indents = 2 + 4 * count, 1, 0, 0
        memory = ITEM * (4 + count)
        for item in chain(value, value.values()) if is_mapping else value:
            if type(item) is str and len(item) <= _SMALL:
                size += len(item)
                memory += len(item)
                values += 1
            elif type(item) is int and -1000 < item < 1000:
                values += 1
            else:
                self.spend(4)
                inner = self.measure(item)
                size += inner.size
                values += inner.values
                indents += inner.indents
                depth = max(depth, inner.depth)
        self._hold(value, memory, extent := Extent(size, values, depth + 1, indents + values - 1))
        return extent

    def _hold(self, value: object, memory: int, extent: Extent | None) -> None:
        if extent and extent.depth > MAX_DEPTH:
            raise LimitError(f"the chat template nests values more than {MAX_DEPTH} levels deep")
        if extent and extent.size > self.max_memory:
            raise self._out_of_memory()
        self._held[id(value)] = _Held(value, memory, extent, self._changes)
        if memory > _LARGE:
            self._newest_large.append(id(value))
        self.take(memory)

    def _sweep(self) -> None:
        """Drops the values that the template no longer has."""
        held = self._held
        self.spend(2 * len(held))
        # A container is newer than its items, so one pass from the newest frees both.
        self._drop_unused(reversed(list(held)))
        # The next sweep comes after enough new memory to pay for it.
        self._sweep_at = min(2 * self._memory + 2**20 + 1024 * len(held), self.max_memory)

    def _drop_unused(self, keys: Iterable[int]) -> None:
        held = self._held
        for key in keys:
            if key in held and _references(held[key]) == _UNUSED:
                self._memory -= held.pop(key).memory

    def _out_of_memory(self) -> LimitError:
        return LimitError(f"the chat template needs more than {self.max_memory:,} characters")


class Buffer:
    """Collects the output of a template, a macro or a block, within the budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._pieces: list[str] = []
        self._memory = 0

    def append(self, piece: str) -> None:
        self.extend((piece,))

    # `pprint` takes a buffer as its stream.
    write = append

    def extend(self, pieces: Iterable[str]) -> None:
        take, append = self._budget.take, self._pieces.append
        for piece in pieces:
            take(memory := len(piece) + ITEM)
            self._memory += memory
            append(piece)

    def text(self) -> str:
        """Joins the pieces. The buffer is of no more use after that."""
        text = "".join(self._pieces)
        self._pieces.clear()
        self._budget.release(self._memory)
        self._memory = 0
        return self._budget.made(text)


def check_bits(bits: int) -> None:
    if bits > MAX_INTEGER_BITS:
        raise LimitError(
            f"the chat template uses an integer of more than {MAX_INTEGER_BITS:,} bits"
        )


CURRENT: ContextVar[Budget] = ContextVar("budget")
"""The budget of the rendering in progress. Compiled templates are shared among threads."""
