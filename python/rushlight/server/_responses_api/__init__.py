"""OpenAI's Responses API: creating a response, and reading or deleting a stored one."""

import json
import secrets
import time
from dataclasses import dataclass
from functools import partial

from starlette.responses import Response

from ... import AsyncStream, Grammar, Reply, _checks
from ..._chat.arguments import is_json
from .._body import parse_stored
from .._call import Call
from .._chat import Block, Blocks, as_one_turn, take_chat_options, unsupported
from .._errors import HttpError
from .._parameters import stated_schema
from .._responses import Deferred, Emit, Events, Json, as_json, discard, dump
from .._store import Stored
from .items import to_messages
from .output import Output
from .references import resolved
from .tools import Tools, translate_choice, translate_tools

# These are about hosted tools, or identify the caller, or hint at what happens anyway.
_IGNORED = ("max_tool_calls", "stream_options", "client_metadata")
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "truncation": "disabled",
}
"""The parameters that a response repeats, with their defaults."""
# The first attempt tells the model which of several calls it is writing again.
_ASK_FOR_INPUT = (
    "This input for the tool {name} doesn't match the tool's grammar:\n{attempt}\n"
    "Write only the corrected input, and nothing else."
)


async def retrieve(call: Call) -> Response:
    if call.query.get("stream", "false") != "false":
        raise unsupported("stream asks for the events of a stored response", "stream")
    stored = call.models.store.get(call.owner, call.path["id"])
    return Response(stored.response, media_type="application/json")


async def delete(call: Call) -> Response:
    call.models.store.delete(call.owner, call.path["id"])
    return as_json({"id": call.path["id"], "object": "response", "deleted": True})


async def create(call: Call) -> Response:
    head = {
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": call.service.name,
        **{name: call.peek(name, default) for name, default in _ECHOED.items()},
        "metadata": call.metadata,
        "store": call.take("store", bool, True) and not call.models.store.refusal,
    }
    streamed, instructions = call.take("stream", bool, False), call.take("instructions", str, "")
    history = await _take_history(call)
    tools = await _translate(call)
    options = await take_chat_options(call) | await call.take_options()
    chat = [{"role": "system", "content": instructions}] * bool(instructions) + history
    if not chat:
        raise ValueError("input is empty")
    # What outlives the request's body is kept as text, and counted.
    needs_history = head["store"] or any(tools.custom.values())
    begun = [history.pop()] if options["continue_final_message"] and history else []
    kept = (head, history * needs_history, begun)
    texts = await call.off_loop(lambda: list(map(dump, kept)), kept)
    again = {**options, "template_args": dict(options["template_args"])}
    [stream] = await call.start([chat], 1, options)
    call.allowance.hold(2 * sum(map(len, texts)))
    again = again if any(tools.custom.values()) else {}
    run = _Run(call, stream, head, history=texts[1], begun=texts[2], tools=tools, options=again)

    async def whole() -> Response:
        return as_json(await run.produce(discard))

    return Events(run.produce, named=True, on_error=run.failed) if streamed else Deferred(whole)


async def _take_history(call: Call) -> list[Json]:
    given, earlier = await resolved(call, call.take_any("input")), []
    if previous := call.take("previous_response_id", str, ""):
        stored = call.models.store.get(call.owner, previous, "previous_response_id")
        earlier = await parse_stored(stored.messages, call.allowance)
    elif given is None:
        call.require("input")
    return earlier + await call.off_loop(partial(to_messages, given or []), given)


async def _translate(call: Call) -> Tools:
    """Gives the parameters that Chat Completions has too their names there."""
    for name in _IGNORED:
        call.take_any(name)
    if "message.output_text.logprobs" in call.take("include", list, []):
        raise unsupported("include asks for logprobs", "include")
    call.give("max_tokens", call.take_any("max_output_tokens"))
    call.give("reasoning_effort", call.take("reasoning", dict, {}).get("effort"))
    match call.take("text", dict, {}).get("format"):
        case {"type": "json_schema", "schema": schema}:
            call.give("json_schema", stated_schema("text.format", schema))
        case other:
            call.give("response_format", other)
    given = call.take("tools", list, [])
    await call.check_grammar_size("tools", given)
    tools = await call.off_loop(partial(translate_tools, given), given)
    call.give("tools", tools.functions or None)
    call.give("tool_choice", translate_choice(call.take_any("tool_choice")))
    return tools


@dataclass
class _Run:
    """One response, from when its generation has been queued."""

    call: Call
    stream: AsyncStream
    head: Json
    history: str
    """The messages before the response, as JSON, if they are needed again."""
    begun: str
    """A JSON list with the message that the response continues, if any. `history` lacks it."""
    tools: Tools
    options: Json
    """Those of the generation, if it may take a second one."""
    _output: Output | None = None
    _extra_tokens: int = 0

    async def produce(self, emit: Emit) -> Json:
        self._output = output = Output(self.head["id"], emit, self.tools.custom, self._custom_input)
        for stage in ("created", "in_progress"):
            await output.say(stage, response=self._response("in_progress"))
        turn = Blocks(self.stream)
        async for block, text, is_new in turn:
            if is_new:
                await output.begin(block)
            await output.add(block, text)
        reply = await turn.reply()
        status = "completed" if reply.finish_reason != "length" or reply.complete else "incomplete"
        # A stop string ends a response normally, but may do so in the middle of a call.
        is_broken = (
            reply._cut_by is not None and reply.tool_calls and not is_json(turn.blocks[-1].text)
        )
        await output.end("incomplete" if is_broken else status)
        response = self._response(status) | {"usage": self._usage(reply, turn.reasoning_tokens)}
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self.head["store"]:
            said = to_messages(output.items)
            if begun := json.loads(self.begun):
                said = [as_one_turn(begun + said)]
            parts = filter(None, (self.history[1:-1], dump(said)[1:-1]))
            stored = Stored(dump(response), f"[{','.join(parts)}]", dump(output.items))
            self.call.models.store.put(self.call.owner, self.head["id"], stored)
        await output.say(status, response=response)
        return response

    def failed(self, error: HttpError) -> Json:
        """Returns the event that ends a stream after an error."""
        assert self._output is not None
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        cause = {"code": code, "message": error.body["error"]["message"]}
        return self._output.numbered("failed", response=self._response("failed") | {"error": cause})

    def _response(self, status: str) -> Json:
        items = list(self._output.items) if self._output else []
        unset = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {**self.head, "status": status, "output": items, **unset}

    def _usage(self, reply: Reply, reasoning_tokens: int) -> Json:
        usage, written = reply.usage, reply.usage.completion_tokens + self._extra_tokens
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": usage.prompt_tokens + written,
        }

    async def _custom_input(self, block: Block) -> str:
        """Returns a call's input. If that breaks the tool's grammar, the model writes it anew."""
        try:
            text = _checks.instance("input", json.loads(block.text)["input"], str)
        except ValueError:
            # The call was cut short, and its item's status says so.
            return ""
        grammar = self.tools.custom[block.name]
        if grammar is None or await self.call.off_loop(partial(grammar.matches, text), text):
            return text
        return await self._written_under(grammar, block.name, text)

    async def _written_under(self, grammar: Grammar, name: str, attempt: str) -> str:
        instructions = self.head["instructions"]
        chat = [{"role": "system", "content": instructions}] * bool(instructions)
        chat += await parse_stored(self.history, self.call.allowance)
        chat.append({"role": "user", "content": _ASK_FOR_INPUT.format(name=name, attempt=attempt)})
        changed: Json = {
            "grammar": grammar,
            "tool_choice": "none",
            "close_at_limit": True,
            "stop": None,
        }
        changed |= {"continue_final_message": False, "describe_format": False}
        reply = await self.call.model.generate(chat, **self.options | changed)
        self._extra_tokens += reply.usage.completion_tokens
        return reply.text
