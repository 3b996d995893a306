"""Measure prefill and decode speed, beside the limit that memory bandwidth sets."""

import argparse
import asyncio
import json
import random
import statistics
import time

from .. import AsyncModel, _checks, _core
from . import profile, shared


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_loading(parser)
    add = parser.add_argument
    add("-p", "--prompt-tokens", "--n-prompt", type=int, default=512, metavar="N")
    add("-n", "--max-tokens", "--n-gen", type=int, default=64, metavar="N", help="to decode")
    add("--streams", type=int, default=1, metavar="N", help="requests at once")
    add("-r", "--repetitions", type=int, default=3, metavar="N")
    add("--profile", action="store_true", help="show the time of each kind of operation")
    add("--json", action="store_true", help="print the figures as JSON")


def execute(args: argparse.Namespace) -> None:
    for name in ("prompt_tokens", "max_tokens", "streams", "repetitions"):
        _checks.integer(f"--{name.replace('_', '-')}", getattr(args, name), low=1)
    asyncio.run(_bench(args))


async def _bench(args: argparse.Namespace) -> None:
    options = shared.load_options(args)
    options["max_concurrency"] = args.streams
    # Random prompts make a model repeat itself, which drafting would turn into false speed.
    options.setdefault("drafting", False)
    async with await AsyncModel.load(args.model, **options) as model:
        info = model.info
        if (needed := args.prompt_tokens + args.max_tokens + 1) > info.context_length:
            raise ValueError(f"this needs a context of {needed}, not {info.context_length}")
        if args.profile and info.device != "cpu":
            raise ValueError("--profile is for the CPU; a GPU doesn't wait for each operation")
        await model.generate([0], max_tokens=2)
        runs = [await _measure(model, args, seed) for seed in range(args.repetitions)]
        prompts = _prompts(model, args, 0)
        phases = await profile.measure(model, prompts, args.max_tokens) if args.profile else {}
    on_cpu = info.device == "cpu"
    bandwidth = (
        _core.read_bandwidth(info.threads) if on_cpu else _core.Device(info.device).bandwidth()
    )
    profiles = {name: profile.shares(phase, info, bandwidth) for name, phase in phases.items()}

    depth = args.prompt_tokens + args.max_tokens / 2
    step_bytes = info.active_bytes + args.streams * info.kv_bytes(int(depth))
    limit = args.streams * bandwidth / step_bytes
    prefill, decode = ([run[index] for run in runs] for index in (0, 1))
    if args.json:
        setup = {
            "device": info.device,
            "kernels": info.kernels,
            "threads": info.threads,
            "bandwidth": bandwidth,
        }
        figures = {"prefill": prefill, "decode": decode, "decode_limit": limit}
        print(json.dumps({**setup, **figures, **({"profile": profiles} if profiles else {})}))
        return
    place = f"{info.kernels} kernels, {info.threads} threads" if on_cpu else info.device
    print(f"{'+'.join(info.formats)}, {place}")
    for name, rates in (("prefill", prefill), ("decode", decode)):
        spread = f"{min(rates):.1f} to {max(rates):.1f}"
        print(f"{name:8}{statistics.median(rates):8.1f} tokens/s  ({spread})")
    print(f"{'limit':8}{limit:8.1f} tokens/s  (decode at {bandwidth / 1e9:.1f} GB/s)")
    for name, rows in profiles.items():
        profile.show(name, rows)


def _prompts(model: AsyncModel, args: argparse.Namespace, seed: int) -> list[list[int]]:
    rng, tokens = random.Random(seed), range(model.info.vocab_size)
    return [rng.choices(tokens, k=args.prompt_tokens) for _ in range(args.streams)]


async def _measure(model: AsyncModel, args: argparse.Namespace, seed: int) -> tuple[float, float]:
    """Returns the prefill and decode rates of one run, in tokens per second over all streams."""
    # A salt for each keeps the prefix cache out of the figures.
    streams = [
        model.stream(
            prompt, max_tokens=args.max_tokens + 1, ignore_eos=True, cache_salt=f"{seed} {n}"
        )
        for n, prompt in enumerate(_prompts(model, args, seed))
    ]
    start = time.perf_counter()
    await asyncio.gather(*(anext(stream) for stream in streams))
    middle, before = time.perf_counter(), model.stats().generated_tokens
    await asyncio.gather(*(stream.result() for stream in streams))
    end, after = time.perf_counter(), model.stats().generated_tokens
    return args.streams * args.prompt_tokens / (middle - start), (after - before) / (end - middle)
