"""One engine in a process of its own, so that its memory and its threads are its own.

Each line of stdin is a prompt, as JSON. The answer is a line of figures.
"""

import asyncio
import json
import sys
import time
from collections.abc import Callable

from process import memory

Figures = dict[str, float]
Run = Callable[[list[int]], Figures]


def rushlight(
    path: str, kernels: str, threads: int, steps: int, context: int, kv_per_token: int
) -> Run:
    """Through the public async API, with default sampling and the text of every chunk."""
    from rushlight import AsyncModel

    runner = asyncio.Runner()
    # Like llama.cpp it gets the KV memory of one context, which leaves none to a prefix cache.
    kv_memory = -(-context // 32) * 32 * kv_per_token
    model = runner.run(
        AsyncModel.load(
            path,
            threads=threads,
            kernels=kernels,
            context_length=context,
            kv_memory=kv_memory,
            drafting=False,
        )
    )

    async def run(prompt: list[int]) -> Figures:
        start = time.perf_counter()
        stream = model.stream(prompt, max_tokens=steps + 1, ignore_eos=True)
        times = [time.perf_counter() async for _ in stream]
        return {
            "prefill": len(prompt) / (times[0] - start),
            "decode": steps / (times[steps] - times[0]),
        }

    return lambda prompt: runner.run(run(prompt))


def llama_cpp(path: str, attention: str, threads: int, steps: int, context: int, _: int) -> Run:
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
        # The same prompt again is still in its cache, as it is in Rushlight's.
        is_cached = model.n_tokens > 0 and model.input_ids[: len(prompt)].tolist() == prompt
        model.n_tokens = len(prompt) - 1 if is_cached else 0
        start = time.perf_counter()
        model.eval(prompt[model.n_tokens :])
        middle = time.perf_counter()
        for step in range(steps):
            model.eval([prompt[step % len(prompt)]])
        end = time.perf_counter()
        return {"prefill": len(prompt) / (middle - start), "decode": steps / (end - middle)}

    return run


def main() -> None:
    engine, path, variant, *numbers = sys.argv[1:]
    engines: dict[str, Callable[..., Run]] = {"rushlight": rushlight, "llama.cpp": llama_cpp}
    run = engines[engine](path, variant, *map(int, numbers))
    for line in sys.stdin:
        # Mapped pages count. `getrusage` would not do: its peak survives `exec`.
        print(json.dumps({**run(json.loads(line)), "peak": memory("VmHWM")}), flush=True)


if __name__ == "__main__":
    main()
