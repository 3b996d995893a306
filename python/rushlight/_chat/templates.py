"""Turns messages into token ids through a model's chat templates, keeping users' text as text."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from .. import _checks, _core
from .._work.job import native_checkpoint
from . import history, reasoning
from .format import token_like
from .sizes import InputSize, Size
from .template import Template, template_of
from .tools import Tool, check_tools
from .tools_as_text import RESULT_TAGS

# The characters at a prompt's end in which a template's own opening of reasoning is looked for.
_TAIL = 100


class ChatTemplates:
    """A model's chat templates: one for plain chats, and one, often the same, for tools."""

    def __init__(self, core: _core.Tokenizer, override: str | None) -> None:
        self._core = core
        chat = core.chat()
        plain, for_tools = chat["template"], chat["tool_template"]
        self._variables = tuple(chat["variables"].items())
        self._plain = plain if override is None else override
        self._for_tools = (for_tools or plain) if override is None else override
        self._guarded: dict[str, _core.Tokenizer] = {}

    def source(self, *, with_tools: bool) -> str | None:
        """Returns the template's Jinja source, if the model has a template."""
        return self._for_tools if with_tools else self._plain

    @property
    def format(self) -> str | None:
        """The name of the format of tool calls, if the model has a template."""
        if self._for_tools is None:
            return None
        return template_of(self._for_tools, self._variables).detection.format

    def encode(
        self,
        messages: Iterable[object],
        special: bool,
        tools: Sequence[Tool] | None,
        template_args: Mapping[str, Any] | None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Renders and tokenizes `messages`."""
        offered = [] if tools is None else check_tools("tools", tools)
        template, size = self._template(bool(offered)), InputSize()
        size.add("tools", offered)
        tools_size = Size(size.characters, size.values)
        size.add("template_args", template_args)
        chat = [history.normalize(message, index, size) for index, message in enumerate(messages)]
        if not chat:
            raise ValueError("the list of messages is empty")
        # The guard is a random string put inside each special token that the caller's text spells,
        # so that no message can forge a turn. The tokenizer removes it once it has found the
        # template's own.
        guard = None if special else _random_digits()
        guarded = self._with_delimiters(template)
        if guard:
            chat = [_as_data(it, partial(_protected, guarded, guard)) for it in chat]
        # Most of the strings in tools' schemas are the same few keywords.
        protect = lru_cache(maxsize=256)(partial(_protected, self._core, guard))
        render = partial(template.render, protect=protect, tools_size=tools_size)
        if continue_final_message:
            marks = reasoning.detect(self._core, template.source)
            last = _protected(self._core, guard, _text_to_continue(chat))

            def render_with(messages: history.Chat, opens_reply: bool) -> str:
                arguments = {**(template_args or {}), "add_generation_prompt": opens_reply}
                return render(messages, offered, arguments)

            text = _continued(chat, last, marks, render_with)
        else:
            text = render(chat, offered, template_args or {})
        return guarded.encode(text, True, False, guard, checkpoint=native_checkpoint())

    def _template(self, with_tools: bool) -> Template:
        if (source := self.source(with_tools=with_tools)) is None:
            raise ValueError(
                "this model has no chat template; load it with chat_template=, "
                "or pass a plain string as the prompt"
            )
        if not source.strip():
            raise ValueError("the chat template is empty; load the model with another")
        return template_of(source, self._variables)

    def _with_delimiters(self, template: Template) -> _core.Tokenizer:
        """Returns the tokenizer that guards the delimiters of calls, results and reasoning too."""
        if (source := template.source) not in self._guarded:
            spellings = [*token_like([source]), *template.spelling.special_tokens, *RESULT_TAGS]
            spellings += reasoning.delimiters(self._core, source)
            self._guarded[source] = self._core.with_guarded(spellings)
        return self._guarded[source]


def _random_digits() -> str:
    """Digits come through `tojson`, `upper`, `trim` and Unicode normalization unchanged."""
    return str(10**24 + int.from_bytes(os.urandom(10)) % 10**24)


def _protected(tokenizer: _core.Tokenizer, guard: str | None, text: str) -> str:
    text = _checks.well_formed(text)
    return tokenizer.protect(text, guard) if guard else text


def _as_data(message: dict[str, Any], protect: partial[str]) -> dict[str, Any]:
    """Protects the text that comes from outside: a user's, a tool's, and a call's arguments.

    The system's and the assistant's text may use delimiters, and some templates look for them.
    """
    message = history.with_calls(message, lambda arguments: history.copied(arguments, protect))
    if message["role"] in (*history.SYSTEM_ROLES, "assistant"):
        return message
    return message | {"content": protect(message["content"])}


def _text_to_continue(chat: history.Chat) -> str:
    last = chat[-1]
    if last["role"] != "assistant" or "tool_calls" in last:
        found = "has tool calls" if "tool_calls" in last else f"is of the role {last['role']!r:.40}"
        raise ValueError(
            f"continue_final_message needs the assistant's text as the last message, which {found}"
        )
    return str(last["content"])


def _continued(
    chat: history.Chat,
    text: str,
    marks: reasoning.Marks | None,
    render: Callable[[history.Chat, bool], str],
) -> str:
    """Returns a prompt that ends with `text`, which is kept from a template that might trim it.

    `marks` delimit the family's reasoning.
    """
    if marks and len(chat) > 1 and text.lstrip().startswith(marks.openings):
        # The text brings its own reasoning, in place of an empty one that the template begins.
        start = render(chat[:-1], True)
        opening, closing = ("|".join(map(re.escape, it)) for it in (marks.openings, marks.closings))
        empty = re.compile(rf"(?:{opening})\s*(?:{closing})?\s*\Z")
        own = empty.search(start, max(len(start) - _TAIL, 0))
        return start[: own.start() if own else None] + text
    mark = _random_digits()
    start, found, _ = render([*chat[:-1], chat[-1] | {"content": mark}], False).rpartition(mark)
    if not found:
        raise ValueError("the chat template leaves out the message that is to be continued")
    return start + text
