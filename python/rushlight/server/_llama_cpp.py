"""llama.cpp's routes: completion, tokenize and detokenize."""

import asyncio
from typing import Any

from starlette.responses import Response

from .. import Chunk, Reply
from ._call import MAX_ALTERNATIVES, Call, plain_prompt
from ._responses import Emit, Events, Json, as_json, describe, reasoning_fields, timings


async def completion(call: Call) -> Response:
    prompt = plain_prompt(call.require("prompt"))
    if call.take("parse_special", bool, False) and isinstance(prompt, str):
        prompt = await asyncio.to_thread(call.model.tokenize, prompt, special=True)
    streamed, with_tokens = (call.take(name, bool, False) for name in ("stream", "return_tokens"))
    options = await call.take_options() | {
        "max_tokens": call.take_limit("n_predict", "max_tokens"),
        "logprobs": call.take_count("n_probs", 0, MAX_ALTERNATIVES) or None,
    }
    [stream] = await call.start([prompt], 1, options)

    def fields(output: Chunk | Reply) -> Json:
        tokens = output.tokens if streamed or with_tokens else []
        found = {"index": 0, "content": output.text, "tokens": tokens, "stop": False}
        found |= reasoning_fields(output.reasoning)
        if output.logprobs is not None:
            found["completion_probabilities"] = [
                {"id": entry.id, **describe(entry)}
                | {"top_logprobs": [{"id": it.id, **describe(it)} for it in entry.top_logprobs]}
                for entry in output.logprobs
            ]
        return found

    def summary(reply: Reply) -> Json:
        call.service.metrics.observe([reply])
        reason = "limit" if reply.finish_reason == "length" else "word" if reply._cut_by else "eos"
        return {
            "stop": True,
            "stop_type": reason,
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
            await emit(fields(chunk))
        await emit({"index": 0, "content": "", "tokens": []} | summary(await stream.result()))

    if streamed:
        return Events(produce, done=False)
    reply = await stream.result()
    return as_json(fields(reply) | summary(reply))


async def tokenize(call: Call) -> Response:
    text = call.take("content", str, "")
    add_bos, special, with_pieces = (
        call.take(name, bool, False) for name in ("add_special", "parse_special", "with_pieces")
    )
    call.finish()
    tokenizer = call.model.tokenizer

    def with_piece(token: int) -> Json:
        piece = tokenizer._core.piece(token)
        try:
            return {"id": token, "piece": piece.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(piece)}

    def answer() -> Response:
        ids = tokenizer.encode(text, special=special, add_bos=add_bos)
        return as_json({"tokens": list(map(with_piece, ids)) if with_pieces else ids})

    return await asyncio.to_thread(answer)


async def detokenize(call: Call) -> Response:
    tokens: list[Any] = call.take("tokens", list, [])
    call.finish()
    return as_json({"content": await asyncio.to_thread(call.model.detokenize, tokens)})
