"""Tiny LFM2, LFM2-MoE and LFM3 models, and how llama.cpp's converter lays them out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from family_base import FamilyBase, renamed

Shapes = dict[str, tuple[int, ...]]
Floats = NDArray[np.float32]

CLASSES = {"lfm2": "Lfm2", "lfm2_moe": "Lfm2Moe", "lfm3": "Lfm3"}
PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"}
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "lm_head": "output",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    **{f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{p}_{norm}": f"attn_{p}_norm" for p in "qk" for norm in ("norm", "layernorm")},
    **dict.fromkeys(["self_attn.o_proj", "self_attn.out_proj"], "attn_output"),
    "self_attn.g_proj": "attn_gate",
    **{f"feed_forward.{w}": f"ffn_{part}" for w, part in PROJECTIONS.items()},
    **{f"feed_forward.experts.{w}": f"ffn_{part}_exps" for w, part in PROJECTIONS.items()},
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
}


@dataclass
class Lfm(FamilyBase):
    def __post_init__(self) -> None:
        self.kind = self.overrides["model_type"]
        self.architecture = self.kind.replace("_", "")
        final_norm = "output_norm" if self.kind == "lfm3" else "token_embd_norm"
        self.names = GGUF_NAMES | {"model.embedding_norm": final_norm}
        self.overrides = self.overrides | {
            "architectures": [f"{CLASSES[self.kind]}ForCausalLM"],
            "num_hidden_layers": len(self.overrides["layer_types"]),
            "pad_token_id": 0,
            "bos_token_id": 1,
        }
        super().__post_init__()
        del self.config["rms_norm_eps"]
        if self.kind == "lfm3":
            del self.config["rope_theta"]
        for name, values in self.weights.items():
            # A convolution's output is a product of three projections, and would drown attention's.
            if "conv.out_proj" in name:
                values /= 6
            elif "conv.conv.bias" in name or "in_proj.bias" in name:
                values *= 8
            elif "self_attn.out_proj" in name:
                values *= 2
            elif "w2" in name:
                values /= 2

    def _shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        c, hidden = self.config, self.config["hidden_size"]
        norms = ["operator_norm", "ffn_norm"]
        norms += [f"post_{name}" for name in norms if c.get("use_sandwich_norm")]
        yield "model.embed_tokens.weight", (c["vocab_size"], hidden)
        for layer, kind in enumerate(c["layer_types"]):
            block: Shapes = {f"{name}.weight": (hidden,) for name in norms}
            block |= self._convolution() if kind == "conv" else self._attention()
            block |= {f"feed_forward.{k}": v for k, v in self._feed_forward(layer).items()}
            yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in block.items())
        yield "model.embedding_norm.weight", (hidden,)
        if not c["tie_word_embeddings"]:
            yield "lm_head.weight", (c["vocab_size"], hidden)

    def _convolution(self) -> Shapes:
        c, hidden = self.config, self.config["hidden_size"]
        parts: Shapes = {
            "in_proj": (3 * hidden, hidden),
            "conv": (hidden, 1, c["conv_L_cache"]),
            "out_proj": (hidden, hidden),
        }
        biases = {f"conv.{name}.bias": shape[:1] for name, shape in parts.items() if c["conv_bias"]}
        return {f"conv.{name}.weight": shape for name, shape in parts.items()} | biases

    def _attention(self) -> Shapes:
        c, hidden, size = self.config, self.config["hidden_size"], self.head_size
        queries, keys = (size * c[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
        out, norm = ("o", "norm") if self.kind == "lfm3" else ("out", "layernorm")
        shapes: Shapes = {
            "q_proj": (queries, hidden),
            **dict.fromkeys(["k_proj", "v_proj"], (keys, hidden)),
            f"{out}_proj": (hidden, queries),
            **dict.fromkeys([f"q_{norm}", f"k_{norm}"], (size,)),
        }
        if c.get("use_attention_gate"):
            shapes["g_proj"] = (c["num_attention_heads"], hidden)
        return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}

    def _feed_forward(self, layer: int) -> Shapes:
        c, hidden = self.config, self.config["hidden_size"]
        shapes: Shapes = {}
        blocks = {"": c["intermediate_size"]}
        if c.get("block_auto_adjust_ff_dim"):
            inner = int(c["block_ffn_dim_multiplier"] * (2 * c["block_ff_dim"] // 3))
            blocks = {"": inner + -inner % c["block_multiple_of"]}
        if layer >= c.get("num_dense_layers", layer + 1):
            experts = c["num_experts"]
            blocks = {f"experts.{index}.": c["moe_intermediate_size"] for index in range(experts)}
            shapes["gate.weight"] = (experts, hidden)
            if c["use_expert_bias"]:
                shapes["expert_bias"] = (experts,)
        for block, inner in blocks.items():
            shapes |= {f"{block}{name}.weight": (inner, hidden) for name in ("w1", "w3")}
            shapes[f"{block}w2.weight"] = (hidden, inner)
        return shapes

    def gguf_pair(self, name: str, a: Floats, b: Floats) -> tuple[str, Floats, Floats]:
        return renamed(name, self.names), a, b

    def _gguf_tensors(self) -> Iterator[tuple[str, Floats]]:
        stacks: dict[str, list[Floats]] = {}
        for name, values in self.weights.items():
            if ".experts." in name:
                start, _, end = name.partition(".experts.")
                stacks.setdefault(f"{start}.experts.{end.partition('.')[2]}", []).append(values)
            else:
                yield renamed(name, self.names), values.squeeze()
        yield from ((renamed(name, self.names), np.stack(each)) for name, each in stacks.items())
        if self.kind == "lfm3":
            share = self.config["rope_parameters"]["full_attention"]["partial_rotary_factor"]
            pairs = np.arange(self.head_size // 2)
            yield "rope_freqs.weight", np.where(pairs < share * len(pairs), 1, 1e30).astype("f4")


def layers(letters: str) -> dict[str, Any]:
    kinds = {"c": "conv", "f": "full_attention", "s": "sliding_attention"}
    return {"layer_types": [kinds[letter] for letter in letters]}


def ropes(full: float = 1e3, sliding: float = 50.0, share: float = 0.5) -> dict[str, Any]:
    proportional = {"rope_type": "proportional", "rope_theta": full, "partial_rotary_factor": share}
    default = {"rope_type": "default", "rope_theta": sliding}
    return {"rope_parameters": {"full_attention": proportional, "sliding_attention": default}}


# The epsilon is large enough to matter.
COMMON = {"conv_L_cache": 3, "conv_bias": False, "norm_eps": 0.01, "tie_word_embeddings": True}
# Its feed-forward block is 96 wide.
ADJUSTED = {"block_ff_dim": 100, "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.25}
ADJUSTED |= {"intermediate_size": 7, "block_auto_adjust_ff_dim": True}
LFM2 = COMMON | ADJUSTED | layers("ccfcfc") | {"model_type": "lfm2"}
ODD = {"hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 3}
ODD |= {"num_key_value_heads": 1, "tie_word_embeddings": False}
EXPERTS = {
    "model_type": "lfm2_moe",
    "num_dense_layers": 1,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "use_expert_bias": True,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
PLAIN_ROUTER = {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 0.6}
LFM3 = COMMON | ropes() | {"model_type": "lfm3", "conv_L_cache": 7, "head_dim": 32}
LFM3 |= {"sliding_window": 40, "use_sandwich_norm": True, "use_attention_gate": True}
PLAIN_BLOCKS = {"use_sandwich_norm": False, "use_attention_gate": False}
UNADJUSTED = {"model_type": "lfm2", "block_auto_adjust_ff_dim": False}
VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any] | None]] = {
    "lfm2": (LFM2, {}),
    "lfm2-odd": (COMMON | ODD | UNADJUSTED | layers("fcc") | {"conv_bias": True}, None),
    "lfm2-moe": (COMMON | EXPERTS | layers("cfcf"), {}),
    "lfm2-moe-plain": (COMMON | EXPERTS | PLAIN_ROUTER | layers("cf") | {"conv_L_cache": 2}, None),
    "lfm3": (LFM3 | layers("ccfcscf"), {}),
    "lfm3-odd": (LFM3 | ODD | PLAIN_BLOCKS | layers("sfc") | {"head_dim": 24}, None),
}
