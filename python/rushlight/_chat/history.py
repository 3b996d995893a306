"""Checks messages, and brings them into the shape that chat templates expect."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from .. import _checks
from .._work.json_size import MAX_NODES, count
from .sizes import InputSize

Chat = list[dict[str, Any]]

SYSTEM_ROLES = ("system", "developer")
# Clients know a message's thinking by any of these. Most templates read one of the first two.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Arguments(dict[str, Any]):
    """A mapping that also serves templates which print it, or add it to a string, as JSON text."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, text: str) -> str:
        return str(self) + text

    def __radd__(self, text: str) -> str:
        return text + str(self)


def normalize(message: object, index: int, size: InputSize) -> dict[str, Any]:
    """Validates a message, and returns it as templates expect it, with its content one string.

    The message is added to `size` before anything is made of it.
    """
    name = f"messages[{index}]"
    size.add(name, message)
    if not isinstance(message, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(message).__name__}")
    if not isinstance(role := message.get("role"), str):
        raise ValueError(f'{name} needs a "role", such as "user"')
    # Clients write null for all that a message lacks, and a template would print it as "None".
    fields = {key: value for key, value in message.items() if value is not None}
    if thoughts := [fields[key] for key in REASONING_KEYS if key in fields]:
        thought = next(filter(None, thoughts), thoughts[0])
        fields |= {"thinking": fields.get("thinking") or thought, "reasoning_content": thought}
    if "function_call" in fields and not fields.get("tool_calls"):
        # OpenAI's older name for a turn's one call.
        fields["tool_calls"] = [{"function": fields["function_call"]}]
    content = fields.get("content", fields.get("refusal"))
    if isinstance(content, list | tuple):
        content = "".join(_part_text(part, name) for part in content)
    elif content is None and role != "assistant":
        raise ValueError(f'{name} needs a "content"')
    elif content is not None:
        _checks.instance(f"the content of {name}", content, str)
    elif not fields.get("tool_calls"):
        content = ""
    parsed = _with_parsed_calls({**fields, "content": content}, name)
    # Arguments that came as JSON text have values and nesting only now.
    for call in parsed.get("tool_calls", ()):
        size.add(name, call["function"]["arguments"])
    return parsed


def copied(value: Any, text: Callable[[str], str]) -> Any:
    """Copies a JSON-like value, with `text` applied to each of its strings."""
    if isinstance(value, str):
        return text(value)
    if type(value) is dict:
        return {
            text(key) if type(key) is str else copied(key, text): copied(item, text)
            for key, item in value.items()
        }
    if value is None or isinstance(value, (int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [copied(item, text) for item in value]
    if isinstance(value, Mapping):
        items = {copied(key, text): copied(item, text) for key, item in value.items()}
        return Arguments(items) if isinstance(value, Arguments) else items
    raise TypeError(f"a chat template takes only JSON-like values, not {type(value).__name__}")


def with_calls(message: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """Returns the message with `change` applied to the arguments of each of its calls."""
    if "tool_calls" not in message:
        return message

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        arguments = {"arguments": change(call["function"]["arguments"])}
        unwrapped = arguments if "arguments" in call else {}
        return call | unwrapped | {"function": call["function"] | arguments}

    return message | {"tool_calls": list(map(changed, message["tool_calls"]))}


def _part_text(part: object, name: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if not isinstance(part, Mapping) or kind not in ("text", "refusal"):
        shown = _checks.shown(kind)
        raise ValueError(f'{name} has a content part of type {shown}; only "text" is supported')
    return _checks.instance(f"the text of a part of {name}", part.get(kind), str)


def _with_parsed_calls(message: Mapping[str, Any], place: str) -> dict[str, Any]:
    """Parses each call's arguments into a mapping, and drops an empty `tool_calls` key.

    Templates test for the key, and most want the arguments as a mapping.
    """
    parsed = {key: value for key, value in message.items() if key != "tool_calls"}
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise TypeError(f"the tool_calls of {place} must be a list")
        parsed["tool_calls"] = [_call(call, place) for call in calls]
    return parsed


def _call(call: object, place: str) -> dict[str, Any]:
    if not isinstance(call, Mapping):
        raise TypeError(f"each of the tool_calls of {place} must be a dict")
    # transformers also takes a call without the wrapper.
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"each of the tool_calls of {place} needs a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and len(arguments) > MAX_NODES and count(arguments) is None:
        raise ValueError(
            f"the arguments of a call in {place} have over {MAX_NODES} arrays, objects and members"
        )
    # The arguments of a call that was cut short are not JSON, and stay text.
    with suppress(ValueError, RecursionError):
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        arguments = Arguments(parsed) if isinstance(parsed, Mapping) else arguments
    # Some templates print this dict as it is, so the order of its keys matters.
    function = {"name": function["name"], "arguments": arguments}
    return {
        "type": "function",
        **call,
        **({} if "function" in call else function),
        "function": function,
    }
