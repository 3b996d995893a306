"""Ways to change a tiny model before it is written: to leave a feature out, or to store it anew.

A change is a function that alters a model in place. A *form* is a function that writes a model to
a path in another way than usual, and must leave its logits as they were.
"""

import re

import numpy as np


def setting(**settings):
    return lambda source: source.config.update(settings)


def edit(pattern, function):
    """Replaces each tensor whose name has a match for `pattern` with a function of it."""

    def change(source):
        names = [name for name in source.weights if re.search(pattern, name)]
        assert names, pattern
        for name in names:
            source.weights[name] = np.ascontiguousarray(function(source.weights[name]), np.float32)

    return change


def fill(pattern, value):
    return edit(pattern, lambda values: np.full_like(values, value))


def add_random(source, shapes):
    rng = np.random.RandomState(7)
    for name, shape in shapes.items():
        source.weights[name] = np.array(0.2 * rng.standard_normal(shape), np.float32)


def as_folder(*changes):
    def form(source, path):
        for change in changes:
            change(source)
        return source.write_folder(path)

    return form


def as_gguf(*changes, metadata=None):
    def form(source, path):
        for change in changes:
            change(source)
        return source.write_gguf(path, metadata=metadata)

    return form


def wrap(source, encoders, tensors):
    """Makes a text model the `language_model` of a multimodal one, with its encoders' tensors."""
    text = dict(source.config)
    source.config = encoders | {
        "architectures": [
            text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
        ],
        "model_type": text["model_type"].removesuffix("_text"),
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
    }
    source.weights = {in_wrapper(name): values for name, values in source.weights.items()}
    add_random(source, tensors)


def in_wrapper(name):
    return re.sub(r"^model\.", "model.language_model.", name)


def enlarge_residual(source):
    """Scales a Gemma's residual stream past 65,504, the largest F16, and keeps its logits.

    Trained Gemmas' streams are as large. The weights themselves still fit in F16.
    """
    factor = 2**14
    source.config["tie_word_embeddings"] = False
    source.weights["lm_head.weight"] = source.weights["model.embed_tokens.weight"].copy()
    offset = source.config["model_type"] == "gemma3_text"  # Its norms are stored less 1.
    edit(r"embed_tokens\.", lambda values: values * factor)(source)
    edit(r"post_.*norm\.", lambda values: (values + offset) * factor - offset)(source)
    if source.config.get("hidden_size_per_layer_input"):
        # This gate reads the stream with no norm in between.
        edit("per_layer_input_gate", lambda values: values / factor)(source)
