"""Translates the input items of the Responses API into chat messages."""

import json

from ... import _checks
from .._chat import as_one_turn, objects, string, text_of, unsupported
from .._responses import Json

_TEXT_PARTS = ("input_text", "output_text", "text", "refusal")


def to_messages(given: object) -> list[Json]:
    """The reasoning, text and calls of one turn are several items, and become one message."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    chat: list[Json] = []

    def turn(*done: str) -> Json:
        """Returns the assistant's open message, unless it has one of `done` already."""
        last = chat[-1] if chat else {}
        if last.get("role") != "assistant" or any(last.get(key) for key in done):
            chat.append({"role": "assistant", "content": None})
        return chat[-1]

    for index, item in enumerate(objects("input", given)):
        place = f"input[{index}]"
        match item.get("type") or "message":
            case "message":
                role = string(item, "role", place)
                text = text_of(f"{place}.content", item.get("content"), _TEXT_PARTS)
                if role == "assistant":
                    turn("content")["content"] = text
                else:
                    chat.append({"role": role, "content": text})
            case "reasoning":
                parts = item.get("content") or item.get("summary") or []
                if text := text_of(place, parts, ("reasoning_text", "summary_text")):
                    turn("reasoning_content", "content")["reasoning_content"] = text
            case "function_call" | "custom_tool_call":
                turn().setdefault("tool_calls", []).append(_call(item, place))
            case "function_call_output" | "custom_tool_call_output":
                text = text_of(f"{place}.output", item.get("output"), _TEXT_PARTS)
                called = string(item, "call_id", place)
                chat.append({"role": "tool", "tool_call_id": called, "content": text})
            case other:
                raise unsupported(f"{place} is of the type {_checks.shown(other)}", "input")
    return _with_calls_joined(chat)


def _with_calls_joined(chat: list[Json]) -> list[Json]:
    """Keeps what follows a call in the call's turn, so that the results come right after it."""
    groups: list[list[Json]] = []
    for message in chat:
        if groups and "tool_calls" in groups[-1][0] and message["role"] == "assistant":
            groups[-1].append(message)
        else:
            groups.append([message])
    return [as_one_turn(group) if len(group) > 1 else group[0] for group in groups]


def _call(item: Json, place: str) -> Json:
    if item["type"] == "function_call":
        arguments = string(item, "arguments", place)
    else:
        arguments = json.dumps({"input": string(item, "input", place)}, ensure_ascii=False)
    function = {"name": string(item, "name", place), "arguments": arguments}
    return {"id": string(item, "call_id", place), "type": "function", "function": function}
