"""GPT-2 with a feature left out, and in each form that it is published in.

tests/oracles/cases.py checks them against transformers and llama.cpp.
"""

import numpy as np

from changes import as_folder, as_gguf, edit, fill, setting
from gpt2 import Gpt2
from relatives_cases import without

ABLATIONS = {
    "the positions": ("gpt2", fill("wpe", 0)),
    "the first position": ("gpt2", edit("wpe", lambda rows: np.roll(rows, 1, 0))),
    "the norms' biases": ("gpt2", fill(r"ln_\d\.bias", 0)),
    "the last norm's bias": ("gpt2", fill(r"ln_f\.bias", 0)),
    "the projections' biases": ("gpt2", fill(r"\.c_.*\.bias", 0)),
    "the transposing of a square matrix": ("gpt2", edit(r"attn\.c_proj", np.transpose)),
    "the epsilon": ("gpt2", without("layer_norm_epsilon")),
    "unscaled scores": ("gpt2-scaled", without("scale_attn_weights")),
    "a scale for each layer": ("gpt2-scaled", without("scale_attn_by_inverse_layer_idx")),
}


def as_first_published(source: Gpt2) -> None:
    """OpenAI's own checkpoints have no prefix, and each layer's causal mask as a tensor."""
    source.weights = {k.removeprefix("transformer."): w for k, w in source.weights.items()}
    mask = np.tril(np.ones((1, 1, 512, 512), np.float32))
    source.weights |= {f"h.{layer}.attn.bias": mask for layer in range(2)}


def copy_classifier(source: Gpt2) -> None:
    source.weights["lm_head.weight"] = source.weights["transformer.wte.weight"]


def use_usual_keys(source: Gpt2) -> None:
    without("n_embd", "n_head", "n_layer", "n_positions")(source)
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    setting(**sizes, max_position_embeddings=512)(source)


def offset_embeddings(source: Gpt2) -> None:
    """Every norm takes the mean away again."""
    edit("wpe", lambda rows: rows + 3)(source)


FORMS = {
    "as first published": ("gpt2", as_folder(as_first_published)),
    "with a copy of the embeddings": ("gpt2", as_folder(copy_classifier)),
    "with a copy of them in GGUF": ("gpt2", as_gguf(copy_classifier)),
    "with the usual keys for its sizes": ("gpt2", as_folder(use_usual_keys)),
    "with embeddings that are far from centred": ("gpt2", as_folder(offset_embeddings)),
    "with attention that is reordered": ("gpt2", as_folder(setting(reorder_and_upcast_attn=True))),
}
