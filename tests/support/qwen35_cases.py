"""Qwen3.5 with a feature left out, and in each form that it is published in.

tests/oracles/cases.py checks them against transformers and llama.cpp.
"""

import numpy as np

from changes import add_random, as_folder, as_gguf, edit, fill, setting, wrap
from qwen35 import rope


def in_ggufs_order(source):
    source.weights = {name: source.tiled(name, values) for name, values in source.weights.items()}


def without_attention_gate(rows):
    heads = rows.reshape(4, 2, -1) * np.float32([[1], [0]])
    return heads.reshape(rows.shape)


ABLATIONS = {
    "decay": ("qwen35", fill("A_log", -30)),
    "recurrent state": ("qwen35", fill("A_log", 10)),
    "a decay for each head": ("qwen35", fill("A_log", -2.5)),
    "the decay's bias": ("qwen35", fill("dt_bias", 0)),
    "a decay for each token": ("qwen35", fill("in_proj_a", 0)),
    "beta": ("qwen35", fill("in_proj_b", 0)),
    "the convolution's oldest tap": ("qwen35", edit("conv1d", lambda taps: taps * [0, 1, 1, 1])),
    "the order of the taps": ("qwen35", edit("conv1d", lambda taps: taps[..., ::-1])),
    "the order of value heads": ("qwen35", in_ggufs_order),
    "the gated norm's weights": ("qwen35", fill(r"linear_attn\.norm", 1)),
    "the plain weights of the gated norm": ("qwen35", edit(r"linear_attn\.norm", lambda w: w + 1)),
    "the offset of the head norms": ("qwen35", edit("[qk]_norm", lambda w: w - 1)),
    "the attention gate": ("qwen35", edit("q_proj", without_attention_gate)),
    "partial RoPE": ("qwen35", setting(**rope([6, 5, 5], partial_rotary_factor=1.0))),
    "RoPE's base": ("qwen35", setting(**rope([2, 1, 1], rope_theta=1e7))),
    "routed experts": ("qwen35-moe", fill(r"experts\.down", 0)),
    "the order of gate and up": ("qwen35-moe", edit("gate_up", lambda w: np.roll(w, 32, 1))),
    "the shared expert": ("qwen35-moe", fill(r"shared_expert\.down", 0)),
    "the shared expert's gate": ("qwen35-moe", fill("shared_expert_gate", 0)),
}

VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 64,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
# Some of the tensors that transformers gives an encoder of those sizes.
VISION_TENSORS = {
    "model.visual.patch_embed.proj.weight": (8, 3, 2, 2, 2),
    "model.visual.pos_embed.weight": (4, 8),
    "model.visual.blocks.0.attn.qkv.weight": (24, 8),
    "model.visual.blocks.0.norm1.bias": (8,),
    "model.visual.merger.linear_fc2.weight": (64, 32),
}


def add_prediction_block(source):
    """Multi-token prediction: one more layer of attention, which only drafts."""
    hidden = source.config["hidden_size"]
    shapes = {f"mtp.layers.0.{k}": shape for k, shape in source.block("full_attention").items()}
    norms = ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]
    shapes |= {f"mtp.{name}.weight": (hidden,) for name in norms}
    add_random(source, shapes | {"mtp.fc.weight": (hidden, 2 * hidden)})
    source.config |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}


def publish(source):
    add_prediction_block(source)
    wrap(source, {"vision_config": VISION}, VISION_TENSORS)


def tie_outside_only(source):
    del source.config["text_config"]["tie_word_embeddings"]


def split_experts(source):
    """As in the FP8 checkpoints. Those in BF16 have all of a layer's experts in two tensors."""
    for name in [name for name in source.weights if ".experts." in name]:
        start, _, stacked = name.rpartition(".")
        parts = ["gate", "up"] if stacked == "gate_up_proj" else ["down"]
        for expert, values in enumerate(source.weights.pop(name)):
            for part, rows in zip(parts, np.split(values, len(parts)), strict=True):
                source.weights[f"{start}.{expert}.{part}_proj.weight"] = rows


def unmerge(source):
    """As older converters wrote dense models."""
    source.merges = {}


def gguf_with_prediction_block(*, lists_layers):
    def form(source, path):
        add_prediction_block(source)
        recurrent = [kind == "linear_attention" for kind in source.config["layer_types"]]
        metadata = {
            "block_count": len(recurrent) + 1,
            "nextn_predict_layers": 1,
            "attention.recurrent_layers": [*recurrent, False] if lists_layers else None,
        }
        metadata = {f"{source.architecture}.{key}": value for key, value in metadata.items()}
        return source.write_gguf(path, metadata=metadata)

    return form


def without(key):
    return lambda source: source.config.pop(key)


FORMS = {
    "published": ("qwen35", as_folder(publish)),
    "published with experts": ("qwen35-moe", as_folder(publish)),
    "tied by the outer configuration": ("qwen35", as_folder(publish, tie_outside_only)),
    "a tensor for each expert": ("qwen35-moe", as_folder(split_experts, publish)),
    "only an interval": ("qwen35-odd", as_folder(without("layer_types"))),
    "only layer types": ("qwen35-odd", as_folder(without("full_attention_interval"))),
    "GGUF with a prediction block": ("qwen35", gguf_with_prediction_block(lists_layers=True)),
    "GGUF with experts, a prediction block and only an interval": (
        "qwen35-moe",
        gguf_with_prediction_block(lists_layers=False),
    ),
    "GGUF with separate projections": (
        "qwen35",
        as_gguf(unmerge, metadata={"qwen35.attention.recurrent_layers": None}),
    ),
    # The converter writes an interval of 4 whenever the configuration has none.
    "GGUF whose list overrules its interval": (
        "qwen35-odd",
        as_gguf(metadata={"qwen35.full_attention_interval": 4}),
    ),
}
