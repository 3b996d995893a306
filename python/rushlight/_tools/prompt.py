"""Brings tools, calls and results into the form that a model's chat template takes."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .definitions import Tool
from .formats import FORMATS, detect

Chat = list[dict[str, Any]]

_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, answer like this, with its arguments as a JSON object:
{example}"""


class Arguments(dict[str, Any]):
    """A mapping that also serves templates which print it, or add it to a string, as JSON text."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, text: str) -> str:
        return str(self) + text

    def __radd__(self, text: str) -> str:
        return text + str(self)


def with_parsed_calls(message: Mapping[str, Any], place: str) -> dict[str, Any]:
    """Templates look for the key `tool_calls`, and want each call's arguments as a mapping."""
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
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the arguments of a call in {place} are not JSON: {error}") from None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of a call in {place} must be a JSON object")
    function = {**function, "arguments": Arguments(arguments)}
    return {"type": "function", **(call if "function" in call else function), "function": function}


def forms(template: str, chat: Chat, tools: Sequence[Tool]) -> Iterator[dict[str, Any]]:
    """The template's `messages` and `tools`, and then others that say the same, if it refuses."""
    kind = detect(template)
    lists_tools = kind != "generic" and re.search(r"\btools\b", template)
    if kind == "generic" and (tools or not re.search(r"\btool_calls\b", template)):
        chat = _as_plain_turns(chat)
    chats = [chat]
    if tools and not lists_tools:
        example = FORMATS[kind].spell([("function_name", '{"argument": "value"}')])
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        chats = _with_instructions(chat, _INSTRUCTIONS.format(tools=listed, example=example))
    variables = {"tools": list(tools)} if tools and lists_tools else {}
    for each in chats:
        yield {**variables, "messages": each}
        if any(message["content"] is None for message in each):
            yield {**variables, "messages": [m | {"content": m["content"] or ""} for m in each]}


def _with_instructions(chat: Chat, text: str) -> list[Chat]:
    """In the system message, and for templates that have none, in the first message."""
    first, *rest = chat
    if first["role"] in ("system", "developer"):
        return [[first | {"content": f"{first['content']}\n\n{text}"}, *rest]]
    folded = first | {"content": f"{text}\n\n{first['content'] or ''}"}
    return [[{"role": "system", "content": text}, *chat], [folded, *rest]]


def _as_plain_turns(chat: Chat) -> Chat:
    """Calls become the assistant's text, and their results the user's."""
    turns: Chat = []
    has_calls, follows_result = any("tool_calls" in message for message in chat), False
    for message in chat:
        text = message["content"] or ""
        if "tool_calls" in message:
            functions = [call["function"] for call in message["tool_calls"]]
            calls = FORMATS["generic"].spell([(f["name"], str(f["arguments"])) for f in functions])
            turns.append({"role": message["role"], "content": f"{text}\n{calls}".lstrip("\n")})
        elif message["role"] == "tool" and has_calls:
            earlier = turns.pop()["content"] + "\n" if follows_result else ""
            result = f"<tool_response>\n{text}\n</tool_response>"
            turns.append({"role": "user", "content": earlier + result})
        else:
            turns.append(message)
        follows_result = message["role"] == "tool"
    return turns
