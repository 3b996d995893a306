"""llama.cpp's routes: completion, tokenize and detokenize."""

import sys
from array import array
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from starlette.responses import Response

from .. import Chunk, Logprob, Reply, _checks
from .._work.job import checkpoint
from ._call import MAX_ALTERNATIVES, Call, plain_prompt
from ._responses import (
    Deferred,
    Emit,
    Events,
    Json,
    Logprobs,
    as_json_in_pieces,
    as_whole_reply,
    describe,
    dump,
    for_each_token,
    reasoning_fields,
    timings,
)

# What one piece of a large response holds.
_TOKENS_PER_PIECE, _CHARACTERS_PER_PIECE = 1024, 1 << 17
# The text of a body's token ids may be so many times as large as a body.
_MOST_EXPANSION = 4


async def infill(call: Call) -> Response:
    """`prompt` is the start of the middle, and so goes at the end of what comes before it."""
    before = call.take("input_prefix", str, "") + call.take("prompt", str, "")
    call.give("prompt", before)
    return await completion(call, suffix=call.take("input_suffix", str, ""))


async def completion(call: Call, suffix: str | None = None) -> Response:
    prompt = plain_prompt(call.require("prompt"))
    if call.take("parse_special", bool, False) and isinstance(prompt, str):
        prompt = await call.off_loop(partial(call.prompt_ids, prompt, special=True), prompt)
    streamed, with_tokens = (call.take(name, bool, False) for name in ("stream", "return_tokens"))
    options = await call.take_options() | {
        "suffix": suffix,
        "max_tokens": call.take_limit("n_predict", "max_tokens"),
        "logprobs": call.take_count("n_probs", 0, MAX_ALTERNATIVES) or None,
    }
    [stream] = await call.start([prompt], 1, options)
    stops: Any = options["stop"] or []

    def fields(output: Chunk | Reply, logprobs: Logprobs | None) -> Json:
        tokens = output.tokens if streamed or with_tokens else []
        found = {"index": 0, "content": output.text, "tokens": tokens, "stop": False}
        found |= reasoning_fields(output.reasoning)
        if logprobs is not None:
            found["completion_probabilities"] = for_each_token(logprobs, _probabilities)
        return found

    def summary(reply: Reply) -> Json:
        reason = "limit" if reply.finish_reason == "length" else "word" if reply._cut_by else "eos"
        return {
            "stop": True,
            "stop_type": reason,
            "stopping_word": call.stop_string(reply, stops) or "",
            "model": call.service.name,
            "seed": reply.seed,
            "tokens_predicted": reply.usage.completion_tokens,
            "tokens_evaluated": reply.usage.prompt_tokens,
            "tokens_cached": reply.usage.cached_tokens,
            "truncated": False,
            "timings": timings(reply),
        }

    async def produce(emit: Emit) -> None:
        async for chunk in stream:
            await emit(fields(chunk, chunk.logprobs))
        reply, _ = await call.result(stream)
        await emit({"index": 0, "content": "", "tokens": []} | summary(reply))

    async def whole() -> Response:
        reply, logprobs = await call.result(stream)
        return as_whole_reply(fields(reply, logprobs) | summary(reply), logprobs is not None)

    return Events(produce, done=False) if streamed else Deferred(whole)


def _probabilities(entry: Logprob) -> Json:
    alternatives = [{"id": it.id, **describe(it)} for it in entry.top_logprobs]
    return {"id": entry.id, **describe(entry), "top_logprobs": alternatives}


async def tokenize(call: Call) -> Response:
    text = call.take("content", str, "")
    add_bos, special, with_pieces = (
        call.take(name, bool, False) for name in ("add_special", "parse_special", "with_pieces")
    )
    call.finish()
    tokenizer = call.model.tokenizer

    def encode() -> "array[int]":
        ids, packed = tokenizer.encode(text, special=special, add_bos=add_bos), array("I")
        # In slices, between which the event loop can have the GIL.
        for start in range(0, len(ids), _TOKENS_PER_PIECE):
            packed.extend(ids[start : start + _TOKENS_PER_PIECE])
        return packed

    @lru_cache(maxsize=4096)
    def with_piece(token: int) -> str:
        piece = tokenizer._core.piece(token)
        try:
            return dump({"id": token, "piece": piece.decode()})
        except UnicodeDecodeError:
            return dump({"id": token, "piece": list(piece)})

    def pieces() -> Iterator[str]:
        for start in range(0, len(ids), _TOKENS_PER_PIECE):
            own = ids[start : start + _TOKENS_PER_PIECE]
            yield "," * (start > 0) + ",".join(
                map(with_piece, own) if with_pieces else map(str, own)
            )

    ids = await call.off_loop(encode, text)
    call.allowance.add(len(ids) * ids.itemsize)
    return as_json_in_pieces('{"tokens":[', pieces(), "]}")


async def detokenize(call: Call) -> Response:
    tokens: list[Any] = call.take("tokens", list, [])
    call.finish()

    def decode() -> str:
        ids, size = _checks.token_ids(tokens, call.model.info.vocab_size), 0
        tokenizer = call.model.tokenizer._core
        for start in range(0, len(ids), _TOKENS_PER_PIECE):
            checkpoint()
            size += sum(map(len, map(tokenizer.piece, ids[start : start + _TOKENS_PER_PIECE])))
            if size > (limit := _MOST_EXPANSION * call.limits.body_bytes):
                raise ValueError(f"the tokens' text is beyond the limit of {limit} bytes")
        return tokenizer.decode(ids, True)

    text = await call.off_loop(decode, tokens)
    call.allowance.add(sys.getsizeof(text))
    starts = range(0, len(text), _CHARACTERS_PER_PIECE)
    pieces = (dump(text[start : start + _CHARACTERS_PER_PIECE])[1:-1] for start in starts)
    return as_json_in_pieces('{"content":"', pieces, '"}')
