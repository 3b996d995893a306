"""Tiny gpt-oss models, and how llama.cpp's converter lays them out.

Where their sizes allow, the experts' weights are numbers that MXFP4 holds exactly, so that the
published form is the same model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from family_base import FamilyBase

GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks",
    "mlp.router": "ffn_gate_inp",
}
# What each of MXFP4's 16 codes stands for.
LEVELS = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK = 32


@dataclass
class GptOss(FamilyBase):
    architecture = "gpt-oss"

    def __post_init__(self) -> None:
        self.overrides = self.overrides | {
            "architectures": ["GptOssForCausalLM"],
            "model_type": "gpt_oss",
        }
        super().__post_init__()
        self.mxfp4: dict[str, NDArray[np.uint8]] = {}
        """The `_blocks` and `_scales` of each stack of experts."""
        rng = np.random.RandomState(self.seed)
        for name, values in self.weights.items():
            if name.endswith("sinks"):
                # From next to nothing, to most of a head's attention.
                values[:] = rng.permutation(np.linspace(2, 8, len(values)))
            elif name.endswith("bias"):
                values[:] = (1.0 if "gate_up" in name else 0.3) * rng.standard_normal(values.shape)
            elif "o_proj" in name:
                values *= 3
            elif ".experts." in name:
                # Gates and what they gate often pass the limit of 7.
                size = (5 if "gate_up" in name else 0.1) / np.sqrt(values.shape[1])
                self._draw_experts(name, size, rng)

    def _draw_experts(self, name: str, size: float, rng: np.random.RandomState) -> None:
        values = self.weights[name]
        experts, columns, rows = values.shape
        if columns % BLOCK:
            values *= size / values.std()
            return
        codes = rng.randint(0, 16, (experts, rows, columns // BLOCK, BLOCK), np.uint8)
        exponents = round(np.log2(size / LEVELS.std())) - rng.randint(0, 2, codes.shape[:3])
        numbers = LEVELS[codes] * np.exp2(exponents[..., None]).astype(np.float32)
        # Zero is written without a sign by whoever quantizes these numbers again.
        values[:] = numbers.reshape(experts, rows, columns).swapaxes(1, 2) + 0
        self.mxfp4[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        self.mxfp4[f"{name}_scales"] = (exponents + 127).astype(np.uint8)

    def _shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        c = self.config
        hidden, inner, experts = c["hidden_size"], c["intermediate_size"], c["num_local_experts"]
        queries, keys = (self.head_size * c[f"num_{n}_heads"] for n in ("attention", "key_value"))
        matrices = {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.router": (experts, hidden),
        }
        block: dict[str, tuple[int, ...]] = {
            **{f"{name}.weight": shape for name, shape in matrices.items()},
            **{f"{name}.bias": shape[:1] for name, shape in matrices.items()},
            **{f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")},
            "self_attn.sinks": (c["num_attention_heads"],),
            # These matrices are transposed, and the gate and the up projection alternate.
            "mlp.experts.gate_up_proj": (experts, hidden, 2 * inner),
            "mlp.experts.gate_up_proj_bias": (experts, 2 * inner),
            "mlp.experts.down_proj": (experts, inner, hidden),
            "mlp.experts.down_proj_bias": (experts, hidden),
        }
        yield "model.embed_tokens.weight", (c["vocab_size"], hidden)
        for layer in range(c["num_hidden_layers"]):
            yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in block.items())
        yield "model.norm.weight", (hidden,)
        yield "lm_head.weight", (c["vocab_size"], hidden)

    def _gguf_tensors(self) -> Iterator[tuple[str, NDArray[np.float32]]]:
        for name, values in self.weights.items():
            ending = "bias" if name.endswith("bias") else "weight"
            stem, prefix = name.removesuffix(f".{ending}"), ""
            if stem.startswith("model.layers."):
                _, _, layer, stem = stem.split(".", 3)
                prefix = f"blk.{layer}."
            if ".experts." not in name:
                yield f"{prefix}{GGUF_NAMES[stem]}.{ending}", values
                continue
            rows = values.swapaxes(1, 2) if ending == "weight" else values
            parts = ["gate", "up"] if "gate_up" in name else ["down"]
            for index, part in enumerate(parts):
                own = np.ascontiguousarray(rows[:, index :: len(parts)])
                yield f"{prefix}ffn_{part}_exps.{ending}", own


def publish(source: GptOss) -> None:
    """Stores the experts in MXFP4, as the hub's files do."""
    kept = {name: w for name, w in source.weights.items() if f"{name}_blocks" not in source.mxfp4}
    source.weights = kept | source.mxfp4
    others = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    source.config["quantization_config"] = {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [*others, "lm_head"],
    }


def yarn(**changes: Any) -> dict[str, Any]:
    scaling = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
    return {"rope_scaling": scaling | {"beta_fast": 32.0, "beta_slow": 1.0} | changes}


COMMON = {"sliding_window": 40, "head_dim": 32, "swiglu_limit": 7.0, "rope_theta": 1e4}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 32}
# Every expert is used, so no near tie among them loosens its bound.
ODD = {
    "num_hidden_layers": 3,
    "hidden_size": 52,
    "intermediate_size": 140,
    "head_dim": 24,
    "num_attention_heads": 6,
    "num_local_experts": 3,
    "num_experts_per_tok": 3,
}
UNUSUAL = {
    "swiglu_limit": 3.0,
    "swiglu_alpha": 0.1,
    "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
}
VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any] | None]] = {
    "gpt-oss-moe": (COMMON | EXPERTS | yarn(truncate=False), {}),
    "gpt-oss-odd": (COMMON | ODD | yarn(), {}),
    "gpt-oss-odd-swiglu": (COMMON | ODD | UNUSUAL | yarn(truncate=False), None),
}
