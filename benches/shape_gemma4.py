"""Gemma 4 E2B with random weights, laid out as llama.cpp's converter lays it out."""

from pathlib import Path
from typing import Any

import numpy as np

import random_gguf
from random_gguf import Tensor, filled

LAYERS, SHARED_LAYERS, HIDDEN, INNER, PER_LAYER, VOCABULARY = 35, 20, 1536, 6144, 256, 262_144
HEADS, WINDOW_HEAD_SIZE, FULL_HEAD_SIZE = 8, 256, 512
HAS_WINDOW = [(layer + 1) % 5 != 0 for layer in range(LAYERS)]
IS_SHARED = [layer >= LAYERS - SHARED_LAYERS for layer in range(LAYERS)]
INNER_SIZES = [2 * INNER if is_shared else INNER for is_shared in IS_SHARED]


def gemma4(path: Path, models: Path) -> None:
    settings = {
        "block_count": LAYERS,
        "context_length": 131_072,
        "embedding_length": HIDDEN,
        "embedding_length_per_layer_input": PER_LAYER,
        "feed_forward_length": INNER_SIZES,
        "final_logit_softcapping": 30.0,
        "attention.head_count": HEADS,
        "attention.head_count_kv": 1,
        "attention.key_length": FULL_HEAD_SIZE,
        "attention.value_length": FULL_HEAD_SIZE,
        "attention.key_length_swa": WINDOW_HEAD_SIZE,
        "attention.value_length_swa": WINDOW_HEAD_SIZE,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": HAS_WINDOW,
        "attention.shared_kv_layers": SHARED_LAYERS,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "rope.dimension_count": FULL_HEAD_SIZE,
        "rope.dimension_count_swa": WINDOW_HEAD_SIZE,
    }
    pairs = FULL_HEAD_SIZE // 2
    tensors: dict[str, Tensor] = {
        # Proportional RoPE: a huge divisor stops all but the first quarter of the pairs.
        "rope_freqs.weight": np.concatenate([filled(pairs // 4), filled(3 * pairs // 4, 1e30)]),
        "token_embd.weight": (VOCABULARY, HIDDEN),
        "per_layer_token_embd.weight": (VOCABULARY, LAYERS * PER_LAYER),
        "per_layer_model_proj.weight": (LAYERS * PER_LAYER, HIDDEN),
        "per_layer_proj_norm.weight": filled(PER_LAYER),
        "output_norm.weight": filled(HIDDEN),
    }
    for layer in range(LAYERS):
        tensors |= {f"blk.{layer}.{name}.weight": it for name, it in _block(layer).items()}
    metadata = {f"gemma4.{key}": value for key, value in settings.items()}
    random_gguf.write(path, "gemma4", metadata | tokenizer(models), tensors)


def tokenizer(models: Path) -> dict[str, Any]:
    return random_gguf.tokenizer(
        models / "ggml-vocab-gemma-4.gguf", models / "templates/google-gemma-4-31B-it.jinja"
    )


def _block(layer: int) -> dict[str, Tensor]:
    head_size, inner = WINDOW_HEAD_SIZE if HAS_WINDOW[layer] else FULL_HEAD_SIZE, INNER_SIZES[layer]
    block: dict[str, Tensor] = {
        "attn_q": (HEADS * head_size, HIDDEN),
        "attn_q_norm": filled(head_size),
        "attn_output": (HIDDEN, HEADS * head_size),
        "ffn_gate": (inner, HIDDEN),
        "ffn_up": (inner, HIDDEN),
        "ffn_down": (HIDDEN, inner),
        "inp_gate": (PER_LAYER, HIDDEN),
        "proj": (HIDDEN, PER_LAYER),
        "layer_output_scale": filled(1),
    }
    for norm in ("attn", "post_attention", "ffn", "post_ffw", "post"):
        block[f"{norm}_norm"] = filled(HIDDEN)
    if not IS_SHARED[layer]:
        block["attn_k"] = block["attn_v"] = (head_size, HIDDEN)
        # Gemma 4 doesn't scale its attention scores, so this norm has to keep them near 1.
        block["attn_k_norm"] = filled(head_size, head_size**-0.5)
    return block
