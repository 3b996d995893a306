"""Speed and memory beside natively built llama.cpp and OpenVINO GenAI, turn about in one run."""

import argparse
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import extraction
from contender import Ask, Prompt, Setup, started
from models import TRAINED, gguf_file
from rows import HEADER, LLAMA_CPP, OPENVINO, Row, draw
from rushlight import Model, ModelInfo, _core

MODELS = ["135M-Q8_0", "360M-Q4_0", "1B-Q4_K_M", "V2Lite-Q4_K_M"]
MODELS += ["Qwen3.5-0.8B-Q4_K_M", "Gemma4-E2B-Q4_K_M", "360M-BF16"]
SHORT, DEEP, STEPS = 512, 4096, 16
STREAMS, STREAM_PROMPT = 8, 64
SHORT_TURNS, LOAD_TURNS = 9, 3
# Together they take about as long as a small model's turn of decoding.
BANDWIDTH_PASSES = 8
OURS, MAPPED, LIMIT = "Rushlight", "mapped", "limit"
ATTENTIONS = ["plain", "flash"]
RATE = "tokens/s"

Turns = dict[str, list[float]]
"""Each contender's figure for each turn."""
Call = Callable[[Ask], float]


def noise(seed: int, length: int) -> Prompt:
    return random.Random(seed).choices(range(1000, 30_000), k=length)


def take_turns(asks: dict[str, Ask], calls: Iterable[Call], limit: Call | None = None) -> Turns:
    """Makes each call of each contender in turn. `limit` is asked of ours, right after its call."""
    names = list(asks)
    turns: Turns = {}
    for turn, call in enumerate(calls):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            turns.setdefault(name, []).append(call(asks[name]))
            if limit and name == OURS:
                turns.setdefault(LIMIT, []).append(limit(asks[name]))
            time.sleep(0.1)  # Lets its threads stop spinning.
    return turns


def asking(*message: object) -> Call:
    return lambda ask: ask(*message)


@dataclass(frozen=True)
class Contest:
    """The works, for one model."""

    name: str
    info: ModelInfo
    args: argparse.Namespace

    @property
    def size(self) -> str:
        """The name without its quantization."""
        return self.name.rpartition("-")[0]

    @property
    def is_quantized(self) -> bool:
        """A BF16 model enters only for a short prompt, against the peers on its F16 file."""
        return not self.name.endswith("-BF16")

    def short(self) -> Iterator[Row]:
        prompts = [noise(seed, SHORT) for seed in range(self.args.rounds)]
        with self._loaded(SHORT) as asks:
            yield self._prefill(f"prefill {SHORT}", asks, prompts, 1.5 if self.is_quantized else 1)
            if self.is_quantized:
                yield self._decode(f"decode {SHORT} deep", asks, prompts[-1:])
                peaks = {name: [ask("peak") / 1e6] for name, ask in asks.items()}
                yield self._row("peak memory", "MB", peaks, 1)

    def deep(self) -> Iterator[Row]:
        """The prompt is read once, in turns of 512 tokens, and the range is over those."""
        prompt = noise(0, DEEP)
        with self._loaded(DEEP) as asks:
            starts = [prompt[:end] for end in range(SHORT, DEEP + 1, SHORT)]
            yield replace(self._prefill(f"prefill {DEEP:,}", asks, starts, 1.25), is_one_run=True)
            yield self._decode(f"decode {DEEP:,} deep", asks, [prompt])

    def streams(self) -> Iterator[Row]:
        prompts = [noise(seed, STREAM_PROMPT) for seed in range(STREAMS)]
        with self._loaded(STREAM_PROMPT, STREAMS) as asks:
            take_turns(asks, (asking("read", prompt, n) for n, prompt in enumerate(prompts)))
            row = self._decode(f"decode {STREAMS} streams", asks, prompts)
            yield replace(row, target=2.5, target_share=0)

    def mapped(self) -> Iterator[Row]:
        """`mmap=True` against our own decoding without it."""
        ours, prompt = self._setups(SHORT, 1)[OURS], noise(0, SHORT)
        mapped = replace(ours, options={**ours.options, "mmap": True})
        with started({OURS: ours, MAPPED: mapped}) as asks:
            take_turns(asks, [asking("load"), asking("read", prompt, 0)])
            turns = take_turns(asks, [asking("decode", [prompt], STEPS)] * SHORT_TURNS)
        yield Row("decode with mmap", self.name, RATE, turns.pop(MAPPED), turns, 0.95)

    def load(self) -> Iterator[Row]:
        """In a new process that has done its imports, with a prompt of 16 tokens."""
        setups = self._setups(SHORT, 1)
        seconds: Turns = {name: [] for name in setups}
        for _ in range(LOAD_TURNS):
            for name, setup in setups.items():
                with started({name: setup}) as asks:
                    seconds[name].append(asks[name]("load") + asks[name]("read", noise(0, 16), 0))
        yield self._row("load to first token", "s", seconds, 1)

    def extraction(self) -> Iterator[Row]:
        if self.size in TRAINED:
            ours, peers = extraction.measure(gguf_file(self.name), self.args.threads)
            turns = {OURS: ours, **dict(zip(ATTENTIONS, peers, strict=True))}
            yield self._row("extraction to JSON", "ms a token", turns, 3)

    def _prefill(
        self, work: str, asks: dict[str, Ask], prompts: list[Prompt], target: float
    ) -> Row:
        """Each prompt has 512 tokens that haven't been read."""
        seconds = take_turns(asks, (asking("read", it, 0) for it in prompts), asking("least_read"))
        rates = {name: [SHORT / each for each in turns] for name, turns in seconds.items()}
        return self._row(work, RATE, rates, target)

    def _decode(self, work: str, asks: dict[str, Ask], prompts: list[Prompt]) -> Row:
        def limit(ask: Ask) -> float:
            """Measured in this process, or its buffer would count as the contender's memory."""
            bandwidth = _core.read_bandwidth(self.args.threads, BANDWIDTH_PASSES)
            return len(prompts) * bandwidth / ask("bytes_per_step")

        turns = take_turns(asks, [asking("decode", prompts, STEPS)] * SHORT_TURNS, limit)
        return replace(self._row(work, RATE, turns, 1.25), target_share=0.8)

    def _row(self, work: str, unit: str, turns: Turns, target: float) -> Row:
        """Of llama.cpp's two kinds of attention, that with the better median counts."""
        best = max if unit.endswith("/s") else min
        turns[LLAMA_CPP] = best((turns.pop(name) for name in ATTENTIONS), key=median)
        ours, limits = turns.pop(OURS), turns.pop(LIMIT, [])
        return Row(work, self.name, unit, ours, turns, target, limits)

    def _setups(self, prompt: int, streams: int) -> dict[str, Setup]:
        """Ours and llama.cpp get the same memory for KV. OpenVINO takes what it needs."""
        context = prompt + 2 * STEPS
        # A recurrent model has its running state, and a checkpoint at the end of the prompt.
        states = 2 * sum(it.bytes for it in self.info.cache_groups if it.kind == "recurrent")
        kv_memory = streams * (context * self.info.kv_bytes_per_token + states)
        options = {"kernels": self.args.kernels, "kv_memory": kv_memory, "drafting": False}
        path, threads = str(gguf_file(self.name)), self.args.threads
        ours = Setup("rushlight", path, threads, context, streams, options)
        peer = replace(ours, path=str(gguf_file(self.name.replace("-BF16", "-F16"))))
        setups = {OURS: ours}
        for name in ATTENTIONS:
            setups[name] = replace(peer, engine="llama_cpp", options={"flash": name == "flash"})
        # Its GGUF reader knows none of the other models' architectures.
        if self.info.architecture == "llama":
            setups[OPENVINO] = replace(peer, engine="openvino_genai", options={})
        return setups

    @contextmanager
    def _loaded(self, prompt: int, streams: int = 1) -> Iterator[dict[str, Ask]]:
        with started(self._setups(prompt, streams)) as asks:
            take_turns(asks, [asking("load"), asking("read", noise(-1000, 16), 0)])
            yield asks


def main() -> None:
    works = ["short", "deep", "streams", "mapped", "load", "extraction"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"of {', '.join(MODELS)}")
    parser.add_argument("--works", nargs="+", choices=works, default=works, help="the rows")
    parser.add_argument("--rounds", type=int, default=5, help="of the short prefill")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--kernels", default=_core.available_kernels()[0])
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    args = parser.parse_args()

    contests = []
    for name in args.models:
        with Model.load(gguf_file(name)) as model:
            contests.append(Contest(name, model.info, args))
    print(f"{args.kernels} kernels, {args.threads} threads\n\n{HEADER}")
    rows = []
    for contest in contests:
        own = [work for work in args.works if contest.is_quantized or work == "short"]
        for row in (row for work in own for row in getattr(contest, work)()):
            print(row, flush=True)
            rows.append(row)
    if args.chart:
        draw([row for row in rows if row.unit != "MB" and LLAMA_CPP in row.others], args.chart)


if __name__ == "__main__":
    main()
