"""The GGUF files that both engines run, made once with llama.cpp's own converter and quantizer."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np

PEERS = Path(os.environ["RUSHLIGHT_PEERS"])
LLAMA_CPP = PEERS / "source/vendor/llama.cpp"
TRAINED = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
}


def original(size: str) -> str:
    patterns = ["*.json", "*.txt", "*.safetensors"]
    return huggingface_hub.snapshot_download(TRAINED[size], allow_patterns=patterns)


def gguf_file(name: str) -> Path:
    """The file for a name such as `360M-Q8_0`. `1B` has random weights in Llama-3.2-1B's shape."""
    path = PEERS / "models" / f"{name}.gguf"
    if path.exists():
        return path
    size, kind = name.split("-")
    partial = path.with_suffix(".partial")
    path.parent.mkdir(exist_ok=True)
    print(f"making {path.name}", file=sys.stderr)
    if kind != "F16":
        _quantize(gguf_file(f"{size}-F16"), partial, kind)
    elif size == "1B":
        _write_random(partial)
    else:
        command = [sys.executable, str(LLAMA_CPP / "convert_hf_to_gguf.py"), original(size)]
        subprocess.run([*command, "--outtype", "f16", "--outfile", partial], check=True)
    return partial.rename(path)


def _quantize(source: Path, target: Path, kind: str) -> None:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")


def _write_random(path: Path) -> None:
    layers, hidden, inner, heads, kv_heads, vocabulary = 16, 2048, 8192, 32, 8, 128_256
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(131_072)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(500_000.0)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, field in gguf.GGUFReader(
        LLAMA_CPP / "models/ggml-vocab-llama-bpe.gguf"
    ).fields.items():
        if key.startswith("tokenizer.ggml."):
            writer.add_key_value(key, field.contents(), *field.types)

    rng = np.random.default_rng(0)

    def add(name: str, *shape: int) -> None:
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            weights = 0.02 * rng.standard_normal(shape, np.float32)
            writer.add_tensor(f"{name}.weight", weights.astype(np.float16))

    add("token_embd", vocabulary, hidden)
    add("output_norm", hidden)
    kv_width = hidden // heads * kv_heads
    for layer in range(layers):
        for name, shape in {
            "attn_norm": [hidden],
            "attn_q": [hidden, hidden],
            "attn_k": [kv_width, hidden],
            "attn_v": [kv_width, hidden],
            "attn_output": [hidden, hidden],
            "ffn_norm": [hidden],
            "ffn_gate": [inner, hidden],
            "ffn_up": [inner, hidden],
            "ffn_down": [hidden, inner],
        }.items():
            add(f"blk.{layer}.{name}", *shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
