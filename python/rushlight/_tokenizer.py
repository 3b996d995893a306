"""Text and messages to token ids, and back."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from . import _checks, _core, _sources
from ._tools import definitions, prompt

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Message: TypeAlias = Mapping[str, Any]
"""An OpenAI-style message: a `role`, and a `content` that is a string or a list of text parts."""

Prompt: TypeAlias = "str | Sequence[Message] | Sequence[int] | NDArray[np.integer[Any]]"
"""Messages for the chat template, text to continue as it is, or token ids."""

# Clients know a message's thinking by any of these. Templates read one of the first two.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_PROBE = "zyzzyva"


class Tokenizer:
    """A model's tokenizer. It is safe to share between threads."""

    def __init__(self, core: _core.Tokenizer, chat_template: str | None = None) -> None:
        self._core = core
        plain, for_tools, self._variables = core.chat()
        own = plain, for_tools or plain
        # Without tools, and with them.
        self._templates = own if chat_template is None else (chat_template, chat_template)

    @classmethod
    def load(cls, source: str | os.PathLike[str], *, revision: str | None = None) -> Self:
        """Reads the tokenizer of any source that `Model.load` takes, or a tokenizer's own file."""
        return cls(_core.Tokenizer(_sources.locate(source, revision, part="tokenizer")))

    @property
    def vocab_size(self) -> int:
        return self._core.size()

    @property
    def bos(self) -> int | None:
        """The token that starts every text, if the model wants one."""
        return self._core.bos()

    @property
    def eos(self) -> list[int]:
        """The tokens that end a generation."""
        return self._core.ends()

    def encode(self, text: str, *, special: bool = False, add_bos: bool = False) -> list[int]:
        """Tokenizes `text`. Only with `special` does the spelling of a control token mean it.

        With `add_bos`, the result starts with `bos`, once, if the model has one.
        """
        return self._core.encode(_checks.instance("text", text, str), special, add_bos, None)

    def decode(self, ids: Iterable[int], *, special: bool = True) -> str:
        """The text of `ids`. Control tokens are spelled out, unless `special` is false."""
        return self._core.decode(_checks.token_ids(ids, self.vocab_size), special)

    def encode_chat(
        self,
        messages: Iterable[Message],
        *,
        special: bool = False,
        tools: Sequence[definitions.Tool] | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Renders the chat template, up to the assistant's opening, and tokenizes the result.

        The template's control tokens are control tokens. Text in `messages`, `tools` and
        `template_args` stays text, unless `special` is set.
        """
        offered = [] if tools is None else definitions.tools("tools", tools)
        if (template := self._templates[bool(offered)]) is None:
            raise ValueError(
                "this model has no chat template; load it with chat_template=, "
                "or pass a plain string as the prompt"
            )
        if not template.strip():
            raise ValueError("the chat template is empty; load the model with another")
        chat = [_normalize(message, index) for index, message in enumerate(messages)]
        if not chat:
            raise ValueError("the list of messages is empty")
        if any(it["role"] == "developer" for it in chat) and not self._knows_developer(template):
            chat = [it | {"role": "system"} if it["role"] == "developer" else it for it in chat]
        *earlier, last = prompt.forms(template, chat, offered)
        for form in earlier:
            with suppress(ValueError):
                return self._render(template, {**(template_args or {}), **form}, special)
        return self._render(template, {**(template_args or {}), **last}, special)

    def _knows_developer(self, template: str) -> bool:
        """Some templates name the role, and yet refuse or drop its messages."""
        if "developer" in template:
            chat = [{"role": "developer", "content": _PROBE}, {"role": "user", "content": "?"}]
            with suppress(ValueError):
                return _PROBE in self.decode(self._render(template, {"messages": chat}, True))
        return False

    def _render(self, template: str, given: dict[str, Any], special: bool) -> list[int]:
        from ._template import render  # Jinja takes a while to import.

        # Digits, because they come through `tojson`, `upper` and Unicode normalization unchanged.
        guard = None if special else str(10**24 + int.from_bytes(os.urandom(10)) % 10**24)
        if guard:
            given = {name: self._protect(value, guard) for name, value in given.items()}
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        text = render(template, {**defaults, **self._variables, **given})
        return self._core.encode(text, True, False, guard)

    def _token_id(self, mark: str) -> int | None:
        """The token that is spelled so, if there is one."""
        ids = self._core.encode(mark, True, False, None)
        return next((token for token in ids if self._core.piece(token) == mark.encode()), None)

    def _protect(self, value: Any, guard: str) -> Any:
        if isinstance(value, str):
            return self._core.protect(value, guard)
        if isinstance(value, Mapping):
            items = {self._protect(k, guard): self._protect(v, guard) for k, v in value.items()}
            return prompt.Arguments(items) if isinstance(value, prompt.Arguments) else items
        if isinstance(value, list | tuple):
            return [self._protect(item, guard) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise TypeError(f"a chat template takes only JSON-like values, not {type(value).__name__}")


def _normalize(message: object, index: int) -> dict[str, Any]:
    """A message in the form that templates expect, with its content as one string."""
    name = f"messages[{index}]"
    if not isinstance(message, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(message).__name__}")
    if not isinstance(role := message.get("role"), str):
        raise ValueError(f'{name} needs a "role", such as "user"')
    # Clients write null for all that a message lacks, and a template would print it as "None".
    fields = {key: value for key, value in message.items() if value is not None}
    if thoughts := [fields[key] for key in _REASONING_KEYS if key in fields]:
        fields = {"thinking": thoughts[0], **fields, "reasoning_content": thoughts[0]}
    content = fields.get("content", fields.get("refusal"))
    if isinstance(content, list | tuple):
        content = "".join(_part_text(part, name) for part in content)
    elif content is None and role != "assistant":
        raise ValueError(f'{name} needs a "content"')
    elif content is not None:
        _checks.instance(f"the content of {name}", content, str)
    elif not fields.get("tool_calls"):
        content = ""
    return prompt.with_parsed_calls({**fields, "content": content}, name)


def _part_text(part: object, name: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if not isinstance(part, Mapping) or kind not in ("text", "refusal"):
        raise ValueError(f'{name} has a content part of type {kind!r}; only "text" is supported')
    return _checks.instance(f"the text of a part of {name}", part.get(kind), str)
