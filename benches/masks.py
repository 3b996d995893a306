"""Compile and mask times on MaskBench's schemas, beside llguidance and GLRMask.

Each engine has a process of its own with empty caches, and they take turns at each schema, once.
"""

import argparse
import gzip
import json
import multiprocessing
import os
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from llama_models.llama3.tokenizer import Tokenizer

from mask_engines import ENGINES, Compile, Mask

# Instances as token ids, each with whether it is valid.
Instances = list[tuple[list[int], bool]]


@dataclass
class Result:
    compile: float | None = None
    masks: list[float] = field(default_factory=list)
    """For each token, the seconds to fill its mask and accept it."""
    passed: bool = False
    invalid_accepted: bool = False


def measure(compile_schema: Compile, mask: Mask, schema: str, instances: Instances) -> Result:
    begun = perf_counter()
    try:
        start = compile_schema(schema)
    except Exception:
        return Result()
    result = Result(compile=perf_counter() - begun, passed=True)
    for tokens, valid in instances:
        run, accepted = start(), True
        fill, accept = run.fill, run.accept
        for token in tokens:
            begun = perf_counter()
            fill()
            accepted = bool(mask.item(token >> 5) >> (token & 31) & 1 and accept(token))
            result.masks.append(perf_counter() - begun)
            if not accepted:
                break
        accepted = accepted and run.is_complete()
        result.passed &= accepted == valid
        result.invalid_accepted |= accepted and not valid
    return result


def serve(name: str, pipe: Connection) -> None:
    tokenizer = Tokenizer.get_instance()
    mask = np.zeros((tokenizer.n_words + 31) // 32, np.int32)
    compile_schema = ENGINES[name](tokenizer, mask)
    pipe.send(None)
    with suppress(EOFError):
        while True:
            pipe.send(measure(compile_schema, mask, *pipe.recv()))


class Contender:
    """An engine's process. If it dies or takes too long, the schema fails and it starts anew."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.results: list[Result] = []
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(self.name, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def run(self, schema: str, instances: Instances, timeout: float) -> None:
        self._pipe.send((schema, instances))
        try:
            if self._pipe.poll(timeout):
                return self.results.append(self._pipe.recv())
        except EOFError:
            pass
        self._process.kill()
        self.results.append(Result())
        self._start()


def figures(results: list[Result]) -> list[float]:
    compiles = np.array([result.compile for result in results]) * 1e6
    masks = np.concatenate([result.masks for result in results]) * 1e6
    return [*np.percentile(compiles, [50, 99]), masks.mean(), *np.percentile(masks, [50, 99, 99.9])]


def report(ours: Contender, peers: list[Contender]) -> None:
    print("| engine | schemas passing | with an invalid instance accepted |\n| --- | --- | --- |")
    for contender in (ours, *peers):
        passed = [result.passed for result in contender.results]
        unsound = sum(result.invalid_accepted for result in contender.results)
        print(f"| {contender.name} | {sum(passed)} ({np.mean(passed):.1%}) | {unsound} |")
    for peer in peers or [ours]:
        pairs = zip(ours.results, peer.results, strict=True)
        both = [pair for pair in pairs if pair[0].passed and pair[1].passed]
        mine, theirs = (figures([pair[side] for pair in both]) for side in (0, 1))
        print(
            f"\n{len(both)} schemas that both pass, {sum(len(p[0].masks) for p in both)} masks\n\n"
            "| µs | compile p50 | compile p99 | mask mean | mask p50 | mask p99 | mask p99.9 |\n"
            "| --- | --- | --- | --- | --- | --- | --- |"
        )
        for name, row in ((ours.name, mine), (peer.name, theirs)):
            print(f"| {name} |", *(f"{value:,.{int(value < 100)}f} |" for value in row))
        print("| ratio |", *(f"{b / a:.2f}x |" for a, b in zip(mine, theirs, strict=True)))


def read(data: Path) -> list[Any]:
    """Entries of {schema, tests: [{valid, data}]}: gzipped lines, or a folder of lists of them."""
    if data.is_dir():
        files = sorted(data.glob("*.json"))
        return [entry for file in files for entry in json.loads(file.read_bytes())]
    return list(map(json.loads, gzip.decompress(data.read_bytes()).splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="MaskBench, or a folder of the test suite")
    parser.add_argument("--peers", nargs="*", default=list(ENGINES)[1:], choices=list(ENGINES)[1:])
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth schema")
    parser.add_argument("--timeout", type=float, default=10, help="seconds for each schema")
    args = parser.parse_args()

    os.environ["RAYON_NUM_THREADS"] = "1"
    encode = Tokenizer.get_instance().model.encode_ordinary
    contenders = [Contender(name) for name in ("Rushlight", *args.peers)]
    entries = read(args.data)[:: args.every]
    for index, entry in enumerate(entries):
        instances = [
            (encode(json.dumps(test["data"], ensure_ascii=False)), test["valid"])
            for test in entry.get("tests", ())
        ]
        first = index % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            contender.run(json.dumps(entry["schema"]), instances, args.timeout)
    print(f"{len(entries)} schemas, Llama 3's vocabulary, one thread\n")
    report(contenders[0], contenders[1:])


if __name__ == "__main__":
    main()
