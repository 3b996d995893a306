"""One engine in a process of its own, so that its memory and its threads are its own."""

import asyncio
import ctypes
import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from typing import Any, Literal

from process import memory

Prompt = list[int]
Ask = Callable[..., float]
"""Calls a method of an engine, given its name and arguments."""


@dataclass(frozen=True, slots=True)
class Setup:
    engine: Literal["rushlight", "llama_cpp", "openvino_genai"]
    path: str
    threads: int
    context: int
    """For each stream."""
    streams: int
    options: Mapping[str, Any]


class Rushlight:
    """Through the public async API, with default sampling and the text of every chunk."""

    def __init__(self, setup: Setup) -> None:
        from rushlight import AsyncModel

        self.run = asyncio.Runner().run
        options: Any = {"threads": setup.threads, "context_length": setup.context, **setup.options}
        self.model = self.run(AsyncModel.load(setup.path, **options))
        self.before = self.model._loaded.core.profile(), self.model.stats()

    def read(self, prompt: Prompt, stream: int) -> float:
        """Seconds until the first token. The start of the prompt may have been read before."""
        self.before = self.model._loaded.core.profile(), self.model.stats()
        start = time.perf_counter()
        self.run(self.model.generate(prompt, max_tokens=1, ignore_eos=True))
        return time.perf_counter() - start

    def decode(self, prompts: list[Prompt], steps: int) -> float:
        """Tokens per second after prompts that have been read, while all streams are running."""

        async def times(prompt: Prompt) -> list[float]:
            stream = self.model.stream(prompt, max_tokens=steps + 1, ignore_eos=True)
            return [time.perf_counter() async for _ in stream]

        async def together() -> list[list[float]]:
            return await asyncio.gather(*map(times, prompts))

        self.before = self.model._loaded.core.profile(), self.model.stats()
        streams = self.run(together())
        late = max(streams, key=lambda times: times[0])
        # Chunks come a step at a time, so one stream's are a clock for all.
        end = min(times[-1] for times in streams)
        shared = [moment for moment in late if moment <= end]
        return len(prompts) * (len(shared) - 1) / (shared[-1] - shared[0])

    def least_read(self) -> float:
        """The seconds of the last `read` if its multiply-adds ran at their instructions' peak."""
        from rushlight import _core

        info, work = self.model.info, self._since("multiply_adds")
        main = max(info.formats, key=info.formats.__getitem__)
        parts = {"attention": work.pop("attention"), main: sum(work.values())}
        return sum(n / _core.peak_rate(it, info.kernels, info.threads) for it, n in parts.items())

    def bytes_per_step(self) -> float:
        """The weights and cache that a step of the last `decode` had to read."""
        steps = self.model.stats().steps - self.before[1].steps
        return sum(self._since("bytes").values()) / steps

    def _since(self, total: str) -> dict[str, float]:
        now = self.model._loaded.core.profile()
        return {kind: cost[total] - self.before[0][kind][total] for kind, cost in now.items()}


class OpenVino:
    """OpenVINO GenAI with its default precision and prefix cache, from token ids and greedily."""

    def __init__(self, setup: Setup) -> None:
        import openvino_genai

        self.pipeline = openvino_genai.LLMPipeline(
            setup.path, "CPU", INFERENCE_NUM_THREADS=setup.threads
        )

    def read(self, prompt: Prompt, stream: int) -> float:
        return float(self._generate([prompt], 1).get_ttft().mean / 1e3)

    def decode(self, prompts: list[Prompt], steps: int) -> float:
        """Its time for a token is that of a step divided by the streams."""
        return float(1e3 / self._generate(prompts, steps + 1).get_tpot().mean)

    def _generate(self, prompts: list[Prompt], tokens: int) -> Any:
        import numpy as np
        import openvino_genai
        from openvino import Tensor

        ids = np.array(prompts, np.int64)
        inputs = openvino_genai.TokenizedInputs(Tensor(ids), Tensor(np.ones_like(ids)))
        config = openvino_genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
        return self.pipeline.generate(inputs, config).perf_metrics


class LlamaCpp:
    """Its forward passes alone, through its C interface: it isn't charged for sampling or text."""

    def __init__(self, setup: Setup) -> None:
        import llama_cpp

        self.c = c = llama_cpp
        self.silence = c.llama_log_callback(lambda *_: None)
        c.llama_log_set(self.silence, None)
        c.llama_backend_init()
        model = c.llama_model_load_from_file(setup.path.encode(), c.llama_model_default_params())
        options = c.llama_context_default_params()
        options.n_ctx, options.n_seq_max = setup.streams * setup.context, setup.streams
        options.n_threads = options.n_threads_batch = setup.threads
        options.flash_attn_type = int(setup.options["flash"])
        # As in llama.cpp's own programs, window layers don't keep every position.
        options.swa_full = False
        self.context = c.llama_init_from_model(model, options)
        self.batch = c.llama_batch_init(max(setup.context, setup.streams), 0, 1)
        self.cached: list[Prompt] = [[] for _ in range(setup.streams)]
        self.is_hybrid = c.llama_model_is_hybrid(model)
        self.checkpoints: dict[int, ctypes.Array[ctypes.c_uint8]] = {}

    def read(self, prompt: Prompt, stream: int) -> float:
        known = len(cached) if prompt[: len(cached := self.cached[stream])] == cached else 0
        self.cached[stream] = prompt
        self._cut(stream, known)
        last = len(prompt) - 1
        seconds = self._run([(prompt[at], at, stream, at == last) for at in range(known, last + 1)])
        if self.is_hybrid:
            self._checkpoint(stream)
        return seconds

    def decode(self, prompts: list[Prompt], steps: int) -> float:
        for stream, prompt in enumerate(prompts):
            self._cut(stream, len(prompt))
        seconds = sum(
            self._run([(p[step], len(p) + step, stream, True) for stream, p in enumerate(prompts)])
            for step in range(steps)
        )
        return len(prompts) * steps / seconds

    def _checkpoint(self, stream: int) -> None:
        """Saves the recurrent state, as llama.cpp's server does. This isn't timed."""
        c, recurrent_only = self.c, self.c.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        if stream not in self.checkpoints:
            size = c.llama_state_seq_get_size_ext(self.context, stream, recurrent_only)
            self.checkpoints[stream] = (ctypes.c_uint8 * size)()
        state = self.checkpoints[stream]
        if not c.llama_state_seq_get_data_ext(
            self.context, state, len(state), stream, recurrent_only
        ):
            raise RuntimeError("llama.cpp could not save a recurrent state")

    def _cut(self, stream: int, length: int) -> None:
        """Goes back to the start, or to the end of the prompt that was read last."""
        c = self.c
        if self.is_hybrid and length:
            state, recurrent_only = self.checkpoints[stream], c.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
            c.llama_state_seq_set_data_ext(self.context, state, len(state), stream, recurrent_only)
        if not c.llama_memory_seq_rm(c.llama_get_memory(self.context), stream, length, -1):
            raise RuntimeError(f"llama.cpp could not go back to position {length}")

    def _run(self, rows: list[tuple[int, int, int, bool]]) -> float:
        """Seconds for rows of a token, its position, its stream and whether it wants logits."""
        batch = self.batch
        batch.n_tokens = len(rows)
        for at, row in enumerate(rows):
            batch.token[at], batch.pos[at], batch.seq_id[at][0], batch.logits[at] = row
            batch.n_seq_id[at] = 1
        start = time.perf_counter()
        if status := self.c.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return time.perf_counter() - start


@contextmanager
def started(setups: Mapping[str, Setup]) -> Iterator[dict[str, Ask]]:
    """A process for each setup. Its first call must be `load`, which returns the seconds."""

    def ask(process: subprocess.Popen[str]) -> Ask:
        def call(*message: object) -> float:
            assert process.stdin is not None
            assert process.stdout is not None
            print(json.dumps(message), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        call("peak")  # Waits for its imports.
        return call

    with ExitStack() as stack:
        pipe, asks = subprocess.PIPE, {}
        for name, setup in setups.items():
            command = [sys.executable, __file__, json.dumps(asdict(setup))]
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            asks[name] = ask(stack.enter_context(process))
        yield asks


def main() -> None:
    setup = Setup(**json.loads(sys.argv[1]))
    # What an engine prints must not be taken for an answer.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    importlib.import_module(setup.engine)
    engines = {"rushlight": Rushlight, "llama_cpp": LlamaCpp, "openvino_genai": OpenVino}
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        if method == "load":
            start = time.perf_counter()
            engine = engines[setup.engine](setup)
            figure = time.perf_counter() - start
        elif method == "peak":
            # Mapped pages count. `getrusage` would not do: its peak survives `exec`.
            figure = memory("VmHWM")
        else:
            figure = getattr(engine, method)(*arguments)
        print(figure, file=answers, flush=True)


if __name__ == "__main__":
    main()
