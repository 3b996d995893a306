"""The memory and the load time of a first worker and of a second, with `mmap` and without."""

import argparse
import multiprocessing
import os
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from models import PEERS, gguf_file
from process import memory
from rushlight import Model


def work(source: Path, mmap: bool, pipe: Connection) -> None:
    start = time.perf_counter()
    model = Model.load(source, mmap=mmap, drafting=False)
    loading = time.perf_counter() - start
    model.generate(list(range(1000, 1256)), max_tokens=16, ignore_eos=True)
    pipe.send(loading)
    pipe.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="V2Lite-Q4_K_M")
    source = gguf_file(parser.parse_args().model)
    print(
        f"{source.name}, {source.stat().st_size / 1e6:.0f} MB\n\n"
        "| `mmap` | one worker, MB | two, MB | first load, s | second load, s |\n"
        "| --- | --- | --- | --- | --- |"
    )
    context = multiprocessing.get_context("spawn")
    for mmap in (False, True):
        workers, totals, loads = [], [], []
        for _ in range(2):
            ours, theirs = context.Pipe()
            workers.append((context.Process(target=work, args=(source, mmap, theirs)), ours))
            workers[-1][0].start()
            loads.append(f"{ours.recv():.2f}")
            # A shared page counts for each process in proportion.
            totals.append(sum(memory("Pss", f"/proc/{w.pid}/smaps_rollup") for w, _ in workers))
        for worker, pipe in workers:
            pipe.send(None)
            worker.join()
        sizes = " | ".join(f"{total / 1e6:.0f}" for total in totals)
        print(f"| {mmap} | {sizes} | {' | '.join(loads)} |")


if __name__ == "__main__":
    # The first load with `mmap` has to find no packed weights.
    with tempfile.TemporaryDirectory(dir=PEERS) as os.environ["RUSHLIGHT_CACHE"]:
        main()
