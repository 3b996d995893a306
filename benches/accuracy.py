"""Mean KL divergence from transformers' float32 logits, beside llama.cpp's on the same file."""

import argparse
from pydoc_data.topics import topics

import numpy as np
import torch
from llama_cpp import Llama
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM

from models import gguf_file, original
from rushlight import Model, Quantization, Tokenizer

Logits = NDArray[np.float32]
WINDOW = 512
# Chapters of the Python reference: ordinary English and some code, at hand on every machine.
CHAPTERS = [
    "assignment",
    "debugger",
    "execmodel",
    "formatstrings",
    "function",
    "import",
    "try",
    "types",
]


def reference(folder: str) -> tuple[list[list[int]], list[Logits]]:
    """Windows of tokens, and transformers' logits for them."""
    tokenizer = Tokenizer.load(folder)
    windows = [tokenizer.encode(topics[chapter])[:WINDOW] for chapter in CHAPTERS]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return windows, [model(torch.tensor([window])).logits[0].numpy() for window in windows]


def mean_kl(expected: list[Logits], actual: list[Logits]) -> float:
    def window(p: Logits, q: Logits) -> float:
        log_p, log_q = (torch.from_numpy(x).double().log_softmax(-1) for x in (p, q))
        return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())

    return float(np.mean([window(p, q) for p, q in zip(expected, actual, strict=True)]))


def peer_logits(path: str, window: list[int], flash: bool) -> Logits:
    model = Llama(path, n_ctx=WINDOW, logits_all=True, flash_attn=flash, verbose=False)
    model.eval(window)
    return np.array(model.scores[: len(window)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["F16", "BF16", "Q8_0", "Q4_K_M", "Q4_0"])
    parser.add_argument("--size", default="135M")
    args = parser.parse_args()

    folder = original(args.size)
    windows, expected = reference(folder)

    def ours(source: str, quantize: Quantization | None = None) -> float:
        with Model.load(source, quantize=quantize) as model:
            return mean_kl(expected, [model.logits(window) for window in windows])

    print(
        f"{sum(map(len, windows))} positions\n\n"
        "| file | Rushlight | llama.cpp | ratio | Rushlight, with `quantize=` |\n"
        "| --- | --- | --- | --- | --- |"
    )
    for kind in args.kinds:
        path = str(gguf_file(f"{args.size}-{kind}"))
        theirs = min(
            mean_kl(expected, [peer_logits(path, window, flash) for window in windows])
            for flash in (False, True)
        )
        kl, own = ours(path), ours(folder, None if kind == "BF16" else kind)
        print(f"| {kind} | {kl:.2e} | {theirs:.2e} | {kl / theirs:.2f}x | {own:.2e} |", flush=True)


if __name__ == "__main__":
    main()
