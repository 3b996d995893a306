"""Turns the blocks of a turn into the items and events of the Responses API."""

from collections.abc import Awaitable, Callable, Collection
from itertools import count
from typing import Any

from .._chat import Block
from .._responses import Emit, Json
from .references import item_id

CustomInput = Callable[[Block], Awaitable[str]]
"""Gives a custom tool's input, from the whole call that the model made."""

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Output:
    """The items of one response, which it announces as they begin, grow and end."""

    def __init__(
        self, response_id: str, emit: Emit, custom: Collection[str], custom_input: CustomInput
    ) -> None:
        self._response_id = response_id
        self._emit, self._custom, self._custom_input = emit, custom, custom_input
        self._numbers = count()
        self._open: Block | None = None
        self._id = ""
        self.items: list[Json] = []
        """Those that have ended."""

    def numbered(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    async def say(self, kind: str, **fields: Any) -> None:
        await self._emit(self.numbered(kind, **fields))

    async def begin(self, block: Block) -> None:
        await self.end()
        self._open, self._id = block, item_id(_PREFIXES[block.kind], self._response_id, block.index)
        item = self._item(block, "", "in_progress")
        item |= {"content": []} if "content" in item else {}
        await self.say("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            await self.say("content_part.added", **self._place(block), part=_part(block, ""))

    async def add(self, block: Block, text: str) -> None:
        # A custom tool's input is held to its grammar once it is whole, and goes out then.
        if text and not self._is_custom(block):
            await self._say_text(block, "delta", delta=text)

    async def end(self, status: str = "completed") -> None:
        """Ends the item in progress, if there is one."""
        block, self._open = self._open, None
        if block is None:
            return
        text, place = block.text, self._place(block)
        if self._is_custom(block):
            text = await self._custom_input(block)
            await self.say("custom_tool_call_input.delta", **place, delta=text)
            await self.say("custom_tool_call_input.done", **place, input=text)
        elif block.kind == "call":
            await self._say_text(block, "done", name=block.name, arguments=text)
        else:
            await self._say_text(block, "done", text=text)
            await self.say("content_part.done", **place, part=_part(block, text))
        self.items.append(self._item(block, text, status))
        await self.say("output_item.done", output_index=block.index, item=self.items[-1])

    def _is_custom(self, block: Block) -> bool:
        return block.name in self._custom

    async def _say_text(self, block: Block, stage: str, **fields: Any) -> None:
        fields |= {"logprobs": []} if block.kind == "text" else {}
        await self.say(f"{_EVENTS[block.kind]}.{stage}", **self._place(block), **fields)

    def _place(self, block: Block) -> Json:
        inside = {} if block.kind == "call" else {"content_index": 0}
        return {"item_id": self._id, "output_index": block.index, **inside}

    def _item(self, block: Block, text: str, status: str) -> Json:
        item: Json = {"id": self._id, "status": status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block, text)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block, text)]}
        item |= {"call_id": block.call_id, "name": block.name}
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": text}
        return item | {"type": "function_call", "arguments": text}


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
