"""Time per output token when documents are extracted into JSON Schemas, beside llama-cpp-python.

The documents are made up, and were written by a language model.
"""

import argparse
import asyncio
import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from llama_cpp import Llama, LlamaGrammar

from models import gguf_file
from rushlight import AsyncModel

MAX_TOKENS = 160
# Seconds from the call to the first token and from there to the end, and the tokens.
Figures = tuple[float, float, int]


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


async def ours(model: AsyncModel, prompt: list[int], schema: dict[str, Any]) -> Figures:
    salt, start = os.urandom(8).hex(), time.perf_counter()
    stream = model.stream(
        prompt, response_format=schema, temperature=0, max_tokens=MAX_TOKENS, cache_salt=salt
    )
    times = [time.perf_counter() async for _ in stream]
    return times[0] - start, time.perf_counter() - times[0], len(times)


def theirs(model: Llama, prompt: list[int], schema: dict[str, Any]) -> Figures:
    model.reset()
    start = time.perf_counter()
    grammar = LlamaGrammar.from_json_schema(json.dumps(schema), verbose=False)
    times: list[float] = []
    for token in model.generate(prompt, temp=0, grammar=grammar):
        if token == model.token_eos() or len(times) == MAX_TOKENS:
            break
        times.append(time.perf_counter())
    return times[0] - start, time.perf_counter() - times[0], len(times)


def compare(name: str, runner: asyncio.Runner) -> None:
    path, threads = gguf_file(name), len(os.sched_getaffinity(0))
    drafted, plain = (runner.run(AsyncModel.load(path, drafting=on)) for on in (True, False))
    load = partial(Llama, str(path), n_threads=threads, n_threads_batch=threads, verbose=False)
    engines: list[Callable[..., Figures]] = [
        lambda *task: runner.run(ours(drafted, *task)),
        lambda *task: runner.run(ours(plain, *task)),
        *(partial(theirs, load(flash_attn=flash)) for flash in (False, True)),
    ]
    results: list[list[Figures]] = [[] for _ in engines]
    for turn, (ask, schema) in enumerate([tasks()[-1], *tasks()]):
        for index in range(turn, turn + len(engines)):
            figures = engines[index % len(engines)](drafted.tokenize(ask), schema)
            # The first turn warms up.
            results[index % len(engines)] += [figures] * (turn > 0)
            time.sleep(0.05)
    for work, share in (("end to end", 1), ("after the first token", 0)):
        on, off, *peers = ([1e3 * (share * a + b) / n for a, b, n in runs] for runs in results)
        peer = min(peers, key=median)
        ratios = [b / a for a, b in zip(on, peer, strict=True)]
        print(
            f"| {name} | {work} | {median(on):.1f} | {median(off):.1f} | {median(peer):.1f} "
            f"| {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["135M-Q8_0", "360M-Q4_0"])
    print(
        "| model | ms per token | Rushlight | without drafting | llama.cpp | ratio (range) |\n"
        "| --- | --- | --- | --- | --- | --- |"
    )
    with asyncio.Runner() as runner:
        for name in parser.parse_args().models:
            compare(name, runner)


if __name__ == "__main__":
    main()
