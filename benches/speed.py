"""Speed and memory beside natively built llama-cpp-python, turn about in one run."""

import argparse
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import extraction
from contender import Ask, Prompt, Setup, started
from models import TRAINED, gguf_file
from rows import HEADER, Row, compare, draw
from rushlight import Model, ModelInfo, _core
from shapes import RECURRENT_BYTES

MODELS = ["135M-Q8_0", "360M-Q4_0", "1B-Q4_K_M", "V2Lite-Q4_K_M"]
MODELS += ["Qwen3.5-0.8B-Q4_K_M", "Gemma4-E2B-Q4_K_M"]
SHORT, DEEP, STEPS = 512, 4096, 16
STREAMS, STREAM_PROMPT = 8, 64
SHORT_TURNS = 9
OURS = "Rushlight"
RATE = "tokens/s"

Turns = dict[str, list[float]]
"""Each contender's figure for each turn."""


def noise(seed: int, length: int) -> Prompt:
    return random.Random(seed).choices(range(1000, 30_000), k=length)


def take_turns(asks: dict[str, Ask], calls: Iterable[Callable[[Ask], float]]) -> Turns:
    names = list(asks)
    turns: Turns = {name: [] for name in names}
    for turn, call in enumerate(calls):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            turns[name].append(call(asks[name]))
            time.sleep(0.1)  # Lets its threads stop spinning.
    return turns


def asking(*message: object) -> Callable[[Ask], float]:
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

    def short(self) -> Iterator[Row]:
        prompts = [noise(seed, SHORT) for seed in range(self.args.rounds)]
        with self._loaded(SHORT) as asks:
            seconds = take_turns(asks, (asking("read", prompt, 0) for prompt in prompts))
            rates = {name: [SHORT / each for each in turns] for name, turns in seconds.items()}
            yield self._row(f"prefill {SHORT}", RATE, rates, 1.5)
            yield self._decode(f"decode {SHORT} deep", asks, prompts[-1:], 1.25)
            peaks = {name: [ask("peak") / 1e6] for name, ask in asks.items()}
            yield self._row("peak memory", "MB", peaks, 1)

    def deep(self) -> Iterator[Row]:
        """The prompt is read once, in turns of 512 tokens, and the range is over those."""
        prompt, ends = noise(0, DEEP), range(SHORT, DEEP + 1, SHORT)
        with self._loaded(DEEP) as asks:
            seconds = take_turns(asks, (asking("read", prompt[:end], 0) for end in ends))
            ours, theirs = seconds.pop(OURS), min(seconds.values(), key=sum)
            pieces = compare(f"prefill {DEEP:,}", self.name, "s", ours, [theirs], 1.5)
            a, b = DEEP / sum(ours), DEEP / sum(theirs)
            yield replace(pieces, unit=RATE, ours=a, theirs=b, ratio=a / b)
            target = 2.5 if self.name.startswith("135M") else 2
            yield self._decode(f"decode {DEEP:,} deep", asks, [prompt], target)

    def streams(self) -> Iterator[Row]:
        prompts = [noise(seed, STREAM_PROMPT) for seed in range(STREAMS)]
        with self._loaded(STREAM_PROMPT, STREAMS) as asks:
            take_turns(asks, (asking("read", prompt, n) for n, prompt in enumerate(prompts)))
            yield self._decode(f"decode {STREAMS} streams", asks, prompts, 2)

    def load(self) -> Iterator[Row]:
        """In a new process that has done its imports, with a prompt of 16 tokens."""
        setups = self._setups(SHORT, 1)
        seconds: Turns = {name: [] for name in setups}
        for _ in range(SHORT_TURNS):
            for name, setup in setups.items():
                with started({name: setup}) as asks:
                    seconds[name].append(asks[name]("load") + asks[name]("read", noise(0, 16), 0))
        yield self._row("load to first token", "s", seconds, 1)

    def extraction(self) -> Iterator[Row]:
        if self.size in TRAINED:
            ours, peers = extraction.measure(gguf_file(self.name), self.args.threads)
            yield compare("extraction to JSON", self.name, "ms a token", ours, peers, 3)

    def _decode(self, work: str, asks: dict[str, Ask], prompts: list[Prompt], target: float) -> Row:
        turns = take_turns(asks, [asking("decode", prompts, STEPS)] * SHORT_TURNS)
        if len(prompts) > 1:
            return self._row(work, RATE, turns, target)
        kv = (len(prompts[0]) + STEPS / 2) * self.info.kv_bytes_per_token
        limit = _core.read_bandwidth(self.args.threads) / (self.info.active_bytes + kv)
        return replace(self._row(work, RATE, turns, target), limit=limit)

    def _row(self, work: str, unit: str, turns: Turns, target: float) -> Row:
        return compare(work, self.name, unit, turns.pop(OURS), turns.values(), target)

    def _setups(self, prompt: int, streams: int) -> dict[str, Setup]:
        """llama.cpp enters with both kinds of attention. All get the same memory for KV."""
        context = prompt + 2 * STEPS
        # A recurrent model has its running state, and a checkpoint at the end of the prompt.
        states = 2 * RECURRENT_BYTES.get(self.size, 0)
        kv_memory = streams * (context * self.info.kv_bytes_per_token + states)
        options = {"kernels": self.args.kernels, "kv_memory": kv_memory, "drafting": False}
        path, threads = str(gguf_file(self.name)), self.args.threads
        ours = Setup("rushlight", path, threads, context, streams, options)
        return {
            OURS: ours,
            "flash": replace(ours, engine="llama_cpp", options={"flash": True}),
            "plain": replace(ours, engine="llama_cpp", options={"flash": False}),
        }

    @contextmanager
    def _loaded(self, prompt: int, streams: int = 1) -> Iterator[dict[str, Ask]]:
        with started(self._setups(prompt, streams)) as asks:
            take_turns(asks, [asking("load"), asking("read", noise(-1000, 16), 0)])
            yield asks


def main() -> None:
    works = ["short", "deep", "streams", "load", "extraction"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"of {', '.join(MODELS)}")
    parser.add_argument("--works", nargs="+", choices=works, default=works, help="the rows")
    parser.add_argument("--rounds", type=int, default=3, help="of the short prefill")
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
        for row in (row for work in args.works for row in getattr(contest, work)()):
            print(row, flush=True)
            rows.append(row)
    if args.chart:
        draw([row for row in rows if row.unit != "MB"], args.chart)


if __name__ == "__main__":
    main()
