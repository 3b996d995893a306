"""OpenAI's routes: chat completions, completions and models."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from .. import AsyncStream, Chunk, Logprob, Prompt, Reply, ToolCallDelta
from ._call import MAX_ALTERNATIVES, Call, plain_prompt
from ._chat import take_chat_options
from ._responses import (
    Deferred,
    Emit,
    Events,
    Json,
    Logprobs,
    as_json,
    as_whole_reply,
    describe,
    for_each_token,
    reasoning_fields,
    run_all,
    timings,
)
from ._service import Service

_STARTED = int(time.time())
# So many tokens and alternatives of an echoed prompt take a few milliseconds to write.
_LOGPROBS_PER_EVENT = 1024


async def models(call: Call) -> Response:
    """The list and its cards have Anthropic's fields too, since its client asks the same route."""
    cards = [await _card(it) for it in call.models]
    page = {"first_id": cards[0]["id"], "last_id": cards[-1]["id"], "has_more": False}
    return as_json({"object": "list", "data": cards, **page})


async def model(call: Call) -> Response:
    return as_json(await _card(call.models.named(call.path["name"])))


async def _card(service: Service) -> Json:
    return {
        "id": service.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "rushlight",
        "type": "model",
        "display_name": service.name,
        "lifecycle": "active",
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_STARTED)),
        "max_model_len": (await service.model()).info.context_length,
    }


async def chat(call: Call) -> Response:
    messages = call.require("messages")
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
        raise ValueError("messages must be a list of one or more objects")
    wanted = call.take("logprobs", bool, False)
    alternatives = call.take_count("top_logprobs", 0, MAX_ALTERNATIVES)
    if alternatives and not wanted:
        raise ValueError("top_logprobs needs logprobs to be true")
    options = await take_chat_options(call)
    options["logprobs"] = (alternatives or 0) if wanted else None

    def whole(_: int, reply: Reply, logprobs: Logprobs | None) -> Json:
        message = reply.message | {"refusal": None} | reasoning_fields(reply.reasoning)
        return {"message": message, "logprobs": _chat_logprobs(logprobs)}

    async def opening(_: int, stream: AsyncStream) -> AsyncIterator[Json]:
        yield {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def part(_: int, chunk: Chunk) -> Json | None:
        delta = reasoning_fields(chunk.reasoning)
        if chunk.text:
            delta["content"] = chunk.text
        if chunk.tool_calls:
            delta["tool_calls"] = list(map(_call_delta, chunk.tool_calls))
        is_empty = not (delta or chunk.logprobs)
        return None if is_empty else {"delta": delta, "logprobs": _chat_logprobs(chunk.logprobs)}

    shape = _ChoiceFormat(
        "chatcmpl",
        ("chat.completion", "chat.completion.chunk"),
        whole,
        opening,
        part,
        {"delta": {}, "logprobs": None},
    )
    return await _answer(call, [messages], _count(call), options, shape)


async def completions(call: Call) -> Response:
    given = call.require("prompt")
    is_many = isinstance(given, list) and all(isinstance(each, str | list) for each in given[:1])
    # One prompt more than may be given is enough for the refusal.
    prompts = list(map(plain_prompt, given[: call.limits.choices + 1] if is_many else [given]))
    n, echo = _count(call), call.take("echo", bool, False)
    options: Json = {
        "max_tokens": call.take_limit("max_tokens", default=16),
        "suffix": call.take("suffix", str, "") or None,
        "logprobs": call.take_count("logprobs", 0, MAX_ALTERNATIVES),
    }
    scores_prompt, alternatives = echo and options["logprobs"] is not None, options["logprobs"]
    if scores_prompt and options["suffix"]:
        raise ValueError("echo with logprobs is not supported with suffix")
    # A stream's prompt is scored before its first token is sent, in `opening`.
    options["prompt_logprobs"] = scores_prompt and not call.peek("stream", False)
    # lm-evaluation-harness asks for one token and drops the last logprob as that token's. So an
    # end token has to be reported too, or the prompt's last would be dropped in its place.
    if scores_prompt and options["max_tokens"] == 1 and call.peek("ignore_eos", None) is None:
        call.give("ignore_eos", True)
    offsets: dict[int, int] = {}

    def echoed(index: int) -> str:
        prompt: Any = prompts[index // n] if echo else ""
        return prompt if isinstance(prompt, str) else call.model.detokenize(prompt)

    def piece(index: int, output: Chunk | Reply, logprobs: Logprobs | None) -> Json:
        def offset(entry: Logprob) -> int:
            start = offsets.get(index, 0)
            offsets[index] = start + len(entry.token)
            return start

        fields = {"text": output.text, **reasoning_fields(output.reasoning)}
        if logprobs is None:
            return fields | {"logprobs": None}
        report = {
            "tokens": for_each_token(logprobs, lambda entry: entry.token, top=False),
            "token_logprobs": for_each_token(logprobs, _own_logprob, top=False),
            "top_logprobs": for_each_token(logprobs, _alternatives),
            "text_offset": for_each_token(logprobs, offset, top=False),
        }
        return fields | {"logprobs": report}

    async def opening(index: int, stream: AsyncStream) -> AsyncIterator[Json]:
        if scores_prompt:
            table = await call.prompt_logprobs(stream, alternatives)
            step = _LOGPROBS_PER_EVENT // table.width
            for at in range(0, len(table), step):
                yield piece(
                    index, Chunk("" if at else echoed(index), [], None), table.rows(at, at + step)
                )
                await asyncio.sleep(0)
        elif echo:
            yield {"text": echoed(index), "logprobs": None}

    shape = _ChoiceFormat(
        "cmpl",
        ("text_completion", "text_completion"),
        lambda index, reply, it: piece(index, reply, it) | {"text": echoed(index) + reply.text},
        opening,
        lambda index, chunk: piece(index, chunk, chunk.logprobs),
        {"text": "", "logprobs": None},
    )
    return await _answer(call, prompts, n, options, shape)


@dataclass(frozen=True, slots=True)
class _ChoiceFormat:
    """How a route writes a choice as JSON. Each function's first argument is the choice's index."""

    prefix: str
    """The start of a response's `id`."""
    objects: tuple[str, str]
    """The `object` field of a whole response, and of a streamed event."""
    whole: Callable[[int, Reply, Logprobs | None], Json]
    opening: Callable[[int, AsyncStream], AsyncIterator[Json]]
    """What a stream sends before its first chunk."""
    part: Callable[[int, Chunk], Json | None]
    last: Json


def _count(call: Call) -> int:
    return call.take_count("n", 1, call.limits.choices) or 1


async def _answer(
    call: Call, prompts: Sequence[Prompt], n: int, options: Json, shape: _ChoiceFormat
) -> Response:
    """Generates `n` choices for each prompt, and responds with JSON or with server-sent events."""
    streamed, extras = call.take("stream", bool, False), call.take("stream_options", dict, {})
    with_usage = extras.pop("include_usage", None) is True
    extras.pop("include_obfuscation", None)
    if unknown := [name for name, value in extras.items() if value not in (None, False)]:
        raise ValueError(f"stream_options.{unknown[0][:80]} is not supported")
    streams = await call.start(prompts, n, options | await call.take_options())
    head = {
        "id": f"{shape.prefix}-{secrets.token_hex(12)}",
        "object": shape.objects[streamed],
        "created": int(time.time()),
        "model": call.service.name,
    }

    async def whole() -> Response:
        results = await run_all(map(call.result, streams))
        replies = [reply for reply, _ in results]
        choices = [
            {"index": at, **shape.whole(at, reply, logprobs), "finish_reason": reply.finish_reason}
            for at, (reply, logprobs) in enumerate(results)
        ]
        figures = {"usage": _usage(replies, n), "timings": timings(replies[0])}
        return as_whole_reply(head | {"choices": choices} | figures, results[0][1] is not None)

    if not streamed:
        return Deferred(whole)

    async def produce(emit: Emit) -> None:
        async def say(
            index: int, choice: Json | None, reason: str | None = None, **more: Any
        ) -> None:
            if choice is not None:
                await emit(
                    head | {"choices": [{"index": index, **choice, "finish_reason": reason}]} | more
                )

        async def relay(index: int, stream: AsyncStream) -> Reply:
            async for choice in shape.opening(index, stream):
                await say(index, choice)
            async for chunk in stream:
                await say(index, shape.part(index, chunk))
            reply, _ = await call.result(stream)
            await say(index, shape.last, reply.finish_reason, timings=timings(reply))
            return reply

        usage = _usage(await run_all(relay(*each) for each in enumerate(streams)), n)
        if with_usage:
            await emit(head | {"choices": [], "usage": usage})

    if with_usage:
        head["usage"] = None
    return Events(produce, done=True)


def _usage(replies: Sequence[Reply], n: int) -> Json:
    """Returns `usage`. A prompt counts once for any `n`."""
    groups = [[reply.usage for reply in replies[at : at + n]] for at in range(0, len(replies), n)]
    prompt = sum(group[0].prompt_tokens for group in groups)
    cached = sum(min(usage.cached_tokens for usage in group) for group in groups)
    completion = sum(reply.usage.completion_tokens for reply in replies)
    dropped = replies[0].usage.dropped_messages
    return {
        **({"dropped_messages": dropped} if dropped else {}),
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def _call_delta(delta: ToolCallDelta) -> Json:
    if delta.id is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    function = {"name": delta.name, "arguments": delta.arguments}
    return {"index": delta.index, "id": delta.id, "type": "function", "function": function}


def _own_logprob(entry: Logprob) -> float | None:
    """The first token of an echoed prompt has none."""
    return None if math.isnan(entry.logprob) else entry.logprob


def _alternatives(entry: Logprob) -> dict[str, float] | None:
    if math.isnan(entry.logprob):
        return None
    return {_spelled(it): it.logprob for it in entry.top_logprobs}


def _spelled(entry: Logprob) -> str:
    """Returns a token's key in `top_logprobs`: its text, or its bytes if that isn't UTF-8."""
    is_whole = entry.token.encode() == entry.bytes
    return entry.token if is_whole else "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.bytes)


def _chat_logprobs(logprobs: Logprobs | None) -> Json | None:
    def with_alternatives(entry: Logprob) -> Json:
        return describe(entry) | {"top_logprobs": list(map(describe, entry.top_logprobs))}

    if logprobs is None:
        return None
    return {"content": for_each_token(logprobs, with_alternatives), "refusal": None}
