"""What is lost to crowded cores, and to drafting where it doesn't pay, turn about in one run."""

import argparse
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median, quantiles

from contender import Setup, started
from models import gguf_file
from rushlight import Model
from speed import STEPS, noise

TOPICS = ["the sea", "a lost key", "bread", "an old clock", "winter", "a red bicycle", "bees"]


def report(name: str, case: str, ratios: Sequence[float]) -> None:
    low, _, high = quantiles(ratios)
    print(f"| {name} | {case} | {median(ratios):.1%} ({low:.1%} to {high:.1%}) |", flush=True)


def crowding(name: str, rounds: int) -> None:
    cores = len(os.sched_getaffinity(0))
    usual = Setup("rushlight", str(gguf_file(name)), cores, 512, 1, {"drafting": False})
    setups = {"usual": usual, "second": usual, "doubled": replace(usual, threads=2 * cores)}
    with started(setups) as asks, ThreadPoolExecutor() as threads:

        def rate(workers: list[str], *message: object) -> float:
            start = time.perf_counter()
            list(threads.map(lambda worker: asks[worker](*message), workers))
            return len(workers) / (time.perf_counter() - start)

        for ask in asks.values():
            ask("load")
        cases = {"twice the threads": ["doubled"], "two workers": ["usual", "second"]}
        ratios: dict[str, list[float]] = {}
        for turn in range(rounds):
            for index, (case, workers) in enumerate(cases.items()):
                prompts = [noise(4 * turn + 2 * index + side, 128) for side in (0, 1)]
                works: dict[str, list[tuple[object, ...]]] = {
                    "prefill": [("read", prompt, 0) for prompt in prompts],
                    "decode": [("decode", [prompt], STEPS) for prompt in prompts],
                }
                for work, messages in works.items():
                    ratio = rate(workers, *messages[0]) / rate(["usual"], *messages[1])
                    ratios.setdefault(f"{case}, {work}", []).append(ratio)
    for case, turns in ratios.items():
        report(name, case, turns)


def drafting(name: str, rounds: int) -> None:
    """Stories at a high temperature, which hardly repeat themselves."""
    path, ratios = gguf_file(name), []
    with Model.load(path) as drafted, Model.load(path, drafting=False) as plain:
        for seed in range(6 * rounds):
            ask = [{"role": "user", "content": f"Tell a story about {TOPICS[seed % len(TOPICS)]}."}]
            seconds = {
                model: model.generate(
                    ask, max_tokens=48, ignore_eos=True, temperature=1.3, seed=seed
                ).timings.decode
                for model in (drafted, plain)[:: (-1) ** seed]
            }
            ratios.append(seconds[plain] / seconds[drafted])
        stats = drafted.stats()
    kept = f"{stats.accepted_tokens} of {stats.drafted_tokens} guesses kept"
    report(name, f"drafting, {kept} in {stats.generated_tokens:,} tokens", ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["135M-Q8_0"])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print("| model | case | speed, of the usual (quartiles) |\n| --- | --- | --- |")
    for name in args.models:
        crowding(name, args.rounds)
        drafting(name, args.rounds)


if __name__ == "__main__":
    main()
