"""One chat template, with what rendering small probes has shown about it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from itertools import islice, product
from typing import Any, get_args

from .. import _checks
from .._log import log
from .._types import Role
from . import probes, rewrites, schemas
from .detection import Detection, detect, hinted
from .format import Format
from .formats import FORMATS
from .history import SYSTEM_ROLES, Chat, copied
from .mends import Mender
from .schemas import Schema
from .sizes import LimitError, Size
from .tools import Definition
from .tools_as_text import as_plain_turns, with_instructions

Variables = dict[str, Any]

_DEFAULTS = {"add_generation_prompt": True, "tools": None, "documents": None}
_SCHEMA_PROBES: list[tuple[Callable[[Schema], Schema], Schema]] = [
    (
        schemas.inlined,
        probes.parameters("inner", {"$ref": "#/$defs/Inner"})
        | {"$defs": {"Inner": probes.parameters(probes.word(1), {"type": "string"})}},
    ),
    (schemas.with_single_types, probes.parameters(probes.word(1), {"type": ["string", "null"]})),
    (
        schemas.with_text_defaults,
        probes.parameters(probes.word(1), {"type": "integer", "enum": [1, 2], "default": 1}),
    ),
]
_TOOL_LOOP = re.compile(r"\bin tools\b")
_ROLES = frozenset(get_args(Role))
# Roles come from clients, who mustn't be able to flood the log.
_MOST_LOGGED_ROLES = 16
_NULL_TEST = re.compile(r"content\W*(is|is\s+not|[=!]=)\s*[nN]one\b")


class Template:
    """Renders chats in the form that one template takes."""

    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        self.source, self._variables = source, variables
        self._menders: dict[bool, Mender] = {}
        self._has_warned = False
        self._unknown_roles: set[str] = set()

    @cached_property
    def detection(self) -> Detection:
        """The template's format of tool calls."""
        try:
            render = partial(self._probe, tools=probes.TOOLS, add_generation_prompt=False)
            return detect(self.source, render)
        except LimitError:
            # Each chat will meet that limit too, and is the place to report it.
            return Detection(hinted(self.source))

    @property
    def spelling(self) -> Format:
        return FORMATS[self.detection.format]

    def render(
        self,
        chat: Chat,
        tools: Sequence[Definition],
        arguments: Mapping[str, Any],
        protect: Callable[[str], str],
        tools_size: Size | None = None,
    ) -> str:
        """Renders the first of `forms` that the template accepts.

        `tools_size` saves measuring `tools` again for the template's budget.
        """
        self._log_unknown_roles(chat)
        refusal = None
        for form in self.forms(chat, tools, arguments, protect):
            # A rewrite can make a schema much larger, and `arguments` may have their own `tools`.
            is_as_given = "tools" in form and "tools" not in arguments and not self._schema_rewrites
            try:
                return self._render(form, tools_size if is_as_given else None)
            # A limit is final, or each attempt would spend a budget.
            except LimitError:
                raise
            except ValueError as error:
                refusal = str(error)
        raise ValueError(refusal)

    def _log_unknown_roles(self, chat: Chat) -> None:
        """Warns once of each role that is neither OpenAI's nor a string in the template."""
        for role in islice({message["role"] for message in chat} - _ROLES, _MOST_LOGGED_ROLES):
            shown = _checks.shown(role)
            if (
                shown not in self._unknown_roles
                and len(self._unknown_roles) < _MOST_LOGGED_ROLES
                and not any(f"{quote}{role}{quote}" in self.source for quote in "'\"")
            ):
                self._unknown_roles.add(shown)
                log(
                    "warning",
                    f"a message has the role {shown}, which the chat template doesn't mention, so "
                    "the model may not understand the message, or never see it",
                )

    def forms(
        self,
        chat: Chat,
        tools: Sequence[Definition],
        arguments: Mapping[str, Any],
        protect: Callable[[str], str],
    ) -> Iterator[Variables]:
        """Yields the template's variables, the most faithful first.

        Each is a copy, in which `protect` has been applied to all the caller's strings.
        """
        if any(it["role"] == "developer" for it in chat) and not self._knows_developer:
            chat = [it | {"role": "system"} if it["role"] == "developer" else it for it in chat]
        chat, listings = self._with_tools(chat, tools)
        # The start of a chat, for a snapshot, must not be made into a whole one.
        is_start = not arguments.get("add_generation_prompt", True) and all(
            message["role"] in SYSTEM_ROLES for message in chat
        )
        for is_refused, listing in product((False, True), listings):
            for nulls in self._null_forms(chat):
                form = {**arguments, **listing, "messages": chat}
                form = {name: copied(value, protect) for name, value in form.items()}
                mender, given = self._mender(bool(listing)), form["messages"]
                mended = given if is_start else mender.mended(given, is_refused=is_refused)
                if is_refused and (is_start or mended == mender.mended(given, is_refused=False)):
                    return
                yield form | {"messages": nulls(mended)}

    def _with_tools(self, chat: Chat, tools: Sequence[Definition]) -> tuple[Chat, list[Variables]]:
        """Returns the chat as the format needs it, and the values to try for `tools`."""
        found = self.detection
        ignores_calls = not re.search(r"\btool_calls\b", self.source)
        if found.format == "generic" and (tools or ignores_calls):
            chat = as_plain_turns(chat, asks_for_answer=ignores_calls)
        elif found.numbers_ids:
            chat = rewrites.numbered_ids(chat, self.spelling.history_id)
        if not tools:
            return chat, [{}]
        if found.has_own and not self._has_warned:
            self._has_warned = True
            log(
                "warning",
                "the chat template writes tool calls in a format that Rushlight doesn't know, so "
                f"the model is held to the {found.format} format, and may make worse calls",
            )
        if found.format != "generic" and self._lists_tools[chat[0]["role"] in SYSTEM_ROLES]:
            for rewrite in self._schema_rewrites:
                tools = [_with_schema(tool, rewrite) for tool in tools]
            return chat, [{"tools": list(tools)}, {"tools": list(map(_complete, tools))}]
        return with_instructions(chat, tools, self.spelling), [{}]

    @cached_property
    def _lists_tools(self) -> dict[bool, bool]:
        """Whether the template is to be given `tools`, by whether there is a system message."""

        def lists(chat: Chat) -> bool:
            name = probes.TOOL_NAMES[0]
            if name in (self._probe(self._mender(True).mended(chat), probes.TOOLS) or ""):
                return True
            # Instructions are of use only if the template shows them.
            told = self._mender(False).mended(with_instructions(chat, probes.TOOLS, self.spelling))
            return name not in (self._probe(told) or "")

        named = bool(re.search(r"\btools\b", self.source))
        chat = [probes.message("system", 0), probes.message("user", 1)]
        return {True: named and lists(chat), False: named and lists(chat[1:])}

    @cached_property
    def _schema_rewrites(self) -> list[Callable[[Schema], Schema]]:
        """The rewrites without which the template refuses a schema, or leaves out part of it."""

        def shows(schema: Schema) -> bool:
            tools = [_with_schema(tool, lambda _: schema) for tool in probes.TOOLS]
            try:
                text = self._probe([probes.message("user", 0)], tools)
            # Hermes' template recurses without end on a list of types.
            except LimitError:
                return False
            return probes.word(1) in (text or "")

        return [it for it, schema in _SCHEMA_PROBES if not shows(schema) and shows(it(schema))]

    @cached_property
    def _knows_developer(self) -> bool:
        """Whether the template renders a developer message. Some name the role, and yet drop it."""
        chat = [probes.message("developer", 0), probes.message("user", 1)]
        return "developer" in self.source and probes.word(0) in (self._probe(chat) or "")

    def _mender(self, with_tools: bool) -> Mender:
        if with_tools not in self._menders:
            render = partial(self._probe, tools=probes.TOOLS if with_tools else None)
            self._menders[with_tools] = Mender(self.source, self.spelling, render)
        return self._menders[with_tools]

    def _null_forms(self, chat: Chat) -> list[Callable[[Chat], Chat]]:
        """Returns the ways to pass a null content: left out or null, and then as an empty string.

        Null is passed only to a template that tests for it. Otherwise the key is left out, as in
        transformers.
        """

        def left_out(chat: Chat) -> Chat:
            return [{key: value for key, value in it.items() if value is not None} for it in chat]

        def empty(chat: Chat) -> Chat:
            return [message | {"content": message["content"] or ""} for message in chat]

        def beside_null(chat: Chat) -> Chat:
            chat = rewrites.text_before_calls(chat, lambda message, is_past: True)
            return [it | {"content": None} if "tool_calls" in it else it for it in chat]

        # The templates of DeepSeek V3 and R1 write calls only beside a null content.
        if hinted(self.source) == "deepseek" and any("tool_calls" in it for it in chat):
            with_null = list if _NULL_TEST.search(self.source) else left_out
            return [lambda it: with_null(beside_null(it)), lambda it: empty(beside_null(it))]
        if all(message["content"] is not None for message in chat):
            return [list]
        return [list if _NULL_TEST.search(self.source) else left_out, empty]

    def _probe(self, chat: Chat, tools: object = None, **more: object) -> str | None:
        for nulls in self._null_forms(chat):
            try:
                return self._render(copied({"messages": nulls(chat), "tools": tools, **more}, str))
            except LimitError:
                raise
            except ValueError:
                continue
        return None

    def _render(self, given: Variables, tools_size: Size | None = None) -> str:
        from .jinja import render  # Jinja takes a while to import.

        variables = {**_DEFAULTS, **self._variables, **given}
        if variables["tools"] is None and self._loops_over_tools:
            variables["tools"] = []
        return render(self.source, variables, tools_size=tools_size)

    @cached_property
    def _loops_over_tools(self) -> bool:
        """Whether the template refuses the null that transformers passes for no tools."""
        from .jinja import render

        def takes(tools: object) -> bool:
            given = {"messages": [probes.message("user", 0)], "tools": tools}
            try:
                return bool(render(self.source, {**_DEFAULTS, **self._variables, **given}))
            except LimitError:
                raise
            except ValueError:
                return False

        return bool(_TOOL_LOOP.search(self.source)) and not takes(None) and takes([])


@lru_cache(maxsize=16)
def template_of(source: str, variables: tuple[tuple[str, str], ...]) -> Template:
    """Returns a template that all users of this source share, so that it is probed once."""
    return Template(source, dict(variables))


def _with_schema(tool: Definition, rewrite: Callable[[Schema], Schema]) -> Definition:
    if not (schema := tool["function"].get("parameters")):
        return tool
    return {**tool, "function": {**tool["function"], "parameters": rewrite(dict(schema))}}


def _complete(tool: Definition) -> Definition:
    """Fills in a tool's description and parameters: OpenAI doesn't need them, some templates do."""
    function = tool["function"]
    schema = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    described = {**function, "description": function.get("description") or "", "parameters": schema}
    return {**tool, "function": described}
