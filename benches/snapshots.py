"""The size of a snapshot and the cost of using one, beside llama.cpp's saved state."""

import argparse
import ctypes
import os
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import llama_cpp

from models import gguf_file
from process import memory
from rushlight import Model, Snapshot

Work = Callable[[], object]


def seconds(work: Work) -> float:
    start = perf_counter()
    result = work()
    elapsed = perf_counter() - start
    assert result != 0, "llama.cpp's call failed"
    return elapsed


def llama_cpp_loads(source: Path, prompt: list[int], path: Path) -> dict[str, Work]:
    """Its C calls for one sequence, with flash attention, whose layout is the quicker to load."""
    model = llama_cpp.Llama(str(source), n_ctx=len(prompt) + 96, flash_attn=True, verbose=False)
    print(f"| llama.cpp reads the prompt | {seconds(partial(model.eval, prompt)):.1f} s |")
    tokens, count = (llama_cpp.llama_token * len(prompt))(*prompt), ctypes.c_size_t()
    llama_cpp.llama_state_seq_save_file(model.ctx, bytes(path), 0, tokens, len(prompt))
    state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(model.ctx, 0))()
    llama_cpp.llama_state_seq_get_data(model.ctx, state, len(state), 0)
    return {
        "llama_state_seq_load_file": lambda: llama_cpp.llama_state_seq_load_file(
            model.ctx, bytes(path), 0, tokens, len(prompt), ctypes.byref(count)
        ),
        "llama_state_seq_set_data, from memory": lambda: llama_cpp.llama_state_seq_set_data(
            model.ctx, state, len(state), 0
        ),
    }


def compare_loads(ours: dict[str, Work], theirs: dict[str, Work], rounds: int) -> None:
    works = list((theirs | ours).items())
    times: dict[str, list[float]] = {name: [] for name, _ in works}
    for turn in range(rounds):
        for name, work in works[turn % len(works) :] + works[: turn % len(works)]:
            times[name].append(seconds(work))
    quickest = min((times[name] for name in theirs), key=median)
    for name, own in times.items():
        ratio = median(b / a for a, b in zip(own, quickest, strict=True))
        note = f", {ratio:.1f}x as fast as the quicker of those" if name in ours else ""
        print(f"| {name} | {median(own) * 1e3:.2f} ms{note} |")


def measure(source: Path, length: int, rounds: int, folder: Path) -> None:
    prompt, path = random.Random(0).choices(range(1000, 30_000), k=length), folder / "ours"
    with Model.load(source) as model:
        cold = seconds(partial(model.generate, [*prompt, 7], max_tokens=1))
        taking, snapshot = seconds(partial(model.prefill, prompt)), model.prefill(prompt)
        fingerprint = seconds(model.prefill([7]).to_bytes)
        saving = seconds(partial(snapshot.save, path))
        size, kv = path.stat().st_size, length * model.info.kv_bytes_per_token
    print(f"| file | {size / 1e6:.1f} MB, {size / kv - 1:.2%} more than the KV |")
    print(f"| taking it, and saving it with fsync | {taking * 1e3:.1f} ms, {saving * 1e3:.0f} ms |")

    with Model.load(source) as model:
        remembered = seconds(model.prefill([7]).to_bytes)
        print(f"| fingerprint | {fingerprint * 1e3:.0f} ms once, then {remembered * 1e3:.1f} ms |")

        def restore(salt: int, tokens: int = 1) -> object:
            loaded = Snapshot.load(path)
            reply = model.generate(
                [*prompt, 7],
                snapshot=loaded,
                max_tokens=tokens,
                ignore_eos=True,
                cache_salt=str(salt),
            )
            assert reply.usage.cached_tokens == length
            return loaded

        before = memory("RssAnon")
        held = restore(-1, tokens=16)
        grown = memory("RssAnon") - before
        del held
        print(f"| private memory to use it | {grown / 1e6:.1f} MB, {grown / size:.1%} of it |")
        warm = median(seconds(partial(restore, turn)) for turn in range(rounds))
        print(f"| first token, cold | {cold:.1f} s |")
        print(f"| first token, with a checked load | {warm * 1e3:.0f} ms |")

    ours: dict[str, Work] = {
        "Snapshot.load": partial(Snapshot.load, path),
        "Snapshot.load, verify=False": partial(Snapshot.load, path, verify=False),
    }
    compare_loads(ours, llama_cpp_loads(source, prompt, folder / "theirs"), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="135M-Q8_0")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    source = gguf_file(args.model)
    print(f"{args.model}, {args.tokens} tokens, medians of {args.rounds} rounds\n")
    print("| measure | figure |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RUSHLIGHT_CACHE"] = folder
        measure(source, args.tokens, args.rounds, Path(folder))


if __name__ == "__main__":
    main()
