"""A tiny Llama whose "Q4_K_M" file has some tensors in each vector-quantized format."""

from pathlib import Path

import gguf
import numpy as np

import tiny

GRID_FORMATS = ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"]
# Rows are whole blocks of 256 weights, and those of `ffn_down` are longer than a segment.
SIZES = {"hidden_size": 256, "intermediate_size": 1280, "num_hidden_layers": 2}
# The other matrices are Q4_K. A fused projection and a gate each have parts in different formats.
MIXTURE = {
    "token_embd.weight": "IQ2_S",
    "blk.0.attn_q.weight": "IQ2_XXS",
    "blk.0.attn_v.weight": "IQ3_S",
    "blk.0.ffn_gate.weight": "IQ2_XS",
    "blk.0.ffn_up.weight": "IQ3_XXS",
    "blk.0.ffn_down.weight": "IQ3_S",
    "blk.1.ffn_down.weight": "IQ2_S",
}


def write_mixed(path: Path, dequantized: bool = False) -> Path:
    """The blocks are random bytes. With `dequantized`, the file has the same weights in F32."""
    source, writer = tiny.Tiny(SIZES), gguf.GGUFWriter(path, "llama")
    tiny.add_metadata(writer, source._model_metadata() | source.tokenizer_metadata())
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    rng = np.random.RandomState(0)
    for name, values in source._gguf_tensors():
        if values.ndim == 1:
            writer.add_tensor(name, values)
            continue
        kind = gguf.GGMLQuantizationType[MIXTURE.get(name, "Q4_K")]
        rows, columns = values.shape
        stored = _blocks(kind, values.size // 256, columns**-0.5, rng).reshape(rows, -1)
        if dequantized:
            writer.add_tensor(name, gguf.quants.dequantize(stored, kind))
        else:
            writer.add_tensor(name, stored, raw_dtype=kind)
    tiny.finish(writer, path)
    return path


def _blocks(
    kind: gguf.GGMLQuantizationType, count: int, deviation: float, rng: np.random.RandomState
) -> np.ndarray:
    """Random blocks, whose weights have a mean near 0 and about this standard deviation."""
    blocks = rng.randint(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    # Q4_K has a second scale, for the mins.
    scales = np.float16([1, 7.5] if kind.name == "Q4_K" else [1])
    blocks[:, : scales.nbytes] = scales.view(np.uint8)
    factor = deviation / gguf.quants.dequantize(blocks, kind).std(dtype=np.float64)
    blocks[:, : scales.nbytes] = (scales * factor).astype(np.float16).view(np.uint8)
    return blocks
