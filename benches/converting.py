"""What `convert` writes beside what llama.cpp's own tools do, both run by llama.cpp."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from accuracy import mean_kl, peer_logits, reference
from models import gguf_file, original
from rushlight import _core

_CONVERT = """
import re, sys, rushlight
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
before = peak()
rushlight.convert(sys.argv[1], sys.argv[2], quantize=sys.argv[3])
print(peak() - before)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ["F16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0"]
    parser.add_argument("kinds", nargs="*", default=kinds)
    parser.add_argument("--size", default="135M")
    args = parser.parse_args()

    folder = original(args.size)
    windows, expected = reference(folder)
    largest = max(tensor["bytes"] for tensor in _core.inspect(Path(folder))["tensors"])
    print(
        f"The largest tensor has {largest / 1e6:.0f} MB.\n\n"
        "| kind | KL | llama.cpp's | ratio | file, MB | llama.cpp's | peak memory, MB |\n"
        "| --- | --- | --- | --- | --- | --- | --- |"
    )
    for kind in args.kinds:
        with tempfile.TemporaryDirectory() as scratch:
            files = Path(scratch, "ours.gguf"), gguf_file(f"{args.size}-{kind}")
            peak = subprocess.check_output([sys.executable, "-c", _CONVERT, folder, files[0], kind])
            ours, theirs = (
                mean_kl(expected, [peer_logits(str(path), window, False) for window in windows])
                for path in files
            )
            sizes = " | ".join(f"{path.stat().st_size / 1e6:.0f}" for path in files)
        print(f"| {kind} | {ours:.2e} | {theirs:.2e} | {ours / theirs:.2f}x | {sizes} |", end=" ")
        print(f"{int(peak) / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
