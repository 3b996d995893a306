"""Tiny Gemma 4 models of the three published kinds, and how llama.cpp's converter lays them out."""

from dataclasses import dataclass

import numpy as np

from family_base import FamilyBase, renamed

GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "layer_scalar": "layer_output_scale.weight",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}


@dataclass
class Gemma4(FamilyBase):
    architecture = "gemma4"

    def __post_init__(self):
        layers = self.overrides["num_hidden_layers"]
        self.overrides = self.overrides | {
            "architectures": ["Gemma4ForCausalLM"],
            "model_type": "gemma4_text",
            "vocab_size_per_layer_input": len(self.vocabulary.tokens),
            "layer_types": [
                "full_attention" if n % 3 == 0 or n == layers else "sliding_attention"
                for n in range(1, layers + 1)
            ],
        }
        super().__post_init__()
        del self.config["rope_theta"]
        rng = np.random.RandomState(self.seed)
        for name, values in self.weights.items():
            if "k_norm" in name:
                # Nothing else scales the attention scores.
                values *= np.float32(1.5 / np.sqrt(len(values)))
            elif name.endswith("layer_scalar"):
                values[:] = rng.uniform(0.3, 1.2)
            elif name.endswith(("router.scale", "per_expert_scale")):
                values[:] = rng.uniform(0.1, 2, len(values))
            elif name.endswith("router.proj.weight"):
                # The router divides its input by the same factor.
                values *= np.float32(np.sqrt(self.config["hidden_size"]))
            elif name.endswith("embed_tokens_per_layer.weight"):
                values *= np.float32(np.sqrt(layers))

    def is_shared(self, layer):
        return layer >= self.config["num_hidden_layers"] - self.config["num_kv_shared_layers"]

    def _shapes(self):
        c, hidden = self.config, self.config["hidden_size"]
        yield "model.embed_tokens.weight", (c["vocab_size"], hidden)
        if per_layer := c["hidden_size_per_layer_input"]:
            all_layers = per_layer * c["num_hidden_layers"]
            yield "model.embed_tokens_per_layer.weight", (c["vocab_size"], all_layers)
            yield "model.per_layer_model_projection.weight", (all_layers, hidden)
            yield "model.per_layer_projection_norm.weight", (per_layer,)
        for layer in range(c["num_hidden_layers"]):
            shapes = self._block(layer) | self._experts()
            if not self.is_shared(layer):
                shapes |= self.keys_and_values(layer)
            yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in shapes.items())
        yield "model.norm.weight", (hidden,)

    def _head_size(self, layer):
        is_full = self.config["layer_types"][layer] == "full_attention"
        return self.config["global_head_dim" if is_full else "head_dim"]

    def _block(self, layer):
        c, hidden, size = self.config, self.config["hidden_size"], self._head_size(layer)
        is_doubled = c["use_double_wide_mlp"] and self.is_shared(layer)
        inner, queries = c["intermediate_size"] * (1 + is_doubled), size * c["num_attention_heads"]
        norms = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
        shapes = {f"{name}_layernorm.weight": (hidden,) for name in norms} | {
            "self_attn.q_proj.weight": (queries, hidden),
            "self_attn.q_norm.weight": (size,),
            "self_attn.o_proj.weight": (hidden, queries),
            "mlp.gate_proj.weight": (inner, hidden),
            "mlp.up_proj.weight": (inner, hidden),
            "mlp.down_proj.weight": (hidden, inner),
            "layer_scalar": (1,),
        }
        if per_layer := c["hidden_size_per_layer_input"]:
            shapes["per_layer_input_gate.weight"] = per_layer, hidden
            shapes["per_layer_projection.weight"] = hidden, per_layer
            shapes["post_per_layer_input_norm.weight"] = (hidden,)
        return shapes

    def keys_and_values(self, layer):
        """The shapes of the tensors that a shared layer has no use for."""
        c, size = self.config, self._head_size(layer)
        keys_are_values = c["attention_k_eq_v"] and c["layer_types"][layer] == "full_attention"
        heads = c["num_global_key_value_heads" if keys_are_values else "num_key_value_heads"]
        parts, shape = "k" if keys_are_values else "kv", (heads * size, c["hidden_size"])
        shapes = {f"self_attn.{part}_proj.weight": shape for part in parts}
        return shapes | {"self_attn.k_norm.weight": (size,)}

    def _experts(self):
        c, hidden = self.config, self.config["hidden_size"]
        if not c["enable_moe_block"]:
            return {}
        experts, inner = c["num_experts"], c["moe_intermediate_size"]
        return {
            "router.proj.weight": (experts, hidden),
            "router.scale": (hidden,),
            "router.per_expert_scale": (experts,),
            "experts.gate_up_proj": (experts, 2 * inner, hidden),
            "experts.down_proj": (experts, hidden, inner),
            "pre_feedforward_layernorm_2.weight": (hidden,),
            "post_feedforward_layernorm_1.weight": (hidden,),
            "post_feedforward_layernorm_2.weight": (hidden,),
        }

    def gguf_pair(self, name, a, b):
        """GGUF's name for a module, and a LoRA adapter's two matrices for it in GGUF's order."""
        return renamed(name, GGUF_NAMES), a, b

    def _gguf_tensors(self):
        yield from ((renamed(name, GGUF_NAMES), values) for name, values in self.weights.items())
        # Proportional RoPE is written as divisors of the frequencies. A huge one stops its pair.
        pairs = self.config["global_head_dim"] // 2
        share = self.config["rope_parameters"]["full_attention"]["partial_rotary_factor"]
        yield "rope_freqs.weight", np.float32(np.where(np.arange(pairs) < share * pairs, 1, 1e30))


def rope(sliding=None, full=None):
    """Neither base is the default, and each argument changes the settings of its kind of layer."""
    proportional = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 2e4}
    return {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 500.0} | (sliding or {}),
            "full_attention": proportional | (full or {}),
        }
    }


# Published configurations spell out the features that they don't have.
PUBLISHED = rope() | {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 40,
    "final_logit_softcapping": 4.0,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "use_bidirectional_attention": None,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "attention_k_eq_v": False,
    "num_global_key_value_heads": None,
    "enable_moe_block": False,
    "num_experts": None,
    "top_k_experts": None,
    "moe_intermediate_size": None,
}
# The last three layers read the keys and values of layers 4, 4 and 5.
EDGE = {
    "num_hidden_layers": 9,
    "hidden_size_per_layer_input": 32,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
}
LARGE = {
    "num_hidden_layers": 4,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
EXPERTS = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
VARIANTS = {
    "gemma4-e": PUBLISHED | EDGE,
    "gemma4-dense": PUBLISHED | LARGE,
    "gemma4-moe": PUBLISHED | LARGE | EXPERTS,
}
