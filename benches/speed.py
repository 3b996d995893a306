"""Prefill, decode and memory beside natively built llama-cpp-python, turn about in one run."""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from contender import Figures
from models import gguf_file
from rushlight import Model, _core

MB = 1e6
MODELS = ["360M-Q8_0", "360M-Q4_0", "1B-Q4_K_M", "V2Lite-Q4_K_M", "V2Lite-Q2_K"]


def take_turns(name: str, kv_per_token: int, args: argparse.Namespace) -> dict[str, list[Figures]]:
    """Each contender's figures for each round. llama.cpp enters with both kinds of attention."""
    entries = {args.kernels: "rushlight", "flash": "llama.cpp", "plain": "llama.cpp"}
    context = args.prompt + args.steps + 1
    sizes = [str(size) for size in (args.threads, args.steps, context, kv_per_token)]
    script, path = str(Path(__file__).with_name("contender.py")), str(gguf_file(name))
    results: dict[str, list[Figures]] = {variant: [] for variant in entries}
    with ExitStack() as stack:
        processes = [
            (variant, stack.enter_context(_start([script, engine, path, variant, *sizes])))
            for variant, engine in entries.items()
        ]
        for seed in range(1 + args.rounds):
            prompt = random.Random(0 if args.decode_only else seed).choices(
                range(1000, 30_000), k=args.prompt
            )
            first = seed % len(processes)
            for variant, process in processes[first:] + processes[:first]:
                assert process.stdin is not None
                assert process.stdout is not None
                print(json.dumps(prompt), file=process.stdin, flush=True)
                results[variant].append(json.loads(process.stdout.readline()))
                time.sleep(0.2)  # Lets its threads stop spinning.
    # The first round warms up.
    return {variant: rounds[1:] for variant, rounds in results.items()}


def _start(arguments: list[str]) -> subprocess.Popen[str]:
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, *arguments], stdin=pipe, stdout=pipe, text=True)


def report(name: str, args: argparse.Namespace) -> None:
    with Model.load(gguf_file(name)) as model:
        info = model.info
    weights, kv_per_token = info.weight_bytes, info.kv_bytes_per_token
    peers = take_turns(name, kv_per_token, args)
    ours = peers.pop(args.kernels)
    bandwidth = _core.read_bandwidth(args.threads)

    for work in ["decode"] if args.decode_only else ["prefill", "decode"]:
        rates = [figures[work] for figures in ours]
        theirs = max(([figures[work] for figures in peer] for peer in peers.values()), key=median)
        ratios = [a / b for a, b in zip(rates, theirs, strict=True)]
        limit = bandwidth / (info.active_bytes + (args.prompt + args.steps / 2) * kv_per_token)
        print(
            f"| {name} | {work}, tokens/s | {median(rates):.1f} | {median(theirs):.1f} "
            f"| {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) |",
            f"{limit:.1f} at {bandwidth / 1e9:.1f} GB/s |" if work == "decode" else "|",
        )
    peak, their_peak = ours[-1]["peak"], min(peer[-1]["peak"] for peer in peers.values())
    budget = 1.2 * weights + (args.prompt + args.steps) * kv_per_token + 150 * MB
    print(
        f"| {name} | peak memory, MB | {peak / MB:.0f} | {their_peak / MB:.0f} "
        f"| {peak / their_peak:.2f}x | {budget / MB:.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--prompt", type=int, default=512, help="tokens to prefill")
    parser.add_argument("--steps", type=int, default=48, help="tokens to decode after them")
    parser.add_argument("--decode-only", action="store_true", help="read one prompt, once")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--kernels", default=_core.available_kernels()[0])
    args = parser.parse_args()

    for name in args.models:
        gguf_file(name)
    print(
        f"{args.kernels} kernels, {args.threads} threads, {args.prompt} + {args.steps} tokens, "
        f"medians of {args.rounds} rounds\n\n"
        "| model | measure | Rushlight | llama.cpp | ratio (range) | limit |\n"
        "| --- | --- | --- | --- | --- | --- |"
    )
    for name in args.models:
        report(name, args)


if __name__ == "__main__":
    main()
