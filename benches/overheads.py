"""What is lost to crowded cores, idle drafting, an adapter and guidance, turn about in one run."""

import argparse
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import gguf
import numpy as np

from contender import Setup, started
from models import gguf_file
from rushlight import Model, _core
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
    kept = f"{stats.accepted_tokens} of {stats.drafted_tokens} draft tokens accepted"
    report(name, f"drafting, {kept} in {stats.generated_tokens:,} tokens", ratios)


def random_adapter(model: Path, path: Path, rank: int) -> Path:
    """For every projection."""
    found = _core.inspect(model)
    writer, rng = gguf.GGUFWriter(path, found["architecture"]), np.random.default_rng(0)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for tensor in found["tensors"]:
        name, shape = tensor["name"], tensor["shape"]
        if name.startswith("blk.") and len(shape) == 2:
            for half, size in (("a", (rank, shape[1])), ("b", (shape[0], rank))):
                writer.add_tensor(
                    f"{name}.lora_{half}", 0.01 * rng.standard_normal(size, np.float32)
                )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def steering(name: str, rounds: int) -> None:
    path = gguf_file(name)
    with (
        tempfile.TemporaryDirectory() as folder,
        Model.load(path, drafting=False) as plain,
        Model.load(
            path, drafting=False, lora=random_adapter(path, Path(folder, "a"), 16)
        ) as adapted,
    ):
        cases: dict[str, tuple[Model, Any]] = {
            "plain": (plain, {}),
            "adapted": (adapted, {}),
            "guided": (plain, {"guidance_scale": 2}),
        }
        turns = [
            {
                case: model.generate(
                    noise(turn, 128), max_tokens=STEPS, ignore_eos=True, cache_salt=case, **options
                ).timings
                for case, (model, options) in list(cases.items())[:: (-1) ** turn]
            }
            for turn in range(3 * rounds)
        ]
    for label, case, work in [
        ("an adapter of rank 16, prefill", "adapted", "prefill"),
        ("an adapter of rank 16, decode", "adapted", "decode"),
        ("guidance, decode", "guided", "decode"),
    ]:
        report(name, label, [getattr(it["plain"], work) / getattr(it[case], work) for it in turns])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["135M-Q8_0"])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print("| model | case | speed, of the usual (quartiles) |\n| --- | --- | --- |")
    for name in args.models:
        crowding(name, args.rounds)
        drafting(name, args.rounds)
        steering(name, args.rounds)


if __name__ == "__main__":
    main()
