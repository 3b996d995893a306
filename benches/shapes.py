"""F16 files with random weights, in the shapes of models that are too large to keep at hand."""

from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np

from shape_gemma4 import gemma4
from shape_qwen35 import qwen35

Shapes = Mapping[str, tuple[int, ...]]


def llama_1b(path: Path, vocabularies: Path) -> None:
    """Llama-3.2-1B."""
    hidden, inner, kv_width = 2048, 8192, 512
    writer = _writer(path, "llama", vocabularies / "ggml-vocab-llama-bpe.gguf", 16, inner)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_rope_freq_base(500_000.0)
    layer = {
        "attn_q": (hidden, hidden),
        "attn_k": (kv_width, hidden),
        "attn_v": (kv_width, hidden),
        **_feed_forward("", inner),
    }
    _finish(writer, {"token_embd": (128_256, hidden)}, [layer] * 16)


def deepseek_lite(path: Path, vocabularies: Path) -> None:
    """DeepSeek-V2-Lite, cut to its dense layer and three with experts."""
    hidden, heads, latent, plain, rotary, experts, inner = 2048, 16, 512, 128, 64, 64, 1408
    writer = _writer(path, "deepseek2", vocabularies / "ggml-vocab-deepseek-llm.gguf", 4, 10_944)
    for key, value in {
        "leading_dense_block_count": 1,
        "attention.head_count": heads,
        "attention.head_count_kv": 1,
        # llama.cpp wants this key of any model that hasn't V2-Lite's 27 layers.
        "attention.q_lora_rank": 0,
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rotary,
        "attention.value_length": latent,
        "attention.key_length_mla": plain + rotary,
        "attention.value_length_mla": plain,
        "rope.dimension_count": rotary,
        "rope.scaling.original_context_length": 4096,
        "expert_count": experts,
        "expert_used_count": 6,
        "expert_shared_count": 2,
        "expert_feed_forward_length": inner,
    }.items():
        writer.add_uint32(f"deepseek2.{key}", value)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(40.0)
    writer.add_rope_scaling_yarn_log_mul(0.0707)
    attention = {
        "attn_q": (heads * (plain + rotary), hidden),
        "attn_kv_a_mqa": (latent + rotary, hidden),
        "attn_kv_a_norm": (latent,),
        "attn_k_b": (heads, latent, plain),
        "attn_v_b": (heads, plain, latent),
    }
    routed = {name: (experts, *shape) for name, shape in _feed_forward("_exps", inner).items()}
    mixture = {"ffn_gate_inp": (experts, hidden), **routed, **_feed_forward("_shexp", 2 * inner)}
    layers: list[Shapes] = [{**attention, **_feed_forward("", 10_944)}, *[attention | mixture] * 3]
    _finish(writer, dict.fromkeys(["token_embd", "output"], (102_400, hidden)), layers)


def _feed_forward(suffix: str, inner: int) -> Shapes:
    shapes = {"gate": (inner, 2048), "up": (inner, 2048), "down": (2048, inner)}
    return {f"ffn_{name}{suffix}": shape for name, shape in shapes.items()}


def _writer(path: Path, family: str, vocabulary: Path, layers: int, inner: int) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, family)
    writer.add_block_count(layers)
    writer.add_context_length(131_072)
    writer.add_embedding_length(2048)
    writer.add_feed_forward_length(inner)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, field in gguf.GGUFReader(vocabulary).fields.items():
        if key.startswith("tokenizer.ggml."):
            writer.add_key_value(key, field.contents(), *field.types)
    return writer


def _finish(writer: gguf.GGUFWriter, outer: Shapes, layers: list[Shapes]) -> None:
    shapes = {**outer, "output_norm": (2048,)}
    for index, layer in enumerate(layers):
        own = {"attn_norm": (2048,), "ffn_norm": (2048,), "attn_output": (2048, 2048), **layer}
        shapes |= {f"blk.{index}.{name}": shape for name, shape in own.items()}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            weights = 0.02 * rng.standard_normal(shape, np.float32)
            writer.add_tensor(f"{name}.weight", weights.astype("f4" if "_inp" in name else "f2"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


SHAPES = {"1B": llama_1b, "V2Lite": deepseek_lite, "Qwen3.5-0.8B": qwen35, "Gemma4-E2B": gemma4}
