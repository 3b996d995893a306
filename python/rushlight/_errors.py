"""The exceptions. A wrong argument is a plain `ValueError` or `TypeError` instead."""

from typing import Any


class RushlightError(Exception):
    """The base of Rushlight's errors. Raised itself for a closed model or an internal failure."""


class ModelLoadError(RushlightError):
    """A model can't be found, is damaged, or uses something that isn't supported."""


class GrammarError(RushlightError):
    """A grammar is wrong, can't be enforced, or is beyond a limit.

    A text that doesn't match a good grammar raises `MismatchError` instead.
    """

    def __init__(
        self,
        message: str,
        line: int | None = None,
        column: int | None = None,
        pointer: str | None = None,
    ) -> None:
        super().__init__(message)
        self.line = line
        """The line of the mistake in the grammar's source, counted from 1."""
        self.column = column
        """The column of the mistake in its line, counted in characters from 1."""
        self.pointer = pointer
        """The place of the mistake in a JSON Schema, as a JSON pointer."""


class MismatchError(ValueError):
    """A text doesn't match a grammar."""

    def __init__(self, message: str, offset: int = 0, expected: str = "") -> None:
        super().__init__(message)
        self.offset = offset
        """The index in the `str` or `bytes` at which the text stops matching."""
        self.expected = expected
        """A description of what the grammar allows at `offset`."""


class OutputError(RushlightError):
    """A reply can't be parsed: it was cut short, or a type's own validators refuse it."""

    def __init__(self, *args: object, reply: Any = None) -> None:
        super().__init__(*args)
        self.reply = reply
        """The `Reply` that couldn't be parsed, with its text and usage."""


class ContextLengthError(RushlightError):
    """A prompt doesn't fit in the model's context, or leaves no room for a reply."""

    def __init__(
        self,
        message: str,
        prompt_tokens: int = 0,
        context_length: int = 0,
        is_lower_bound: bool = False,
    ) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens
        """The number of tokens in the prompt."""
        self.context_length = context_length
        """The number of tokens that the model's context holds."""
        self.is_lower_bound = is_lower_bound
        """Whether the prompt was too long to count, and has at least `prompt_tokens` tokens."""


class SnapshotError(RushlightError):
    """A snapshot is missing, damaged or from another model, or can't be written."""


class OverloadedError(RushlightError):
    """The model's queue is full: `max_concurrency` requests are running and `max_queue` waiting."""


class DeviceError(RushlightError):
    """A device is absent or not built in, is out of memory, or has failed."""
