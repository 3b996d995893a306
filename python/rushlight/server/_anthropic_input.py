"""Translates the parameters of Anthropic's Messages API into those of Chat Completions."""

from functools import partial
from itertools import groupby
from typing import Any

from .. import _checks
from ._call import Call
from ._chat import as_one_turn, objects, string, text_of, unsupported
from ._parameters import stated_schema
from ._responses import Json

# These route or bill a request, or hint at what happens anyway.
_IGNORED = ["cache_control", "context_management", "inference_geo", "speed", "service_tier"]
_IGNORED += ["user_profile_id", "workspace_id", "diagnostics"]
# Claude Code begins its system prompt with such a block. It differs between requests, so it would
# defeat the prefix cache, and it says nothing to a model.
_BILLING_HEADER = "x-anthropic-billing-header:"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


async def translate(call: Call) -> list[Json]:
    """Returns the messages, and leaves the other parameters in `call` under their usual names."""
    for name in _IGNORED:
        call.take_any(name)
    given = call.take_any("system"), call.require("messages")
    messages = await call.off_loop(partial(_messages, *given), given)
    if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        call.give("continue_final_message", True)
    call.give("stop", call.take_any("stop_sequences"))
    if (tools := call.take_any("tools")) is not None:
        call.give("tools", await call.off_loop(partial(_tools, tools), tools))
    if choice := call.take("tool_choice", dict, {}):
        call.give("tool_choice", _choice(choice))
        call.give("parallel_tool_calls", not choice.get("disable_parallel_tool_use"))
    _translate_thinking(call)
    config = call.take("output_config", dict, {})
    call.give("reasoning_effort", config.get("effort"))
    match config.get("format") or call.take_any("output_format"):
        case {"type": "json_schema", "schema": schema}:
            call.give("json_schema", stated_schema("output_config.format", schema))
        case None:
            pass
        case _:
            raise ValueError('output_config.format needs the type "json_schema", and a schema')
    return messages


def is_billing_header(block: object) -> bool:
    """Returns whether a system block is one that is left out of the prompt."""
    return isinstance(block, dict) and str(block.get("text")).startswith(_BILLING_HEADER)


def _translate_thinking(call: Call) -> None:
    if not (thinking := call.take("thinking", dict, {})):
        return
    if (kind := thinking.get("type")) not in ("enabled", "adaptive", "disabled"):
        raise unsupported(f"thinking has the type {_checks.shown(kind)}", "thinking")
    variables = call.take("chat_template_kwargs", dict, {})
    call.give("chat_template_kwargs", {"enable_thinking": kind != "disabled", **variables})
    # A template that has no such switch would let its model think anyway.
    call.give("reasoning_budget", 0 if kind == "disabled" else thinking.get("budget_tokens"))


def _choice(choice: Json) -> Any:
    if (kind := choice.get("type")) == "tool":
        return {"type": "function", "function": {"name": choice.get("name")}}
    if not isinstance(kind, str) or kind not in _CHOICES:
        raise ValueError("the type of tool_choice must be one of: auto, any, tool, none")
    return _CHOICES[kind]


def _tools(tools: object) -> list[Json]:
    def translated(tool: Json) -> Json:
        if tool.get("type") not in (None, "custom"):
            raise unsupported(f"tools has the built-in tool {_checks.shown(tool['type'])}", "tools")
        names = {"name": "name", "description": "description", "input_schema": "parameters"}
        names["strict"] = "strict"
        function = {ours: tool[key] for key, ours in names.items() if tool.get(key) is not None}
        return {"type": "function", "function": function}

    return list(map(translated, objects("tools", tools)))


def _messages(system: object, given: object) -> list[Json]:
    if isinstance(system, list):
        system = [it for it in objects("system", system) if not is_billing_header(it)]
    chat = [{"role": "system", "content": text_of("system", system, ["text"])}] if system else []
    for index, message in enumerate(objects("messages", given)):
        place, role, content = f"messages[{index}]", message.get("role"), message.get("content")
        if role not in ("user", "assistant", "system"):
            raise ValueError(f'the role of {place} must be "user" or "assistant"')
        if isinstance(content, str):
            chat.append({"role": role, "content": content})
        elif role == "assistant":
            chat.append(_assistant(objects(f"{place}.content", content), place))
        else:
            chat += _user(role, objects(f"{place}.content", content), place)
    # In Anthropic's API, assistant messages in a row are one turn.
    turns: list[Json] = []
    for is_assistant, run in groupby(chat, lambda message: message["role"] == "assistant"):
        messages = list(run)
        turns += [as_one_turn(messages)] if is_assistant else messages
    return turns


def _assistant(blocks: list[Json], place: str) -> Json:
    def of(kind: str) -> list[Json]:
        return [block for block in blocks if block.get("type") == kind]

    others = ("thinking", "redacted_thinking", "tool_use")
    text = text_of(place, [it for it in blocks if it.get("type") not in others], ["text"])
    calls = [
        {
            "id": string(it, "id", place),
            "type": "function",
            "function": {"name": string(it, "name", place), "arguments": it.get("input")},
        }
        for it in of("tool_use")
    ]
    thought = "".join(string(it, "thinking", place) for it in of("thinking"))
    return {"role": "assistant", "content": text, "tool_calls": calls, "reasoning_content": thought}


def _user(role: str, blocks: list[Json], place: str) -> list[Json]:
    """Results go before any text, since templates expect them right after their calls."""
    messages = [_result(it, place) for it in blocks if it.get("type") == "tool_result"]
    if others := [it for it in blocks if it.get("type") != "tool_result"]:
        messages.append({"role": role, "content": text_of(place, others, ["text"])})
    return messages


def _result(block: Json, place: str) -> Json:
    text = text_of(f"a tool_result in {place}", block.get("content") or "", ["text"])
    return {
        "role": "tool",
        "tool_call_id": string(block, "tool_use_id", place),
        # No template has a place for the flag.
        "content": f"Error: {text}" if block.get("is_error") else text,
    }
