"""Prefill and decoding in each vector-quantized format beside llama.cpp, turn about in one run.

The model has random weights in the shape of four of Llama-3.2-1B's layers, with a vocabulary of
32,000. Every matrix is in the format.
"""

import argparse
import ctypes
import math
import os
from dataclasses import replace
from pathlib import Path
from statistics import median

import gguf
import numpy as np
from numpy.typing import NDArray

import random_gguf
from contender import Setup, started
from models import LLAMA_CPP, PEERS
from rushlight import _core
from speed import ATTENTIONS, STEPS, Turns, asking, noise, take_turns

FORMATS = ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"]
LAYERS, HIDDEN, INNER, KV_WIDTH, VOCABULARY = 4, 2048, 8192, 512, 32_000
PROMPT, PREFILL_TURNS, DECODE_TURNS = 128, 7, 15
# Quantizing a whole model would take many minutes, so its matrices are drawn from this many blocks.
BLOCKS = 2048


def quantized_blocks(kind: gguf.GGMLQuantizationType) -> NDArray[np.uint8]:
    """Gaussian weights, through llama.cpp's quantizer with an even importance matrix."""
    from llama_cpp._ggml import libggml

    weights = random_gguf.DEVIATION * np.random.default_rng(0).standard_normal((BLOCKS, 256), "f4")
    blocks = np.zeros((BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    start_rows_columns = map(ctypes.c_int64, (0, *weights.shape))
    importance = random_gguf.filled(256)
    written = libggml.ggml_quantize_chunk(
        kind.value, weights.ctypes, blocks.ctypes, *start_rows_columns, importance.ctypes
    )
    if written != blocks.nbytes:
        raise RuntimeError(f"llama.cpp could not quantize to {kind.name}")
    return blocks


def model_file(name: str) -> Path:
    path = PEERS / "models" / f"4-layers-{name}.gguf"
    if path.exists():
        return path
    path.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(partial := path.with_suffix(".partial"), "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(4096)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, field in gguf.GGUFReader(
        LLAMA_CPP / "models/ggml-vocab-llama-spm.gguf"
    ).fields.items():
        if key.startswith("tokenizer.ggml."):
            writer.add_key_value(key, field.contents(), *field.types)

    layer = dict.fromkeys(["attn_q", "attn_output"], (HIDDEN, HIDDEN))
    layer |= dict.fromkeys(["attn_k", "attn_v"], (KV_WIDTH, HIDDEN))
    layer |= dict.fromkeys(["ffn_gate", "ffn_up"], (INNER, HIDDEN)) | {"ffn_down": (HIDDEN, INNER)}
    matrices = {f"blk.{i}.{part}": shape for i in range(LAYERS) for part, shape in layer.items()}
    kind, rng = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    blocks = quantized_blocks(kind)
    for tensor, shape in ({"token_embd": (VOCABULARY, HIDDEN)} | matrices).items():
        drawn = blocks[rng.integers(BLOCKS, size=math.prod(shape) // 256)]
        writer.add_tensor(f"{tensor}.weight", drawn.reshape(shape[0], -1), raw_dtype=kind)
    for norm in ["output", *(f"blk.{i}.{part}" for i in range(LAYERS) for part in ("attn", "ffn"))]:
        writer.add_tensor(f"{norm}_norm.weight", random_gguf.filled(HIDDEN))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.rename(path)


def cells(rates: Turns, kernels: list[str]) -> list[str]:
    """Of llama.cpp's two kinds of attention, that with the better median counts."""
    theirs = max((rates[name] for name in ATTENTIONS), key=median)
    found = [f"{median(theirs):,.0f}"]
    for name in kernels:
        ratios = [a / b for a, b in zip(rates[name], theirs, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        found.append(f"{median(rates[name]):,.0f}, {median(ratios):.2f}x ({spread})")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS, help="any that llama.cpp writes")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--kernels", nargs="+", default=_core.available_kernels()[:1])
    args = parser.parse_args()

    print(f"| tokens/s | format | llama.cpp | {' | '.join(args.kernels)} |")
    print("|" + " --- |" * (3 + len(args.kernels)))
    prompts = [noise(seed, PROMPT) for seed in range(PREFILL_TURNS)]
    for name in args.formats:
        base = Setup("rushlight", str(model_file(name)), args.threads, PROMPT + 2 * STEPS, 1, {})
        setups = {
            it: replace(base, options={"kernels": it, "drafting": False}) for it in args.kernels
        }
        for it in ATTENTIONS:
            setups[it] = replace(base, engine="llama_cpp", options={"flash": it == "flash"})
        with started(setups) as asks:
            take_turns(asks, [asking("load"), asking("read", noise(-1000, 16), 0)])
            seconds = take_turns(asks, (asking("read", prompt, 0) for prompt in prompts))
            decode = take_turns(asks, [asking("decode", prompts[-1:], STEPS)] * DECODE_TURNS)
        prefill = {it: [PROMPT / each for each in turns] for it, turns in seconds.items()}
        for work, rates in (("prefill", prefill), ("decode", decode)):
            print(f"| {work} | {name} | {' | '.join(cells(rates, args.kernels))} |", flush=True)


if __name__ == "__main__":
    main()
