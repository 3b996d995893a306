"""One engine in a process of its own, so that its memory and its threads are its own.

Each line of stdin is a prompt, as JSON. The answer is a line of figures.
"""

import asyncio
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

Figures = dict[str, float]
Run = Callable[[list[int]], Figures]


def rushlight(path: str, kernels: str, threads: int, steps: int, context: int) -> Run:
    """Through the public async API, with default sampling and the text of every chunk."""
    from rushlight import AsyncModel, Model

    runner = asyncio.Runner()
    # Like llama.cpp it gets the KV memory of one context, which leaves none to a prefix cache.
    with Model.load(path, context_length=context) as probe:
        kv_memory = -(-context // 32) * 32 * probe.info.kv_bytes_per_token
    del probe
    model = runner.run(
        AsyncModel.load(path, threads=threads, kernels=kernels, context_length=context, kv_memory=kv_memory)
    )

    async def run(prompt: list[int]) -> Figures:
        start = time.perf_counter()
        stream = model.stream(prompt, max_tokens=steps + 1, ignore_eos=True)
        times = [time.perf_counter() async for _ in stream]
        return {
            "prefill": len(prompt) / (times[0] - start),
            "decode": steps / (times[steps] - times[0]),
            "weights": model.info.weight_bytes,
            "kv_per_token": model.info.kv_bytes_per_token,
        }

    return lambda prompt: runner.run(run(prompt))


def llama_cpp(path: str, attention: str, threads: int, steps: int, context: int) -> Run:
    """Its forward passes alone: it isn't charged for sampling or text."""
    from llama_cpp import Llama

    model = Llama(
        path,
        n_ctx=context,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=attention == "flash",
        verbose=False,
    )

    def run(prompt: list[int]) -> Figures:
        model.reset()
        start = time.perf_counter()
        model.eval(prompt)
        middle = time.perf_counter()
        for step in range(steps):
            model.eval([prompt[step % len(prompt)]])
        end = time.perf_counter()
        return {"prefill": len(prompt) / (middle - start), "decode": steps / (end - middle)}

    return run


def peak_memory() -> int:
    """Mapped pages count. `getrusage` would not do: its peak survives `exec`."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def main() -> None:
    engine, path, variant, *numbers = sys.argv[1:]
    run = {"rushlight": rushlight, "llama.cpp": llama_cpp}[engine](
        path, variant, *map(int, numbers)
    )
    for line in sys.stdin:
        print(json.dumps({**run(json.loads(line)), "peak": peak_memory()}), flush=True)


if __name__ == "__main__":
    main()
