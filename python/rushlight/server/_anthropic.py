"""Anthropic's routes: messages, and counting their tokens."""

import json
import secrets
import sys
from contextlib import suppress
from functools import partial

from starlette.responses import Response

from .. import Reply
from ._anthropic_input import translate
from ._call import Call
from ._chat import Block, Blocks, take_chat_options
from ._errors import HttpError
from ._responses import Deferred, Emit, Events, Json, as_json, discard

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: HttpError) -> Json:
    """Returns an error in Anthropic's shape."""
    fields = error.body["error"]
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    message = fields["message"]
    if "n_ctx" in fields:
        # Clients look for these words.
        counts = f"{fields['n_prompt_tokens']} tokens > {fields['n_ctx']} maximum"
        message = f"prompt is too long: {counts}"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {"type": "error", "error": {"type": kind, "message": message}}


async def count_tokens(call: Call) -> Response:
    messages = await translate(call)
    options = await take_chat_options(call)
    if options["describe_format"] or options["truncation"] == "auto":
        raise ValueError("tokens can't be counted with describe_format or truncation")
    for name in ("json_schema", "reasoning_budget", "stop"):
        call.take_any(name)
    call.finish()
    named = {name: options[name] for name in ("tools", "template_args", "continue_final_message")}
    ids = partial(call.prompt_ids, messages, **named, any_length=True)
    return as_json({"input_tokens": len(await call.off_loop(ids, (messages, named)))})


async def messages(call: Call) -> Response:
    chat, streamed = await translate(call), call.take("stream", bool, False)
    if not chat:
        raise ValueError("messages must be a list of one or more objects")
    call.give("max_tokens", call.require("max_tokens"))
    options = await take_chat_options(call) | await call.take_options()
    [stream] = await call.start([chat], 1, options)
    stops, limit = options["stop"] or [], options["max_tokens"]
    head = {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": call.service.name,
    }

    async def produce(emit: Emit) -> Json:
        usage = {"input_tokens": stream._prompt_tokens, "output_tokens": 0}
        start: Json = head | {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
        await emit({"type": "message_start", "message": start})
        turn = Blocks(stream)
        async for block, text, is_new in turn:
            if is_new and block.index:
                await emit({"type": "content_block_stop", "index": block.index - 1})
            if is_new:
                empty = {"index": block.index, "content_block": _content(block, "")}
                await emit({"type": "content_block_start", **empty})
            kind, key = _DELTAS[block.kind]
            delta = {"index": block.index, "delta": {"type": kind, key: text}}
            await emit({"type": "content_block_delta", **delta})
        if turn.blocks:
            await emit({"type": "content_block_stop", "index": len(turn.blocks) - 1})
        reply = await turn.reply()
        ending, usage = _ending(call, reply, stops, limit), _usage(reply)
        await emit({"type": "message_delta", "delta": ending, "usage": usage})
        await emit({"type": "message_stop"})
        content = [_content(block, block.text) for block in turn.blocks]
        return head | {"content": content, **ending, "usage": usage}

    async def whole() -> Response:
        return as_json(await produce(discard))

    return Events(produce, named=True, on_error=error_body) if streamed else Deferred(whole)


def _content(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    arguments = {}
    # A call that was cut short has no JSON, and `stop_reason` says so.
    with suppress(ValueError, RecursionError):
        arguments = json.loads(text, parse_float=_finite)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _finite(number: str) -> float:
    """A model may write `1e999`, but the infinity that this parses to can't be sent as JSON."""
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


def _ending(call: Call, reply: Reply, stops: list[str], limit: int | None) -> Json:
    if stop := call.stop_string(reply, stops):
        return {"stop_reason": "stop_sequence", "stop_sequence": stop}
    reason = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
    is_full = reply._cut_by == "a full context" and len(reply.tokens) != limit
    return {
        "stop_reason": "model_context_window_exceeded" if is_full else reason[reply.finish_reason],
        "stop_sequence": None,
    }


def _usage(reply: Reply) -> dict[str, int]:
    """Anthropic's `input_tokens` leaves out those that were read from the cache."""
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
