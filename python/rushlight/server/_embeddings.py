"""OpenAI's route for embeddings."""

import base64
from itertools import starmap
from typing import Any

from starlette.responses import Response

from .._generate.embedding import tokenize
from ._call import Call
from ._chat import unsupported
from ._responses import as_json_in_pieces, dump

MAX_TEXTS = 2048
# Each id is a Python int in a list.
TOKEN_BYTES = 40


async def embeddings(call: Call) -> Response:
    given = call.require("input")
    is_many = isinstance(given, list) and not any(type(each) is int for each in given[:1])
    texts = given if is_many else [given]
    if not 1 <= len(texts) <= MAX_TEXTS:
        raise ValueError(f"input has {len(texts)} texts, but must have from 1 to {MAX_TEXTS}")
    if (encoding := call.take("encoding_format", str, "float")) not in ("float", "base64"):
        raise ValueError('encoding_format must be "float" or "base64"')
    names = ("dimensions", "pooling", "prompt_name", "prompt")
    options: Any = {name: call.take_any(name) for name in names}
    options |= {"truncate": take_truncate(call), "request_id": call.request_id}
    # OpenAI's vectors have a length of 1, and its clients rely on that.
    options["normalize"] = call.take("normalize", bool, True)
    call.finish()
    # Each text repeats the prompt, so a small body could otherwise expand to gigabytes.
    prompt, limit = options["prompt"], call.limits.body_bytes
    if isinstance(prompt, str) and len(prompt) * len(texts) > limit:
        raise ValueError(f"the prompt, once for each text, is over the limit of {limit} characters")
    tokenized: Any = await call.off_loop(
        lambda: tokenize(call.model._loaded, texts, options), texts
    )
    tokens = [ids for ids, _ in tokenized.inputs]
    call.allowance.add(
        TOKEN_BYTES * sum(map(len, tokens)) + 4 * len(texts) * call.model.info.hidden_size
    )
    vectors = await call.model.embed(tokenized, timeout=call.limits.seconds, **options)

    def entry(index: int, vector: Any) -> str:
        encoded = vector.tolist() if encoding == "float" else base64.b64encode(vector).decode()
        return "," * (index > 0) + dump(
            {"object": "embedding", "index": index, "embedding": encoded}
        )

    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, tokens)))
    end = f'],"model":{dump(call.service.name)},"usage":{dump(usage)}}}'
    return as_json_in_pieces('{"object":"list","data":[', starmap(entry, enumerate(vectors)), end)


def take_truncate(call: Call) -> bool:
    """Takes whether a text that is too long may be cut, in Jina's and vLLM's spellings too."""
    call.give("truncate", call.take_any("truncation"))
    match call.take_any("truncate_prompt_tokens"):
        case None:
            pass
        case count if count in (-1, call.model.info.context_length):
            call.give("truncate", True)
        case _:
            raise unsupported("truncate_prompt_tokens is other than -1", "truncate_prompt_tokens")
    return call.take("truncate", bool, False)
