"""Tiny Qwen3.5 models, dense and with experts, and how llama.cpp's converter lays them out."""

from dataclasses import dataclass

import numpy as np

from family_base import FamilyBase, renamed

GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    # The multi-token-prediction block's own tensors.
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}
# In a dense model the converter stacks the rows of matrices that have the same input.
MERGES = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def is_offset_norm(name):
    """Whether safetensors hold this tensor less 1. The delta rule's gated norm is the exception."""
    return "norm" in name and "linear_attn" not in name


@dataclass
class Qwen35(FamilyBase):
    def __post_init__(self):
        given = self.overrides
        self.has_experts = "num_experts" in given
        self.architecture = "qwen35moe" if self.has_experts else "qwen35"
        self.merges = {} if self.has_experts else MERGES
        self.overrides = given | {
            "architectures": [f"Qwen3_5{'Moe' * self.has_experts}ForCausalLM"],
            "model_type": f"qwen3_5{'_moe' * self.has_experts}_text",
            "layer_types": [
                "linear_attention"
                if (n + 1) % given["full_attention_interval"]
                else "full_attention"
                for n in range(given["num_hidden_layers"])
            ],
        }
        super().__post_init__()
        del self.config["rope_theta"]
        if self.has_experts:
            del self.config["intermediate_size"]
        rng = np.random.RandomState(self.seed)
        for name, values in self.weights.items():
            values -= is_offset_norm(name)
            if name.endswith("A_log"):
                # Heads remember from about one token to about two hundred.
                values[:] = rng.permutation(np.linspace(-5, 0, len(values)))
            elif name.endswith("dt_bias"):
                values[:] = rng.standard_normal(len(values))
            elif "o_proj" in name:
                # The gate halves attention's output, which the delta rule's would drown.
                values *= 2
            elif "out_proj" in name or "down_proj" in name:
                values /= 2

    def _shapes(self):
        c, hidden = self.config, self.config["hidden_size"]
        yield "model.embed_tokens.weight", (c["vocab_size"], hidden)
        for layer, kind in enumerate(c["layer_types"]):
            yield from ((f"model.layers.{layer}.{k}", v) for k, v in self.block(kind).items())
        yield "model.norm.weight", (hidden,)
        if not c["tie_word_embeddings"]:
            yield "lm_head.weight", (c["vocab_size"], hidden)

    def block(self, kind):
        """The shapes of the tensors in a layer of this type."""
        hidden = self.config["hidden_size"]
        norms = {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
        mixer = self._attention() if kind == "full_attention" else self._delta_rule()
        return norms | mixer | self._feed_forward()

    def _attention(self):
        c, hidden, size = self.config, self.config["hidden_size"], self.head_size
        queries, keys = (size * c[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
        return {
            # Each head's rows are its query and then its output gate.
            "self_attn.q_proj.weight": (2 * queries, hidden),
            "self_attn.k_proj.weight": (keys, hidden),
            "self_attn.v_proj.weight": (keys, hidden),
            "self_attn.o_proj.weight": (hidden, queries),
            "self_attn.q_norm.weight": (size,),
            "self_attn.k_norm.weight": (size,),
        }

    def _delta_rule(self):
        c, hidden = self.config, self.config["hidden_size"]
        heads = c["linear_num_value_heads"]
        values = heads * c["linear_value_head_dim"]
        channels = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + values
        return {
            "linear_attn.in_proj_qkv.weight": (channels, hidden),
            "linear_attn.in_proj_z.weight": (values, hidden),
            "linear_attn.in_proj_b.weight": (heads, hidden),
            "linear_attn.in_proj_a.weight": (heads, hidden),
            "linear_attn.conv1d.weight": (channels, 1, c["linear_conv_kernel_dim"]),
            "linear_attn.A_log": (heads,),
            "linear_attn.dt_bias": (heads,),
            "linear_attn.norm.weight": (c["linear_value_head_dim"],),
            "linear_attn.out_proj.weight": (hidden, values),
        }

    def _feed_forward(self):
        c, hidden = self.config, self.config["hidden_size"]
        if self.has_experts:
            experts, inner = c["num_experts"], c["moe_intermediate_size"]
            shapes = {
                "mlp.gate.weight": (experts, hidden),
                "mlp.experts.gate_up_proj": (experts, 2 * inner, hidden),
                "mlp.experts.down_proj": (experts, hidden, inner),
                "mlp.shared_expert_gate.weight": (1, hidden),
            }
            block, inner = "mlp.shared_expert", c["shared_expert_intermediate_size"]
        else:
            shapes, block, inner = {}, "mlp", c["intermediate_size"]
        return shapes | {
            f"{block}.gate_proj.weight": (inner, hidden),
            f"{block}.up_proj.weight": (inner, hidden),
            f"{block}.down_proj.weight": (hidden, inner),
        }

    def tiled(self, name, values):
        """A delta-rule tensor with its value heads in GGUF's order, and any other as it is.

        Safetensors list all the value heads of the first key head, then all of the second. GGUF
        lists the first value head of every key head, then the second of every one.
        """
        if "linear_attn" not in name or "linear_attn.norm" in name:
            return values
        c = self.config
        key_heads, heads = c["linear_num_key_heads"], c["linear_num_value_heads"]
        has_row_a_head = any(part in name for part in ("proj_a", "proj_b", "A_log", "dt_bias"))
        width = heads * (1 if has_row_a_head else c["linear_value_head_dim"])
        axis = int("out_proj" in name)
        order = np.arange(values.shape[axis])
        # Where there are queries and keys too, the values come last.
        order[-width:] = (
            order[-width:].reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).flat
        )
        return values.take(order, axis)

    def gguf_pair(self, name, a, b):
        """GGUF's name for a module, and a LoRA adapter's two matrices for it in GGUF's order."""
        pair = (self.tiled(name, a), b) if "out_proj" in name else (a, self.tiled(name, b))
        return renamed(name, GGUF_NAMES), *pair

    def _gguf_tensors(self):
        tensors = {}
        for name, values in self.weights.items():
            values = self.tiled(name, values)
            if name.endswith("A_log"):
                # Computed in double precision, it is rounded alike on every platform.
                values = np.float32(-np.exp(np.float64(values)))
            elif is_offset_norm(name):
                values = values + 1
            elif "conv1d" in name:
                values = values.squeeze()
            target = renamed(self._among_layers(name), GGUF_NAMES)
            if "gate_up" in target:
                for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                    tensors[target.replace("gate_up", part)] = half
            else:
                tensors[target] = values
        for layer, kind in enumerate(self.config["layer_types"]):
            for merged, parts in self.merges.items() if kind == "linear_attention" else ():
                halves = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
                tensors[f"blk.{layer}.{merged}.weight"] = np.concatenate(halves)
        return ((name, np.ascontiguousarray(values)) for name, values in tensors.items())

    def _among_layers(self, name):
        """The converter counts the multi-token-prediction block as one more layer."""
        if not name.startswith("mtp."):
            return name
        rest = name.removeprefix("mtp.").removeprefix("layers.0.")
        return f"model.layers.{self.config['num_hidden_layers']}.{rest}"


def rope(sections, **changes):
    """A quarter of each head rotates. `sections` shares its pairs out among an image's axes."""
    parameters = {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.25}
    parameters |= {"mrope_section": sections, "mrope_interleaved": True}
    return {"rope_parameters": parameters | changes}


def delta_rule(key_heads, value_heads, size, taps=4):
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": size,
        "linear_value_head_dim": size,
        "linear_conv_kernel_dim": taps,
    }


PUBLISHED = {"full_attention_interval": 4, "attn_output_gate": True, "mlp_only_layers": []}
PUBLISHED |= {"rms_norm_eps": 1e-6, "head_dim": 32} | rope([2, 1, 1])
# With three value heads to each of two key heads, the converter's reordering isn't its own inverse.
DENSE = PUBLISHED | delta_rule(2, 6, 32) | {"num_hidden_layers": 8, "tie_word_embeddings": True}
EXPERTS = {
    "num_hidden_layers": 4,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
ODD = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "hidden_size": 51,
    "intermediate_size": 77,
    "head_dim": 24,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
}
VARIANTS = {
    "qwen35": DENSE,
    "qwen35-moe": PUBLISHED | delta_rule(2, 4, 16) | EXPERTS,
    "qwen35-odd": PUBLISHED | delta_rule(3, 3, 21, taps=3) | ODD | rope([1, 1, 1]),
}
