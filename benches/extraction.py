"""Time per output token when documents are extracted into JSON Schemas, beside llama-cpp-python.

The documents are made up, and were written by a language model.
"""

import asyncio
import json
import os
import time
from collections.abc import Callable
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from llama_cpp import Llama, LlamaGrammar

from rushlight import AsyncModel

MAX_TOKENS = 160


def tasks() -> list[tuple[list[dict[str, str]], dict[str, Any]]]:
    def kind(name: str) -> dict[str, Any]:
        strings = {"type": "array", "items": {"type": "string"}, "maxItems": 6}
        return strings if name == "strings" else {"type": name}

    found = []
    for document in json.loads(Path(__file__).with_name("documents.json").read_text()):
        fields = {name: kind(type_name) for name, type_name in document["fields"].items()}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        ask = [{"role": "user", "content": f"{document['text']}\n\nExtract the facts as JSON."}]
        found.append((ask, schema | {"additionalProperties": False}))
    return found


async def ours(model: AsyncModel, prompt: list[int], schema: dict[str, Any]) -> int:
    reply = await model.generate(
        prompt,
        response_format=schema,
        temperature=0,
        max_tokens=MAX_TOKENS,
        cache_salt=os.urandom(8).hex(),
    )
    return len(reply.tokens)


def theirs(model: Llama, prompt: list[int], schema: dict[str, Any]) -> int:
    model.reset()
    grammar = LlamaGrammar.from_json_schema(json.dumps(schema), verbose=False)
    tokens = islice(model.generate(prompt, temp=0, grammar=grammar), MAX_TOKENS)
    return len(list(takewhile(lambda token: token != model.token_eos(), tokens)))


def measure(path: Path, threads: int) -> tuple[list[float], list[list[float]]]:
    """Milliseconds per token for each document: Rushlight's, and llama.cpp's at each setting."""
    load = partial(Llama, str(path), n_threads=threads, n_threads_batch=threads, verbose=False)
    with asyncio.Runner() as runner, runner.run(AsyncModel.load(path, threads=threads)) as model:
        engines: list[Callable[..., int]] = [
            lambda *task: runner.run(ours(model, *task)),
            *(partial(theirs, load(flash_attn=flash)) for flash in (False, True)),
        ]
        results: list[list[float]] = [[] for _ in engines]
        for turn, (ask, schema) in enumerate([tasks()[-1], *tasks()]):
            for index in (at % len(engines) for at in range(turn, turn + len(engines))):
                prompt, start = model.tokenize(ask), time.perf_counter()
                tokens = engines[index](prompt, schema)
                results[index].append(1e3 * (time.perf_counter() - start) / tokens)
                time.sleep(0.05)
    # The first turn warms up.
    return results[0][1:], [turns[1:] for turns in results[1:]]
