"""Checks `tools` and `tool_choice`, and brings them into OpenAI's shapes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from .. import _checks
from .._types import Tool as Tool

Definition: TypeAlias = Mapping[str, Any]
"""`{"type": "function", "function": {"name": ..., "description": ..., "parameters": schema}}`"""

ToolChoice: TypeAlias = Literal["auto", "none", "required"] | Mapping[str, Any]
"""Which tools a model may call: `"auto"`, `"none"`, `"required"`, one named function, or OpenAI's
`allowed_tools` object."""

MAX_TOOLS = 128
NAME_PATTERN = r"[A-Za-z0-9_./-]{1,128}"
_NAME = re.compile(NAME_PATTERN)
# With any of these, a schema may mean properties that it doesn't list itself.
_OPEN = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"}
_OPEN |= {"allOf", "anyOf", "oneOf", "not", "if", "$ref", "$dynamicRef", "const", "enum"}
_OPEN |= {"dependencies", "dependentRequired", "dependentSchemas"}


@dataclass(frozen=True, slots=True)
class Parameters:
    """What a tool's arguments are held to."""

    schema: dict[str, Any]
    strict: bool
    """Whether a keyword that can't be enforced is refused, and not let through."""


class _CheckedTools(list[Definition]):
    """What `check_tools` returns, so that a request's later steps needn't check it again."""


def check_tools(name: str, value: object) -> list[Definition]:
    """Validates a list of tools. `name` is the argument's name, for error messages."""
    if isinstance(value, _CheckedTools):
        return value
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise TypeError(f"{name} must be a list, not {type(value).__name__}")
    if len(value) > MAX_TOOLS:
        raise ValueError(f"{name} has {len(value)} tools, but may have at most {MAX_TOOLS}")
    seen, tools = set(), _CheckedTools(map(_definition, value))
    for index, tool in enumerate(tools):
        called = _function_name(f"{name}[{index}]", tool)
        if called in seen:
            raise ValueError(f"{name} has two tools named {called!r}")
        seen.add(called)
        schema = tool["function"].get("parameters")
        if schema is not None and not (
            isinstance(schema, Mapping) and schema.get("type", "object") == "object"
        ):
            raise ValueError(f'the parameters of {called} must be a JSON Schema of type "object"')
        if (strict := tool["function"].get("strict")) is not None:
            _checks.instance(f"strict in {called}", strict, bool)
    return tools


def _definition(tool: Any) -> Any:
    if isinstance(tool, Mapping) or not callable(tool):
        return tool
    from .functions import definition  # It imports Pydantic.

    return definition(tool)


def check_choice(name: str, value: object) -> ToolChoice:
    """Validates a `tool_choice`, and returns it without any keys that aren't used."""
    if value == "auto" or value == "none" or value == "required":
        return value
    if isinstance(value, str):
        raise ValueError(
            f'{name} is {value!r}, but must be "auto", "none", "required" or a function'
        )
    match value:
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as how, "tools": [_, *_] as some},
        }:
            return {
                "type": "allowed_tools",
                "allowed_tools": {"mode": how, "tools": check_tools(name, some)},
            }
        case {"type": "allowed_tools"}:
            raise ValueError(
                f'{name} needs allowed_tools with a mode of "auto" or "required", and tools'
            )
    return {"type": "function", "function": {"name": _function_name(name, value)}}


def choice_mode(chosen: ToolChoice) -> ToolChoice:
    """Returns the `mode` of an `allowed_tools` choice, and any other choice as it is."""
    return (
        chosen.get("allowed_tools", {}).get("mode", chosen)
        if isinstance(chosen, Mapping)
        else chosen
    )


def _function_name(place: str, value: object) -> str:
    match value:
        case {"type": "function", "function": {"name": name}}:
            if not _NAME.fullmatch(_checks.instance(f"the name in {place}", name, str)):
                raise ValueError(
                    f"the name in {place} is {name!r:.80}, but must be 1 to 128 letters, digits, "
                    "underscores, dots, slashes and hyphens"
                )
            return str(name)
    raise ValueError(f'{place} must be like {{"type": "function", "function": {{"name": ...}}}}')


def callable_functions(offered: Sequence[Definition], chosen: ToolChoice) -> dict[str, Any]:
    """Maps the name of each tool that `chosen` allows to its function."""
    functions = {tool["function"]["name"]: tool["function"] for tool in offered}
    if isinstance(chosen, Mapping):
        named = chosen["allowed_tools"]["tools"] if "allowed_tools" in chosen else [chosen]
        try:
            return {(name := tool["function"]["name"]): functions[name] for tool in named}
        except KeyError as error:
            raise ValueError(f"tool_choice names {error}, which is not among the tools") from None
    if chosen == "required" and not functions:
        raise ValueError('tool_choice is "required", but there are no tools')
    return functions


def callable_schemas(offered: Sequence[Definition], chosen: ToolChoice) -> dict[str, Parameters]:
    """Maps the name of each tool that `chosen` allows to the schema of its arguments."""
    functions = callable_functions(offered, chosen).items()
    return {name: Parameters(_arguments(it), bool(it.get("strict"))) for name, it in functions}


def _arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the schema of a tool's arguments. By default it allows only those that it lists."""
    schema = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
    listed, required = schema.get("properties"), schema.get("required", [])
    lists_all = (
        isinstance(listed, Mapping)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
    )
    return (
        schema | {"additionalProperties": False}
        if lists_all and _OPEN.isdisjoint(schema)
        else schema
    )
