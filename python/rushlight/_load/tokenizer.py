"""Text and messages to token ids, and back."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from .. import _checks, _core
from .._chat.templates import ChatTemplates
from .._types import Message, PlainDict, Tool
from .._work.job import native_checkpoint
from . import sources

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# With two kinds of `Sequence`, mypy would check a list literal against neither.
Prompt: TypeAlias = "str | Sequence[Message | PlainDict | int] | NDArray[np.integer[Any]]"
"""What a model is given: a list of messages to answer, or a string or token ids to continue."""


class Tokenizer:
    """A model's tokenizer. It is safe to share between threads."""

    def __init__(self, core: _core.Tokenizer, chat_template: str | None = None) -> None:
        self._core = core
        self._chat = ChatTemplates(core, chat_template)
        self._chat_template = chat_template
        self._by_context: dict[int, Tokenizer] = {}

    @classmethod
    def load(cls, source: str | os.PathLike[str], *, revision: str | None = None) -> Self:
        """Reads the tokenizer of any source that `Model.load` takes, or a tokenizer's own file."""
        return cls(_core.Tokenizer(sources.locate(source, revision, part="tokenizer")))

    @property
    def vocab_size(self) -> int:
        """The number of tokens in the vocabulary."""
        return self._core.size()

    @property
    def bos(self) -> int | None:
        """The id of the token that starts every text, or `None` if the model has none."""
        return self._core.bos()

    @property
    def eos(self) -> list[int]:
        """The ids of the tokens that end a generation."""
        return self._core.ends()

    def encode(self, text: str, *, special: bool = False, add_bos: bool = False) -> list[int]:
        """Returns the token ids of `text`.

        Text that spells a control token becomes that token only with `special`. With `add_bos`, the
        result starts with `bos`, once, if the model has one. A lone surrogate counts as U+FFFD.
        """
        text = _checks.well_formed(_checks.instance("text", text, str))
        return self._core.encode(text, special, add_bos, None, checkpoint=native_checkpoint())

    def decode(self, ids: Iterable[int], *, special: bool = True) -> str:
        """Returns the text of `ids`, with control tokens spelled out unless `special` is false."""
        return self._core.decode(_checks.token_ids(ids, self.vocab_size), special)

    def encode_chat(
        self,
        messages: Iterable[Message | PlainDict],
        *,
        special: bool = False,
        tools: Sequence[Tool] | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Renders the chat template, up to the start of the assistant's turn, and tokenizes it.

        The template's own control tokens become control tokens. Text in `messages`, `tools` and
        `template_args` stays text, unless `special` is set. With `continue_final_message`, the ids
        end with the text of the last message, which is the assistant's.
        """
        return self._chat.encode(messages, special, tools, template_args, continue_final_message)

    def _for_context(self, context_length: int) -> Tokenizer:
        """Returns this tokenizer for a model's prompts.

        It raises `ContextLengthError` for a text that is far too long, and doesn't finish it.
        """
        if (found := self._by_context.get(context_length)) is None:
            found = Tokenizer(self._core.for_context(context_length), self._chat_template)
            self._by_context[context_length] = found
        return found
