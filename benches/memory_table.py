"""Prints the table of models and their memory in docs/memory.md. It downloads nothing.

Each model is written as a sparse GGUF file, with a real header and no weights, and `rushlight
inspect` says what that file needs. To learn which format a recipe gives each tensor, `convert`
quantizes a narrow model with the same layers.
"""

import contextlib
import io
import json
import math
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

import rushlight
from published_shapes import MODELS, Decoder, Gemma4, Qwen35
from rushlight import Quantization, _cli

RECIPES: tuple[Quantization, ...] = ("q8_0", "q4_k_m")
CONTEXTS = (4096, 32_768)
# A recipe looks at a matrix's role and layer, and at whether blocks of this size divide its rows.
LARGEST_BLOCK = 256
# RoPE's divisors can't be 0, and an output matrix that equals the embeddings is taken as tied.
NOT_ZERO = {"rope_freqs.weight", "output.weight"}
HEADER = (
    "| model | parameters | weights, 16-bit | weights, `q8_0` | weights, `q4_k_m` "
    "| KV, 4,096 tokens | KV, 32,768 tokens |\n"
    "| --- | --- | --- | --- | --- | --- | --- |"
)


def write_sparse(path: Path, model: Decoder, formats: Mapping[str, str] | None = None) -> Path:
    """Writes a file whose tensors are zeros. Without `formats`, its matrices are F16."""
    writer = gguf.GGUFWriter(path, model.architecture)
    for key, value in model.settings().items():
        name = f"{model.architecture}.{key}"
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<0x{byte:02X}>" for byte in range(256)])
    size, offsets = 0, {}
    for name, shape in model.tensors().items():
        is_matrix = len(shape) > 1 and "conv1d" not in name and "gate_inp" not in name
        usual = "F16" if is_matrix else "F32"
        kind = gguf.GGMLQuantizationType[formats[name] if formats else usual]
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        stored = math.prod(shape) // block_weights * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), stored, kind)
        offsets[name] = size
        size += gguf.GGUFWriter.ggml_pad(stored, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        start = gguf.GGUFWriter.ggml_pad(path.stat().st_size, writer.data_alignment)
        file.truncate(start + size)
        for name in NOT_ZERO & offsets.keys():
            file.seek(start + offsets[name])
            file.write(np.ones(model.tensors()[name][-1], np.float32).tobytes())
    return path


def inspect(path: Path, context: int = CONTEXTS[0]) -> Any:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        _cli.main(["inspect", str(path), "--json", "--context-length", str(context)])
    report = json.loads(printed.getvalue())
    if not report["supported"]:
        raise RuntimeError(report["problem"])
    return report


def narrowed(model: Decoder) -> Decoder:
    """Returns a small model whose rows leave the same remainders in blocks as those of `model`."""

    def narrow(width: int) -> int:
        return width and (width % LARGEST_BLOCK or LARGEST_BLOCK)

    if isinstance(model, Qwen35):
        model = replace(model, key_heads=1, value_heads=2)
    if isinstance(model, Gemma4):
        model = replace(model, full_kv_heads=min(model.full_kv_heads, 1))
    return replace(
        model,
        hidden=narrow(model.hidden),
        inner=narrow(model.inner),
        heads=narrow(model.heads * model.head_size) // model.head_size,
        kv_heads=1,
        vocabulary=256,
        experts=min(model.experts, 2),
        expert_inner=narrow(model.expert_inner),
    )


def weight_bytes(model: Decoder, recipe: Quantization, folder: Path) -> int:
    """Returns the bytes of weights that a load with this recipe keeps in memory."""
    source, target = write_sparse(folder / "narrow.gguf", narrowed(model)), folder / "target.gguf"
    rushlight.convert(source, target, quantize=recipe, progress=False)
    formats = {tensor["name"]: tensor["format"] for tensor in inspect(target)["tensors"]}
    return int(
        inspect(write_sparse(folder / "quantized.gguf", model, formats))["memory"]["weights"]
    )


def row(name: str, folder: Path) -> str:
    model = MODELS[name]
    path = write_sparse(folder / "whole.gguf", model)
    whole = inspect(path)
    weights = [whole["memory"]["weights"], *(weight_bytes(model, it, folder) for it in RECIPES)]
    cells = [f"`{name}`", f"{whole['parameters'] / 1e9:.2f} B", *map(gibibytes, weights)]
    for context in CONTEXTS:
        fits = context <= model.context
        cells.append(gibibytes(inspect(path, context)["memory"]["kv"]) if fits else "too long")
    return f"| {' | '.join(cells)} |"


def gibibytes(size: int) -> str:
    return f"{size / 2**30:.2f}"


if __name__ == "__main__":
    print(HEADER)
    with tempfile.TemporaryDirectory() as temporary:
        for model_name in MODELS:
            print(row(model_name, Path(temporary)), flush=True)
