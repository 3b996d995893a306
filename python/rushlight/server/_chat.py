"""One chat request, in the terms of Chat Completions, onto which the other protocols translate."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .. import AsyncStream, Reply, _checks
from ._call import Call
from ._errors import HttpError
from ._responses import Json


async def take_chat_options(call: Call) -> Json:
    """Takes the options that only a chat has."""
    variables = call.take("chat_template_kwargs", dict, {})
    if effort := call.take("reasoning_effort", str, ""):
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none", **variables}
    # A template that has no such switch would let its model think anyway.
    has_budget = any(
        call.peek(it, None) is not None for it in ("reasoning_budget", "thinking_token_budget")
    )
    if effort == "none" and not variables["enable_thinking"] and not has_budget:
        call.give("reasoning_budget", 0)
    # vLLM's clients switch this off to continue a message.
    if not call.take("add_generation_prompt", bool, True):
        variables = {"add_generation_prompt": False, **variables}
    return {
        "continue_final_message": call.take("continue_final_message", bool, False),
        "describe_format": call.take_any("describe_format"),
        "truncation": call.take_any("truncation"),
        "max_tokens": call.take_limit("max_completion_tokens", "max_tokens"),
        "logprobs": None,
        "tools": await call.take_grammar_source("tools"),
        "tool_choice": await call.take_tool_choice(),
        "parallel_tool_calls": call.take_any("parallel_tool_calls"),
        "template_args": variables,
    }


def objects(name: str, value: object) -> list[Json]:
    """Checks that a parameter is a list of JSON objects."""
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise ValueError(f"{name} must be a list of objects")
    return value


def text_of(name: str, content: object, kinds: Sequence[str]) -> str:
    """Joins content that is a string, or a list of parts of these `kinds`, each with a `text`."""
    if isinstance(content, str):
        return content
    parts = objects(name, content)
    for part in parts:
        if part.get("type") not in kinds:
            raise unsupported(f"{name} has a part of the type {_checks.shown(part.get('type'))}")
    texts = (part.get("text", part.get("refusal")) for part in parts)
    return "".join(_checks.instance(f"the text in {name}", text, str) for text in texts)


def string(item: Mapping[str, Any], key: str, place: str) -> str:
    return _checks.instance(f"{key} in {place}", item.get(key), str)


def as_one_turn(messages: Sequence[Json]) -> Json:
    """Joins assistant messages that are parts of the same turn."""
    text, thought = (
        "".join(it.get(key) or "" for it in messages) for key in ("content", "reasoning_content")
    )
    calls = [call for it in messages for call in it.get("tool_calls", ())]
    turn: Json = {"role": "assistant", "content": text or (None if calls else "")}
    turn |= {"tool_calls": calls} if calls else {}
    return turn | ({"reasoning_content": thought} if thought else {})


def unsupported(what: str, param: str | None = None) -> HttpError:
    message = f"{what}, which is not supported"
    return HttpError(400, message, param=param, code="unsupported_parameter")


@dataclass(slots=True)
class Block:
    """A part of a turn: its reasoning, its text, or one call."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The text so far, or a call's arguments."""
        return "".join(self.pieces)


class Blocks:
    """Divides a stream into blocks, as the Responses and Messages APIs present a turn."""

    def __init__(self, stream: AsyncStream) -> None:
        self._stream = stream
        self.blocks: list[Block] = []
        self.reasoning_tokens = 0

    async def __aiter__(self) -> AsyncIterator[tuple[Block, str, bool]]:
        """Yields a block, some more of its text, and whether the block begins with that."""
        tokens = 0
        async for chunk in self._stream:
            tokens += len(chunk.tokens)
            if chunk.reasoning:
                self.reasoning_tokens = tokens
                yield self._add("reasoning", chunk.reasoning)
            if chunk.text:
                yield self._add("text", chunk.text)
            for delta in chunk.tool_calls:
                yield self._add("call", delta.arguments, delta.id, delta.name)

    async def reply(self) -> Reply:
        """Returns the whole reply."""
        return await self._stream.result()

    def _add(
        self,
        kind: Literal["reasoning", "text", "call"],
        text: str,
        call_id: str | None = None,
        name: str | None = None,
    ) -> tuple[Block, str, bool]:
        if is_new := call_id is not None or not self.blocks or self.blocks[-1].kind != kind:
            self.blocks.append(Block(kind, len(self.blocks), call_id or "", name or ""))
        self.blocks[-1].pieces.append(text)
        return self.blocks[-1], text, is_new
