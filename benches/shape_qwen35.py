"""Qwen3.5-0.8B with random weights, laid out as llama.cpp's converter lays it out."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

import random_gguf
from random_gguf import Tensor, filled

LAYERS, HIDDEN, INNER, VOCABULARY = 24, 1024, 3584, 248_320
HEADS, KV_HEADS, HEAD_SIZE, ATTENTION_INTERVAL = 8, 2, 256, 4
DELTA_HEADS, DELTA_HEAD_SIZE, TAPS = 16, 128, 4
DELTA_WIDTH = DELTA_HEADS * DELTA_HEAD_SIZE
IS_RECURRENT = [(layer + 1) % ATTENTION_INTERVAL != 0 for layer in range(LAYERS)]


def qwen35(path: Path, models: Path) -> None:
    """The last block is for multi-token prediction. Neither engine runs it."""
    settings = {
        "block_count": LAYERS + 1,
        "nextn_predict_layers": 1,
        "context_length": 262_144,
        "embedding_length": HIDDEN,
        "feed_forward_length": INNER,
        "full_attention_interval": ATTENTION_INTERVAL,
        "attention.recurrent_layers": [*IS_RECURRENT, False],
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": HEAD_SIZE // 4,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": DELTA_HEAD_SIZE,
        "ssm.group_count": DELTA_HEADS,
        "ssm.time_step_rank": DELTA_HEADS,
        "ssm.inner_size": DELTA_WIDTH,
    }
    rng = np.random.default_rng(0)
    blocks = [_delta_rule(rng) if is_recurrent else _attention() for is_recurrent in IS_RECURRENT]
    blocks.append(_attention() | _prediction())
    tensors: dict[str, Tensor] = {
        "token_embd.weight": (VOCABULARY, HIDDEN),
        "output_norm.weight": filled(HIDDEN),
    }
    for index, block in enumerate(blocks):
        tensors |= {f"blk.{index}.{name}": it for name, it in (block | _feed_forward()).items()}
    metadata = {f"qwen35.{key}": value for key, value in settings.items()}
    random_gguf.write(path, "qwen35", metadata | tokenizer(models), tensors)


def tokenizer(models: Path) -> dict[str, Any]:
    """llama.cpp's test vocabulary has Qwen2's tokens. This adds the template's, and pads it."""
    found = random_gguf.tokenizer(
        models / "ggml-vocab-qwen35.gguf", models / "templates/Qwen3.5-4B.jinja"
    )
    end_of_turn = found["tokenizer.ggml.tokens"].index("<|im_end|>")
    tokens = found["tokenizer.ggml.tokens"][: end_of_turn + 1]
    kinds = found["tokenizer.ggml.token_type"][: end_of_turn + 1]
    controls = [f"<|{name}|>" for name in ("vision_start", "vision_end", "image_pad", "video_pad")]
    tags = [f"<{end}{tag}>" for tag in ("tool_call", "tool_response", "think") for end in ("", "/")]
    padding = [f"[PAD{n}]" for n in range(len(tokens) + len(controls) + len(tags), VOCABULARY)]
    for added, kind in [(controls, "CONTROL"), (tags, "USER_DEFINED"), (padding, "UNUSED")]:
        tokens += added
        kinds += [gguf.TokenType[kind].value] * len(added)
    return found | {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.eos_token_id": end_of_turn,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.normalizer.nfc": True,
    }


def _delta_rule(rng: np.random.Generator) -> dict[str, Tensor]:
    """The heads forget at rates from a thousandth of their state a token to most of it."""
    taps = rng.normal(scale=0.5, size=(3 * DELTA_WIDTH, TAPS))
    return {
        "attn_qkv_gate.weight": (4 * DELTA_WIDTH, HIDDEN),
        "ssm_beta_alpha.weight": (2 * DELTA_HEADS, HIDDEN),
        "ssm_conv1d.weight": taps.astype(np.float32),
        "ssm_a": -np.geomspace(1e-3, 2, DELTA_HEADS, dtype=np.float32),
        "ssm_dt.bias": filled(DELTA_HEADS, 0.5),
        "ssm_norm.weight": filled(DELTA_HEAD_SIZE),
        "ssm_out.weight": (HIDDEN, DELTA_WIDTH),
    }


def _attention() -> dict[str, Tensor]:
    return {
        "attn_q.weight": (2 * HEADS * HEAD_SIZE, HIDDEN),
        "attn_k.weight": (KV_HEADS * HEAD_SIZE, HIDDEN),
        "attn_v.weight": (KV_HEADS * HEAD_SIZE, HIDDEN),
        "attn_q_norm.weight": filled(HEAD_SIZE),
        "attn_k_norm.weight": filled(HEAD_SIZE),
        "attn_output.weight": (HIDDEN, HEADS * HEAD_SIZE),
    }


def _feed_forward() -> dict[str, Tensor]:
    """With the block's two norms."""
    return {
        "attn_norm.weight": filled(HIDDEN),
        "post_attention_norm.weight": filled(HIDDEN),
        "ffn_gate.weight": (INNER, HIDDEN),
        "ffn_up.weight": (INNER, HIDDEN),
        "ffn_down.weight": (HIDDEN, INNER),
    }


def _prediction() -> dict[str, Tensor]:
    return {
        "nextn.eh_proj.weight": (HIDDEN, 2 * HIDDEN),
        "nextn.enorm.weight": filled(HIDDEN),
        "nextn.hnorm.weight": filled(HIDDEN),
        "nextn.shared_head_norm.weight": filled(HIDDEN),
    }
