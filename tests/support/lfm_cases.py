"""LFM2 and LFM3 with a feature left out, and in each form that they are published in.

tests/oracles/cases.py checks them against transformers and llama.cpp.
"""

import numpy as np

from changes import as_folder, edit, fill, setting, wrap
from lfm import Lfm, layers, ropes
from relatives_cases import without

ABLATIONS = {
    "the oldest tap": ("lfm2", edit(r"conv\.conv", lambda taps: taps * [0, 1, 1])),
    "the oldest of seven": ("lfm3", edit(r"conv\.conv", lambda taps: taps * (np.arange(7) > 0))),
    "the order of the taps": ("lfm2", edit(r"conv\.conv", lambda taps: taps[..., ::-1])),
    "the order of the gates": ("lfm2", edit("in_proj", lambda rows: np.roll(rows, 64, 0))),
    "the convolution's bias": ("lfm2-odd", fill(r"conv\.conv\.bias", 0)),
    "the projections' biases": ("lfm2-odd", fill(r"_proj\.bias", 0)),
    "the norms of heads": ("lfm2", fill("[qk]_layernorm", 1)),
    "the last norm": ("lfm2", fill("embedding_norm", 1)),
    "the epsilon": ("lfm2", without("norm_eps")),
    "RoPE's base": ("lfm2", without("rope_theta")),
    "the bias of the choice": ("lfm2-moe", fill("expert_bias", 0)),
    "normalized choices": ("lfm2-moe", setting(norm_topk_prob=False)),
    "the experts' scale": ("lfm2-moe-plain", setting(routed_scaling_factor=2.0)),
    "the gates of heads": ("lfm3", fill("g_proj", 0)),
    "a gate for each head": ("lfm3", edit("g_proj", lambda rows: np.roll(rows, 1, 0))),
    "the norm after an operator": ("lfm3", fill("post_operator_norm", 1)),
    "the norm after a feed-forward block": ("lfm3", fill("post_ffn_norm", 1)),
    "the window": ("lfm3", setting(sliding_window=999)),
    "full attention": ("lfm3", setting(**layers("ccscscs"))),
    "proportional RoPE": ("lfm3", setting(**ropes(share=1.0))),
    "the window's own RoPE": ("lfm3", setting(**ropes(sliding=1e3))),
}

TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "lfm2": (TOWER | {"model_type": "siglip2_vision_model"}, "post_layernorm"),
    "lfm3": (TOWER | {"num_key_value_heads": 2}, "layers.0.ffn_norm"),
}


def add_vision_tower(source: Lfm) -> None:
    settings, norm = TOWERS[source.kind]
    tensors = {
        f"model.vision_tower.{norm}.weight": (8,),
        "model.multi_modal_projector.linear_2.bias": (64,),
    }
    wrap(source, {"vision_config": settings, "projector_hidden_size": 8}, tensors)
    source.config["model_type"] += "_vl"
    source.config["architectures"] = [f"{source.kind.title()}VlForConditionalGeneration"]


def as_first_published(source: Lfm) -> None:
    """The first LFM2 models list their attention by index, and say nothing of tied embeddings."""
    without("layer_types", "tie_word_embeddings", "intermediate_size")(source)
    source.config["full_attn_idxs"] = [2, 4]


def stack_experts(source: Lfm) -> None:
    """As transformers 5 has them in memory."""
    for module in {
        name.partition(".experts.")[0] for name in source.weights if ".experts." in name
    }:
        gates, ups, downs = (
            np.stack([source.weights.pop(f"{module}.experts.{e}.{w}.weight") for e in range(8)])
            for w in ("w1", "w3", "w2")
        )
        source.weights[f"{module}.experts.gate_up_proj"] = np.concatenate([gates, ups], 1)
        source.weights[f"{module}.experts.down_proj"] = downs


def with_older_gate_name(source: Lfm) -> None:
    source.weights = {k.replace("g_proj", "gate_proj"): w for k, w in source.weights.items()}


ROUTER_DEFAULTS = ["use_expert_bias", "norm_topk_prob", "routed_scaling_factor"]
LFM3_DEFAULTS = ["layer_types", "conv_L_cache", "use_sandwich_norm", "use_attention_gate"]
FORMS = {
    "as first published": ("lfm2", as_folder(as_first_published)),
    "tied by Liquid's own key": (
        "lfm2",
        as_folder(setting(tie_embedding=True, tie_word_embeddings=False)),
    ),
    "LFM2 beside a vision tower": ("lfm2", as_folder(add_vision_tower)),
    "stacked experts": ("lfm2-moe", as_folder(stack_experts)),
    "the router by its defaults": ("lfm2-moe", as_folder(without(*ROUTER_DEFAULTS))),
    "LFM3 by its defaults": ("lfm3", as_folder(without(*LFM3_DEFAULTS))),
    "the gate's older name": ("lfm3", as_folder(with_older_gate_name)),
    "LFM3 beside a vision tower": ("lfm3", as_folder(add_vision_tower)),
}
