"""The memory of one worker and of two, and their speed, with `mmap` and without."""

import argparse
import multiprocessing
import time
from multiprocessing.connection import Connection
from pathlib import Path

from models import gguf_file
from process import memory
from rushlight import Model


def work(source: Path, mmap: bool, pipe: Connection) -> None:
    start = time.perf_counter()
    model = Model.load(source, mmap=mmap, drafting=False)
    loading = time.perf_counter() - start
    model.generate(list(range(1000, 1256)), max_tokens=1)
    timings = model.generate(list(range(2000, 2256)), max_tokens=65, ignore_eos=True).timings
    pipe.send((loading, 256 / timings.prefill, 64 / timings.decode))
    pipe.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="V2Lite-Q4_K_M")
    source = gguf_file(parser.parse_args().model)
    print(
        f"{source.name}, {source.stat().st_size / 1e6:.0f} MB\n\n"
        "| `mmap` | one worker, MB | two, MB | load, s | prefill, tokens/s | decode, tokens/s |\n"
        "| --- | --- | --- | --- | --- | --- |"
    )
    context = multiprocessing.get_context("spawn")
    for mmap in (False, True):
        workers, totals = [], []
        for _ in range(2):
            ours, theirs = context.Pipe()
            workers.append((context.Process(target=work, args=(source, mmap, theirs)), ours))
            workers[-1][0].start()
            loading, prefill, decode = ours.recv()
            # A shared page counts for each process in proportion.
            totals.append(sum(memory("Pss", f"/proc/{w.pid}/smaps_rollup") for w, _ in workers))
        for worker, pipe in workers:
            pipe.send(None)
            worker.join()
        sizes = " | ".join(f"{total / 1e6:.0f}" for total in totals)
        print(f"| {mmap} | {sizes} | {loading:.2f} | {prefill:.0f} | {decode:.1f} |")


if __name__ == "__main__":
    main()
