"""OpenAI's route for embeddings."""

import asyncio
import base64
from typing import Any

from starlette.responses import Response

from .._generate.embedding import tokenize
from ._call import Call
from ._responses import as_json

MAX_TEXTS = 2048


async def embeddings(call: Call) -> Response:
    given = call.require("input")
    is_many = isinstance(given, list) and not any(type(each) is int for each in given)
    texts = given if is_many else [given]
    if not 1 <= len(texts) <= MAX_TEXTS:
        raise ValueError(f"input has {len(texts)} texts, but must have from 1 to {MAX_TEXTS}")
    if (encoding := call.take("encoding_format", str, "float")) not in ("float", "base64"):
        raise ValueError('encoding_format must be "float" or "base64"')
    options: Any = {name: call.take_any(name) for name in ("dimensions", "pooling")}
    call.finish()
    tokens = await asyncio.to_thread(tokenize, call.model._loaded, texts)
    vectors = await call.model.embed(tokens, timeout=call.limits.seconds, **options)

    def encode(vector: Any) -> object:
        return vector.tolist() if encoding == "float" else base64.b64encode(vector).decode()

    def answer() -> Response:
        data = [
            {"object": "embedding", "index": index, "embedding": encode(vector)}
            for index, vector in enumerate(vectors)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, tokens)))
        return as_json({"object": "list", "data": data, "model": call.service.name, "usage": usage})

    return await asyncio.to_thread(answer)
