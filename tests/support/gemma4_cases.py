"""Gemma 4 with a feature left out, and in each form that it is published in.

tests/oracles/cases.py checks them against transformers and llama.cpp.
"""

import numpy as np

from changes import add_random, as_folder, as_gguf, edit, fill, setting, wrap
from gemma4 import rope


def add_unused_keys_and_values(source):
    """Some checkpoints have them in shared layers too."""
    for layer in filter(source.is_shared, range(source.config["num_hidden_layers"])):
        shapes = source.keys_and_values(layer).items()
        add_random(source, {f"model.layers.{layer}.{name}": shape for name, shape in shapes})


def without_sharing(source):
    """Only shared layers can be doubled, so all feed-forwards are padded to that width."""
    add_unused_keys_and_values(source)
    wide = 2 * source.config["intermediate_size"]
    edit("(gate|up)_proj", lambda w: np.pad(w, [(0, wide - w.shape[0]), (0, 0)]))(source)
    edit("down_proj", lambda w: np.pad(w, [(0, 0), (0, wide - w.shape[1])]))(source)
    setting(num_kv_shared_layers=0, use_double_wide_mlp=False, intermediate_size=wide)(source)


def with_values_of_their_own(source):
    """Full layers then have as many KV heads as the others, so their one key head is repeated."""
    for layer, kind in enumerate(source.config["layer_types"]):
        if kind == "full_attention":
            edit(rf"\.{layer}\.self_attn\.k_proj", lambda head: np.tile(head, (2, 1)))(source)
            add_random(source, {f"model.layers.{layer}.self_attn.v_proj.weight": (128, 64)})
    setting(attention_k_eq_v=False, num_global_key_value_heads=None)(source)


ABLATIONS = {
    "the window": ("gemma4-e", setting(sliding_window=999)),
    "the logit cap": ("gemma4-e", setting(final_logit_softcapping=None)),
    "layer scalars": ("gemma4-e", fill("layer_scalar", 1)),
    "per-layer embeddings": ("gemma4-e", fill("embed_tokens_per_layer", 0)),
    "the projected per-layer input": ("gemma4-e", fill("per_layer_model_projection", 0)),
    "the per-layer branch": ("gemma4-e", fill("post_per_layer_input_norm", 0)),
    "shared keys and values": ("gemma4-e", without_sharing),
    "the doubled feed-forward": (
        "gemma4-e",
        edit("up_proj", lambda w: (w.T * (np.arange(len(w)) < 96)).T),
    ),
    "plain weights in norms": ("gemma4-e", edit("input_layernorm|q_norm", lambda w: w + 1)),
    "unscaled scores": ("gemma4-e", edit("q_norm", lambda w: w / np.sqrt(len(w)))),
    "the base of window layers": ("gemma4-e", setting(**rope(sliding={"rope_theta": 2e4}))),
    "the base of full layers": ("gemma4-dense", setting(**rope(full={"rope_theta": 500.0}))),
    "proportional RoPE": ("gemma4-dense", setting(**rope(full={"partial_rotary_factor": 1.0}))),
    "keys as values": ("gemma4-dense", with_values_of_their_own),
    "routed experts": ("gemma4-moe", fill("post_feedforward_layernorm_2", 0)),
    "the feed-forward beside them": ("gemma4-moe", fill("post_feedforward_layernorm_1", 0)),
    "the order of gate and up": ("gemma4-moe", edit("gate_up", lambda w: np.roll(w, 32, 1))),
    "the router's scale": ("gemma4-moe", fill(r"router\.scale", 1)),
    "the experts' scales": ("gemma4-moe", fill("per_expert_scale", 1)),
}

TOWER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION = TOWER | {"intermediate_size": 8, "num_key_value_heads": 1, "head_dim": 8}
VISION |= {"patch_size": 2, "position_embedding_size": 4}
AUDIO = TOWER | {"output_proj_dims": 8, "subsampling_conv_channels": [8, 4]}
# Some of the tensors that transformers gives encoders of those sizes.
VISION_TENSORS = {
    "model.vision_tower.patch_embedder.position_embedding_table": (2, 4, 8),
    "model.vision_tower.encoder.layers.0.self_attn.q_proj.linear.weight": (8, 8),
    "model.vision_tower.encoder.layers.0.input_layernorm.weight": (8,),
    "model.embed_vision.embedding_projection.weight": (64, 8),
}
AUDIO_TENSORS = {
    "model.audio_tower.subsample_conv_projection.layer0.conv.weight": (8, 1, 3, 3),
    "model.audio_tower.layers.0.self_attn.q_proj.linear.weight": (8, 8),
    "model.audio_tower.layers.0.self_attn.q_proj.input_max": (),
    "model.embed_audio.embedding_projection.weight": (64, 8),
}


def publish(source):
    """Only the E models hear."""
    hears = bool(source.config["hidden_size_per_layer_input"])
    encoders = {"vision_config": VISION, "audio_config": AUDIO if hears else None}
    wrap(source, encoders, VISION_TENSORS | (AUDIO_TENSORS if hears else {}))


def with_per_layer_config(source):
    """As transformers writes the sizes of full layers when it saves a model anew."""
    c = source.config
    sizes = {"head_dim": c.pop("global_head_dim")}
    sizes["num_key_value_heads"] = c.pop("num_global_key_value_heads")
    full = [layer for layer, kind in enumerate(c["layer_types"]) if kind == "full_attention"]
    c["per_layer_config"] = {str(layer): sizes for layer in full}


FORMS = {
    "published": ("gemma4-e", as_folder(publish)),
    "published dense": ("gemma4-dense", as_folder(publish)),
    "published with experts": ("gemma4-moe", as_folder(publish)),
    "keys and values in shared layers": (
        "gemma4-e",
        as_folder(add_unused_keys_and_values, publish),
    ),
    "per_layer_config": ("gemma4-dense", as_folder(with_per_layer_config)),
    "GGUF with keys and values in shared layers": ("gemma4-e", as_gguf(add_unused_keys_and_values)),
    "GGUF with a list of equal KV heads": (
        "gemma4-e",
        as_gguf(metadata={"gemma4.attention.head_count_kv": [2] * 9}),
    ),
}
