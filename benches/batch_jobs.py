"""A batch job through `generate_many`, against the same job with a hand-tuned concurrency.

A machine's speed drifts, so the rows are cut into pieces on which the two take turns. Each setting
of the concurrency runs every other piece, and is compared with `generate_many` on those pieces.
A chat arrives now and then, and times its first token.
It needs no peers: `python benches/batch_jobs.py`.
"""

import argparse
import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from statistics import median

from rushlight import AsyncModel, GenerateOptions, LoadOptions, Message

# The values of `max_concurrency` to try by hand, each with twice as many calls of `generate`.
SLOTS = [8, 16, 32, 64]
PIECES = 8
CHATS_IN_PIECE = 3
NAMES = ["Anna", "Ben", "Carl", "David", "Emma", "Frank", "Grace", "Henry", "Jack", "Kate"]
VERBS = ["lost", "ordered", "returned", "broke", "found", "sold", "wants", "cleaned"]
KINDS = ["red", "old", "new", "small", "heavy", "cheap", "wooden", "blue"]
THINGS = ["chair", "phone", "lamp", "bicycle", "clock", "table", "camera", "coat"]
OPTIONS: GenerateOptions = {"temperature": 0, "max_tokens": 5, "stop": [".", ",", "\n"]}

Job = Callable[[list[str], str], AsyncIterator[tuple[int, str]]]
"""Runs rows under a `cache_salt`, and yields the index and the text of each."""


@dataclass(frozen=True, slots=True)
class Run:
    seconds: float
    texts: dict[int, str]
    waits: list[float]
    """The chats' seconds to their first token."""


def make_rows(count: int) -> list[str]:
    """An instruction that all rows share, and six words of a row's own."""
    choice = random.Random(0).choice
    return [
        "Go on with this note from a shop's support desk.\n"
        f"{choice(NAMES)} {choice(VERBS)} the {choice(KINDS)} {choice(THINGS)}, so"
        for _ in range(count)
    ]


async def through_many(
    model: AsyncModel, rows: list[str], salt: str
) -> AsyncIterator[tuple[int, str]]:
    index = 0
    async for reply in model.generate_many(rows, **OPTIONS | {"cache_salt": salt}):
        yield index, reply.text
        index += 1


async def by_hand(
    model: AsyncModel, tasks: int, rows: list[str], salt: str
) -> AsyncIterator[tuple[int, str]]:
    limit = asyncio.Semaphore(tasks)

    async def one(index: int) -> tuple[int, str]:
        async with limit:
            reply = await model.generate(rows[index], **OPTIONS | {"cache_salt": salt})
        return index, reply.text

    for ended in asyncio.as_completed([asyncio.create_task(one(at)) for at in range(len(rows))]):
        yield await ended


async def chat(model: AsyncModel, delay: float = 0) -> float:
    """Returns the seconds to the first token of a chat, none of which is cached."""
    await asyncio.sleep(delay)
    messages: list[Message] = [{"role": "user", "content": "Where is my order?"}]
    begun = time.perf_counter()
    async with model.stream(messages, max_tokens=4, cache_salt=str(begun)) as stream:
        await anext(stream)
        seconds = time.perf_counter() - begun
        await stream.result()
    return seconds


async def full_step(model: AsyncModel, tokens: int) -> float:
    """Returns the seconds of a forward pass that uses up the token budget."""
    before = model.stats()
    await model.generate([100] * tokens, max_tokens=1, cache_salt=str(time.perf_counter()))
    after = model.stats()
    assert after.steps == before.steps + 1
    return after.prefill_seconds - before.prefill_seconds


async def run(model: AsyncModel, job: Job, rows: list[str]) -> Run:
    """A chat comes after each equal share of the rows, and at a random point of a step."""
    due = {len(rows) * (index + 1) // (CHATS_IN_PIECE + 1) for index in range(CHATS_IN_PIECE)}
    texts, waits, delays = {}, [], random.Random(rows[0])
    begun = time.perf_counter()
    async for index, text in job(rows, str(begun)):
        texts[index] = text
        if len(texts) in due:
            waits.append(asyncio.create_task(chat(model, delays.uniform(0, 0.3))))
    seconds = time.perf_counter() - begun
    return Run(seconds, texts, await asyncio.gather(*waits))


def rate(runs: Collection[Run]) -> float:
    return sum(len(it.texts) for it in runs) / sum(it.seconds for it in runs)


def table_row(name: str, runs: Collection[Run], share: str) -> str:
    waits = [1000 * seconds for it in runs for seconds in it.waits]
    return f"| {name} | {rate(runs):.1f} | {share} | {median(waits):,.0f} | {max(waits):,.0f} |"


async def main(args: argparse.Namespace) -> None:
    options: LoadOptions = {"quantize": args.quantize, "batch_tokens": args.batch_tokens}
    rows, many = make_rows(args.rows), list[Run]()
    tuned: dict[int, dict[int, Run]] = {slots: {} for slots in SLOTS}
    async with AsyncExitStack() as models:

        async def load(more: LoadOptions) -> AsyncModel:
            model = await AsyncModel.load(args.model, **options | more)
            await chat(await models.enter_async_context(model))
            return model

        model = await load({"max_concurrency": args.max_concurrency})
        others = {it: await load({"max_concurrency": it}) for it in SLOTS}
        idle = median([await chat(model) for _ in range(7)])
        step = median([await full_step(model, args.batch_tokens) for _ in range(5)])
        steps = model.stats().steps
        for index in range(PIECES):
            piece, (first, second) = rows[index::PIECES], SLOTS[index % 2 :: 2]
            for slots in (first, None, second) if index % 4 < 2 else (second, None, first):
                if slots is None:
                    many.append(await run(model, partial(through_many, model), piece))
                else:
                    job = partial(by_hand, others[slots], 2 * slots)
                    tuned[slots][index] = await run(others[slots], job, piece)
        mean_step = sum(it.seconds for it in many) / (model.stats().steps - steps)

    print("| job | rows/s | `generate_many`, of that | chat's first token, ms | at worst |")
    print("| --- | --- | --- | --- | --- |")
    shares = []
    for slots, runs in tuned.items():
        assert all(it.texts == many[index].texts for index, it in runs.items()), "answers differ"
        shares.append(rate([many[index] for index in runs]) / rate(runs.values()))
        print(table_row(f"{slots} slots, {2 * slots} tasks", runs.values(), f"{shares[-1]:.1%}"))
    print(table_row("`generate_many`", many, ""))
    print(f"\nthroughput: {min(shares):.1%} of the best, for a target of 95%", end="")
    print(" **missed**" * (min(shares) < 0.95))
    worst, limit = max(max(it.waits) for it in many), idle + 2 * step
    print(f"first token: {idle:.3f} s idle, and a full step is {step:.3f} s", end="")
    print(f", so the target is {limit:.3f} s" + " **missed**" * (worst > limit))
    print(f"the job's mean step: {mean_step:.3f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", default="q8_0")
    parser.add_argument("--batch-tokens", type=int, default=256)
    parser.add_argument("--max-concurrency", type=int, default=16, help="for generate_many")
    parser.add_argument("--rows", type=int, default=2000)
    asyncio.run(main(parser.parse_args()))
