"""A chat model and an embedder at work in one process, each with a thread for every core.

Run it with `benches/run benches/several_models.py [TURNS]`. A model's share is its rate beside the
other over its rate alone, so the shares add up to 1 if nothing is lost.
"""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from rushlight import Model
from search_texts import passages

SECONDS = 2.0
PASSAGES = passages(8)
Work = Callable[[], object]


def load() -> tuple[Model, Model]:
    chat = Model.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0", drafting=False)
    return chat, Model.load("sentence-transformers/all-MiniLM-L6-v2", quantize="q8_0")


def durations(*works: Work) -> list[list[float]]:
    """Repeats each work on a thread of its own, all for the same time."""
    end = time.perf_counter() + SECONDS

    def repeat(work: Work) -> list[float]:
        times = []
        while (start := time.perf_counter()) < end:
            work()
            times.append(time.perf_counter() - start)
        return times

    with ThreadPoolExecutor() as threads:
        return list(threads.map(repeat, works))


def measure(chat: Model, embedder: Model) -> dict[str, float]:
    def decode() -> object:
        return chat.generate([1], max_tokens=16, ignore_eos=True)

    def index() -> object:
        return embedder.embed(PASSAGES)

    def prefill() -> object:
        return chat.generate([9] * 1000, max_tokens=1, cache_salt=str(time.perf_counter()))

    def query() -> object:
        time.sleep(0.02)
        return embedder.embed("when will my order arrive?")

    alone = [durations(work)[0] for work in (decode, index)]
    together = durations(decode, index)
    shares = [sum(a) / len(a) / (sum(b) / len(b)) for a, b in zip(alone, together, strict=True)]
    waits = [1000 * (seconds - 0.02) for seconds in durations(query, prefill)[0]]
    return {
        "decoding's share": shares[0],
        "embedding's share": shares[1],
        "both": sum(shares),
        "a query during a long prompt, median ms": median(waits),
        "the same, worst ms": max(waits),
    }


def main(turns: int) -> None:
    models = load()
    results = [measure(*models) for _ in range(turns)]
    print("| figure | median | range |\n| --- | --- | --- |")
    for figure in results[0]:
        values = [each[figure] for each in results]
        print(f"| {figure} | {median(values):.2f} | {min(values):.2f} to {max(values):.2f} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
