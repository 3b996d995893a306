"""A tiny model of each architecture and routing variant, with weights from a seed.

tests/oracles/architectures.py records their logits under transformers, and what llama.cpp's
converter makes of them. The GGUF files here have that metadata, and tensors with that checksum.
"""

import zlib
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

import gemma4
import gpt2
import gpt_oss
import lfm
import qwen35
from family_base import FamilyBase

EXPECTED = Path(__file__).parents[1] / "expected"
# Most are past the window, the original context, a page and a span of attention.
POSITIONS = [1, 30, 41, 70, 100, 150, 200, 255, 256, 270, 295, 299]
CLASSES = {
    "mistral": ("Mistral", "llama"),
    "ministral3": ("Ministral3", "mistral3"),
    "smollm3": ("SmolLM3", "smollm3"),
    "granite": ("Granite", "granite"),
    "granitemoe": ("GraniteMoe", "granitemoe"),
    "qwen2": ("Qwen2", "qwen2"),
    "qwen3": ("Qwen3", "qwen3"),
    "qwen3_moe": ("Qwen3Moe", "qwen3moe"),
    "gemma3_text": ("Gemma3", "gemma3"),
    "phi3": ("Phi3", "phi3"),
    "deepseek_v2": ("DeepseekV2", "deepseek2"),
    "deepseek_v3": ("DeepseekV3", "deepseek2"),
    "glm4_moe_lite": ("Glm4MoeLite", "deepseek2"),
}
# GGUF has the rows of their queries and keys in Llama's order.
PAIRED = {"mistral", "ministral3", "smollm3", "granite", "granitemoe"}


@dataclass
class Family(FamilyBase):
    def __post_init__(self):
        self.kind = self.overrides["model_type"]
        name, self.architecture = CLASSES[self.kind]
        self.overrides = self.overrides | {
            "architectures": [f"{name}ForCausalLM"],
            "pad_token_id": 0,
        }
        super().__post_init__()
        for name, values in self.weights.items():
            values -= self.kind == "gemma3_text" and "norm" in name
            # An F16 cache tips a near tie between experts now and then. At full strength, and
            # times DeepSeek's 2.5, the few tokens that this befalls would use up the bound.
            if ".experts." in name and "down" in name:
                values /= self.config.get("routed_scaling_factor", 1)

    def _shapes(self):
        c, hidden = self.config, self.config["hidden_size"]
        yield "model.embed_tokens.weight", (c["vocab_size"], hidden)
        for layer in range(c["num_hidden_layers"]):
            norms = ["input", "post_attention"]
            norms += ["pre_feedforward", "post_feedforward"] * (self.kind == "gemma3_text")
            shapes = {f"{name}_layernorm.weight": (hidden,) for name in norms}
            shapes |= {f"self_attn.{name}": shape for name, shape in self._attention()}
            if self.kind == "granitemoe":
                shapes |= {f"block_sparse_moe.{name}": shape for name, shape in self._stacks()}
            else:
                shapes |= {f"mlp.{name}": shape for name, shape in self._feed_forward(layer)}
            yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in shapes.items())
        yield "model.norm.weight", (hidden,)
        if not c["tie_word_embeddings"]:
            yield "lm_head.weight", (c["vocab_size"], hidden)

    def _attention(self):
        c, size = self.config, self.head_size
        hidden, heads, kv = c["hidden_size"], c["num_attention_heads"], c["num_key_value_heads"]
        if rank := c.get("kv_lora_rank"):
            plain, rotary, size = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
            if low := c["q_lora_rank"]:
                yield from [("q_a_proj.weight", (low, hidden)), ("q_a_layernorm.weight", (low,))]
            yield f"q{'_b' * bool(low)}_proj.weight", (heads * (plain + rotary), low or hidden)
            yield "kv_a_proj_with_mqa.weight", (rank + rotary, hidden)
            yield "kv_a_layernorm.weight", (rank,)
            yield "kv_b_proj.weight", (heads * (plain + size), rank)
        elif self.kind == "phi3":
            yield "qkv_proj.weight", ((heads + 2 * kv) * size, hidden)
        else:
            for name, count in {"q": heads, "k": kv, "v": kv}.items():
                yield f"{name}_proj.weight", (count * size, hidden)
                if self.kind == "qwen2":
                    yield f"{name}_proj.bias", (count * size,)
        if self.kind.startswith(("qwen3", "gemma3")):
            yield from [("q_norm.weight", (size,)), ("k_norm.weight", (size,))]
        yield "o_proj.weight", (hidden, heads * size)

    def _stacks(self):
        c = self.config
        experts, hidden, inner = c["num_local_experts"], c["hidden_size"], c["intermediate_size"]
        yield "router.layer.weight", (experts, hidden)
        yield "input_linear.weight", (experts, 2 * inner, hidden)
        yield "output_linear.weight", (experts, hidden, inner)

    def _feed_forward(self, layer):
        c, hidden = self.config, self.config["hidden_size"]
        experts = c.get("n_routed_experts") or c.get("num_experts")
        blocks = {"": c["intermediate_size"]}
        dense = [*range(c.get("first_k_dense_replace", 0)), *c.get("mlp_only_layers", [])]
        if experts and layer not in dense:
            yield "gate.weight", (experts, hidden)
            if self.kind in ("deepseek_v3", "glm4_moe_lite"):
                yield "gate.e_score_correction_bias", (experts,)
            blocks = {f"experts.{index}.": c["moe_intermediate_size"] for index in range(experts)}
            if shared := c.get("n_shared_experts"):
                blocks["shared_experts."] = shared * c["moe_intermediate_size"]
        for block, inner in blocks.items():
            parts = {"gate_up": 2 * inner} if self.kind == "phi3" else {"gate": inner, "up": inner}
            yield from ((f"{block}{name}_proj.weight", (n, hidden)) for name, n in parts.items())
            yield f"{block}down_proj.weight", (hidden, inner)

    def _gguf_tensors(self):
        c, tensors = self.config, dict(self.weights)
        for name in list(tensors):
            values = tensors[name]
            if ".experts." in name:
                start, _, end = name.rpartition(".experts.")
                stack = f"{start}.experts.{end.partition('.')[2]}"
                tensors[stack] = np.stack([*tensors.get(stack, []), tensors.pop(name)])
            elif "kv_b_proj" in name:
                heads = tensors.pop(name).reshape(c["num_attention_heads"], -1, values.shape[1])
                keys, values = np.split(heads, [c["qk_nope_head_dim"]], axis=1)
                tensors[name.replace("kv_b", "k_b")] = keys.swapaxes(1, 2)
                tensors[name.replace("kv_b", "v_b")] = values
            elif "input_linear" in name:
                for part, half in zip(
                    ("gate", "up"), np.split(tensors.pop(name), 2, 1), strict=True
                ):
                    stack = f"mlp.experts.{part}_proj"
                    tensors[name.replace("block_sparse_moe.input_linear", stack)] = half
            elif self.kind in PAIRED and ("q_proj" in name or "k_proj" in name):
                tensors[name] = self.paired(values)
            elif self.kind == "gemma3_text" and "norm" in name:
                tensors[name] = values + 1
        architecture = {v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[self.architecture]
        names = gguf.get_tensor_name_map(architecture, c["num_hidden_layers"])
        for name, values in tensors.items():
            name = name.replace("correction_bias", "correction.bias")
            yield names.get_name(name, (".weight", ".bias")), np.ascontiguousarray(values)
        for length in ("long", "short"):
            if factors := (c.get("rope_scaling") or {}).get(f"{length}_factor"):
                yield f"rope_factors_{length}.weight", np.float32(factors)


MERGED = {
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
}


def checksum(path):
    """Of the names, shapes and bytes of a GGUF file's tensors, with merged projections apart."""
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    for name in list(tensors):
        if (kind := name.split(".")[-2]) in MERGED:
            rows = tensors[name].shape[-2] // 2
            if kind == "attn_qkv_gate":
                rows = len(tensors[name.replace(kind, "ssm_conv1d")])
            halves = np.split(tensors.pop(name), [rows], axis=-2)
            tensors |= {name.replace(kind, part): halves[i] for i, part in enumerate(MERGED[kind])}
    entries = (
        f"{name}{data.shape}".encode() + data.tobytes() for name, data in sorted(tensors.items())
    )
    return zlib.crc32(b"".join(entries))


def kl(expected, actual):
    p, q = (
        x - np.logaddexp.reduce(x, -1, keepdims=True) for x in map(np.float64, (expected, actual))
    )
    return (np.exp(p) * (p - q)).sum(-1).mean()


def longrope(pairs, original):
    long, short = (np.geomspace(1, top, pairs).round(2).tolist() for top in (30, 3))
    scaling = {"type": "longrope", "long_factor": long, "short_factor": short}
    return {
        "model_type": "phi3",
        "original_max_position_embeddings": original,
        "rope_scaling": scaling,
    }


YARN = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 64}
WINDOW = {"sliding_window": 40}
MOE = {"moe_intermediate_size": 32, "num_experts_per_tok": 3}
QWEN_MOE = MOE | {"model_type": "qwen3_moe", "num_experts": 8, "head_dim": 32}
GEMMA = WINDOW | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 7,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e3,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
LITE = MOE | {
    "model_type": "deepseek_v2",
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
GROUPS = {"q_lora_rank": 32, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
V2 = LITE | GROUPS | {"topk_method": "group_limited_greedy"}
V3 = V2 | {
    "model_type": "deepseek_v3",
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "n_shared_experts": 1,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
ODD = {"kv_lora_rank": 20, "qk_nope_head_dim": 7, "qk_rope_head_dim": 6, "v_head_dim": 9}
# Its query scale is 1 throughout the original context, which is as long as the tests' own.
MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 16.0,
    "original_max_position_embeddings": 512,
    "beta_fast": 16.0,
    "beta_slow": 2.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.5,
    "llama_4_scaling_beta": 0.1,
}
MINISTRAL3 = {
    "model_type": "ministral3",
    "head_dim": 32,
    "max_position_embeddings": 8192,
    "rope_parameters": MINISTRAL3_ROPE,
}
SMOLLM3 = {"model_type": "smollm3", "num_hidden_layers": 5, "tie_word_embeddings": True}
# The epsilon is large enough to matter beside the residual stream.
GRANITE = {
    "model_type": "granite",
    "rms_norm_eps": 0.05,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.125,
    "logits_scaling": 0.6,
}
GRANITE_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 32}
# llama.cpp knows that GLM's router is a sigmoid only by the published model's sizes, so it misreads
# its own converter's file of this one.
GLM = LITE | {
    "model_type": "glm4_moe_lite",
    "q_lora_rank": 32,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
    "rope_scaling": None,
}
VARIANTS = {
    "mistral": ({"model_type": "mistral", "sliding_window": None}, {}),
    "mistral-window": ({"model_type": "mistral"} | WINDOW, {"llama.attention.sliding_window": 40}),
    "ministral3": (MINISTRAL3, {}),
    "smollm3": (SMOLLM3, {}),
    "smollm3-window": (
        SMOLLM3 | WINDOW | {"no_rope_layers": [0, 1, 1, 0, 0], "use_sliding_window": True},
        None,
    ),
    "granite": (GRANITE, {}),
    "granite-moe": (GRANITE | GRANITE_EXPERTS | {"model_type": "granitemoe"}, {}),
    "qwen2": ({"model_type": "qwen2", "rope_scaling": YARN} | WINDOW, {}),
    "qwen2-window": (
        {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1} | WINDOW,
        None,
    ),
    "qwen3": ({"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True}, {}),
    "qwen3-moe": (QWEN_MOE | {"norm_topk_prob": True}, {}),
    "qwen3-moe-plain": (QWEN_MOE, {"qwen3moe.expert_weights_norm": False}),
    "qwen3-moe-mixed": (QWEN_MOE | {"mlp_only_layers": [0]}, None),
    "gemma3": (GEMMA, {}),
    "gemma3-capped": (
        GEMMA
        | {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8, "sliding_window_pattern": 2},
        {"gemma3.attention.scale": 8**-0.5, "gemma3.attention.sliding_window_pattern": 2},
    ),
    "phi3-long": (longrope(8, 64) | WINDOW, {}),
    "phi3-short": (longrope(6, 512) | {"partial_rotary_factor": 0.75}, {}),
    "deepseek-v2-lite": (LITE, {}),
    "deepseek-v2": (V2, {}),
    "deepseek-v3": (V3, {}),
    "deepseek-v3-odd": (V3 | ODD | {"norm_topk_prob": False, "rope_scaling": YARN}, {}),
    "deepseek-v3-halves": (V3 | {"rope_interleave": False}, None),
    "glm4-moe-lite": (GLM, {}),
}
# The families that are built unlike the others have a module each.
BUILDERS = dict.fromkeys(qwen35.VARIANTS, qwen35.Qwen35) | dict.fromkeys(
    gemma4.VARIANTS, gemma4.Gemma4
)
VARIANTS |= {name: (config, {}) for name, config in (qwen35.VARIANTS | gemma4.VARIANTS).items()}
BUILDERS |= dict.fromkeys(gpt_oss.VARIANTS, gpt_oss.GptOss) | dict.fromkeys(lfm.VARIANTS, lfm.Lfm)
BUILDERS |= dict.fromkeys(gpt2.VARIANTS, gpt2.Gpt2)
VARIANTS |= gpt_oss.VARIANTS | lfm.VARIANTS | gpt2.VARIANTS


def is_recurrent(name: str) -> bool:
    return name.startswith(("qwen35", "lfm"))


def can_shift(name: str) -> bool:
    """No token can be taken out of a recurrent state, or moved from a learned position."""
    return not is_recurrent(name) and not name.startswith("gpt2")


def family(name, **changes):
    overrides, lost = VARIANTS[name]
    return BUILDERS.get(name, Family)(overrides | changes, name=name, lost=lost)
