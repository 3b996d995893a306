"""Tiny GPT-2 models, with weights from a seed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from family_base import FamilyBase

ODD = {"n_embd": 54, "n_head": 3, "n_inner": 77, "n_layer": 3, "n_positions": 515}
SCALED = {"n_layer": 5, "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}
# Each with the metadata that llama.cpp's converter drops, as in families.py.
VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any] | None]] = {
    "gpt2": ({}, {}),
    "gpt2-odd": (ODD | {"activation_function": "gelu", "tie_word_embeddings": False}, None),
    "gpt2-scaled": (SCALED, None),
}
GGUF_NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "lm_head": "output",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}


@dataclass
class Gpt2(FamilyBase):
    architecture = "gpt2"

    def __post_init__(self) -> None:
        self.config = {
            "architectures": ["GPT2LMHeadModel"],
            "model_type": "gpt2",
            "vocab_size": len(self.vocabulary.tokens),
            "n_embd": 64,
            "n_head": 4,
            "n_layer": 2,
            "n_positions": 512,
            "n_ctx": 512,
            # Large enough to matter beside the residual stream.
            "layer_norm_epsilon": 0.03,
            "bos_token_id": 1,
            "eos_token_id": 2,
        } | self.overrides
        rng, self.weights = np.random.RandomState(self.seed), {}
        for name, shape in self._shapes():
            noise = rng.standard_normal(shape)
            if len(shape) == 1:
                values = name.endswith("weight") + 0.2 * noise
            else:
                values = 1.5 * noise / np.sqrt(shape[0] if ".c_" in name else shape[1])
            if "c_attn" in name and self.config.get("scale_attn_weights") is False:
                values /= 2  # The scores stay as large as the other variants'.
            self.weights[name] = values.astype(np.float32)

    def _shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        c, hidden = self.config, self.config["n_embd"]
        inner = c.get("n_inner") or 4 * hidden
        yield "transformer.wte.weight", (c["vocab_size"], hidden)
        yield "transformer.wpe.weight", (c["n_positions"], hidden)
        # A Conv1D has a row for each input.
        block = {
            "ln_1": (hidden,),
            "attn.c_attn": (hidden, 3 * hidden),
            "attn.c_proj": (hidden, hidden),
            "ln_2": (hidden,),
            "mlp.c_fc": (hidden, inner),
            "mlp.c_proj": (inner, hidden),
        }
        modules = {f"h.{n}.{name}": it for n in range(c["n_layer"]) for name, it in block.items()}
        for name, shape in (modules | {"ln_f": (hidden,)}).items():
            yield f"transformer.{name}.weight", shape
            yield f"transformer.{name}.bias", shape[-1:]
        if c.get("tie_word_embeddings") is False:
            yield "lm_head.weight", (c["vocab_size"], hidden)

    def _gguf_tensors(self) -> Iterator[tuple[str, Any]]:
        for name, values in self.weights.items():
            found = re.fullmatch(r"(?:transformer\.)?(?:h\.(\d+)\.)?(.+)(\.weight|\.bias)", name)
            assert found, name
            layer, stem, ending = found.groups("")
            stored = np.ascontiguousarray(values.T if ".c_" in name else values)
            yield (layer and f"blk.{layer}.") + GGUF_NAMES[stem] + ending, stored
