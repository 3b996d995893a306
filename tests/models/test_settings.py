"""A setting that changes the result is honoured or refused by name, and never ignored."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import tiny
from checks import logits
from families import EXPECTED, POSITIONS, family, kl
from recorded import bound
from rushlight import Model, ModelLoadError, Tokenizer, _core, convert
from setting_cases import (
    AFTER_CONTROL_TOKEN,
    LEGACY_MODEL_TYPES,
    PRE_TOKENIZERS,
    WORDS,
    YARN_CASES,
    write_non_legacy_tokenizer,
    write_with_pre_tokenizer,
)

RECORDED = json.loads((EXPECTED / "settings.json").read_text())
YARN_LOGITS = dict(np.load(EXPECTED / "yarn.npz"))

# For each of transformers' config classes, variants that have all its features between them.
VARIANT_OF = {
    "llama": "mistral",
    "mistral": "mistral-window",
    "ministral": "mistral-window",
    "ministral3": "ministral3",
    "smollm3": "smollm3-window",
    "granite": "granite",
    "granitemoe": "granite-moe",
    "qwen2": "qwen2-window",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3-moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35-moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4-moe gemma4-e",
    "phi3": "phi3-long",
    "deepseek_v2": "deepseek-v2",
    "deepseek_v3": "deepseek-v3",
    "glm4_moe_lite": "glm4-moe-lite",
    "gpt_oss": "gpt-oss-moe",
    "lfm2": "lfm2 lfm2-odd",
    "lfm2_moe": "lfm2-moe",
    "lfm3": "lfm3",
    "gpt2": "gpt2",
}
# Settings without which others aren't looked at.
SWITCHES: dict[str, dict[str, Any]] = {
    "qwen3": {"use_sliding_window": True},
    "qwen3_moe": {"use_sliding_window": True},
    "glm4_moe_lite": {"n_group": 2},
}
FOR_TRAINING = {"initializer_range", "attention_dropout", "resid_pdrop", "embd_pdrop"}
FOR_TRAINING |= {"pretraining_tp", "output_router_logits", "router_aux_loss_coef", "use_cache"}
FOR_TRAINING |= {"attn_pdrop"}
FOR_THE_TOKENIZER = {"bos_token_id", "eos_token_id", "pad_token_id"}
# These only say which tensors there are, and of what shape. Every tensor is used or refused.
SHOWN_BY_TENSORS = {"vocab_size", "attention_bias", "mlp_bias", "conv_bias"}
SUMMARY = ["type", "use_proj", "activation", "proj_to_labels", "first_dropout"]
NO_EFFECT_IN = {
    # The summary is the head for multiple choice. Upcasting changes nothing in F32.
    "gpt2": {"reorder_and_upcast_attn", *(f"summary_{name}" for name in SUMMARY)},
    "qwen3_moe": {"decoder_sparse_step", "mlp_only_layers"},  # Shown by tensors too.
    "gemma4_text": {"vocab_size_per_layer_input"},  # Likewise.
    # Latent attention has keys and values for every head, of sizes that other keys give.
    "deepseek_v2": {"num_key_value_heads", "head_dim"},
    "deepseek_v3": {"num_key_value_heads"},
    "glm4_moe_lite": {"num_key_value_heads"},
}


def test_every_recorded_config_class_has_a_variant() -> None:
    assert {f"keys {kind}" for kind in VARIANT_OF} == {it for it in RECORDED if "keys" in it}


def unread_keys(kind: str, variant: str, keys: set[str], folder: Path) -> set[str]:
    """A key is read if a value that means nothing is refused by the key's name."""
    source = family(variant)
    config = source.config | {"model_type": kind} | SWITCHES.get(kind, {})
    source.write_folder(folder)

    def problem(changes: dict[str, str]) -> str:
        (folder / "config.json").write_text(json.dumps(config | changes))
        return _core.inspect(folder)["problem"] or ""

    assert not problem({})
    return {key for key in keys if key not in problem({key: "nonsense"})}


@pytest.mark.parametrize("kind", VARIANT_OF)
def test_each_key_of_a_config_class_is_read_or_has_no_effect(kind: str, tmp_path: Path) -> None:
    keys = set(RECORDED[f"keys {kind}"]) - FOR_TRAINING - FOR_THE_TOKENIZER - SHOWN_BY_TENSORS
    for variant in VARIANT_OF[kind].split():
        keys = unread_keys(kind, variant, keys, tmp_path / variant)
    assert keys == NO_EFFECT_IN.get(kind, set())


@pytest.mark.parametrize("case", YARN_CASES)
def test_yarns_magnitude_is_the_peers_and_survives_converting(case: str, tmp_path: Path) -> None:
    name, write = YARN_CASES[case]
    convert(path := write(family(name), tmp_path / "model"), tmp_path / "out.gguf", quantize="f32")
    for model in (path, tmp_path / "out.gguf"):
        assert kl(YARN_LOGITS[case], logits(model)[POSITIONS[-4:]]) < 5 * bound(name)


def test_a_file_from_the_first_converter_keeps_its_yarn_magnitude(tmp_path: Path) -> None:
    metadata = {"qwen2.rope.scaling.yarn_attn_factor": 0.8, "general.file_type": 0}
    old = family("qwen2").write_gguf(tmp_path / "old.gguf", metadata=metadata)
    convert(old, new := tmp_path / "new.gguf", quantize="f32")
    for path in (old, new):
        assert kl(YARN_LOGITS["attention_factor"], logits(path)[POSITIONS[-4:]]) < bound("qwen2")


@pytest.mark.parametrize("kind", LEGACY_MODEL_TYPES)
def test_text_after_a_control_token_has_transformers_ids(kind: str, tmp_path: Path) -> None:
    tokenizer = Tokenizer.load(write_non_legacy_tokenizer(tmp_path, kind))
    assert tokenizer.encode(AFTER_CONTROL_TOKEN, special=True) == RECORDED[f"legacy {kind}"]


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_a_pre_tokenizer_gives_llama_cpps_ids(name: str, tmp_path: Path) -> None:
    tokenizer = Tokenizer.load(write_with_pre_tokenizer(tmp_path / "model.gguf", name))
    assert tokenizer.encode(WORDS, add_bos=True) == RECORDED[f"pre {name}"]


def with_pooling(folder: Path, settings: dict[str, Any], source: Any = None) -> Path:
    (source or family("qwen3")).write_folder(folder)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("settings", "mode"),
    [
        ({"pooling_mode": "lasttoken"}, "last"),
        ({"pooling_mode": ["mean"], "pooling_mode_lasttoken": True}, "mean"),
        ({"pooling_mode": "cls"}, "cls"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
    ],
)
def test_a_models_own_pooling_is_used(settings: dict[str, Any], mode: Any, tmp_path: Path) -> None:
    convert(folder := with_pooling(tmp_path / "model", settings), tmp_path / "out.gguf")
    for path in (folder, tmp_path / "out.gguf"):
        with Model.load(path) as model:
            assert model.info.pooling == mode
            assert np.array_equal(model.embed("fox"), model.embed("fox", pooling=mode))


def test_cls_pooling_is_the_first_tokens_state(tmp_path: Path) -> None:
    """The classifier turns that state into the first logits, which other tests check."""
    source = family("mistral")
    with Model.load(source.write_folder(tmp_path)) as model:
        [state] = model.embed([tiny.TOKENS], pooling="cls", normalize=False)
        expected = model.logits(tiny.TOKENS)[0]
    np.testing.assert_allclose(source.weights["lm_head.weight"] @ state, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "mode"),
    [
        ({"pooling_mode": "weightedmean"}, "weightedmean"),
        ({"pooling_mode": ["cls", "mean"]}, r"cls\+mean"),
        ({"pooling_mode_max_tokens": True}, "max"),
    ],
)
def test_another_pooling_is_refused_by_name(
    settings: dict[str, Any], mode: str, tmp_path: Path
) -> None:
    with Model.load(folder := with_pooling(tmp_path / "model", settings)) as model:
        with pytest.raises(ValueError, match=f"model's own pooling.*{mode}"):
            model.embed("fox")
        assert math.isclose(np.linalg.norm(model.embed("fox", pooling="last")), 1, rel_tol=1e-5)
    with pytest.raises(ModelLoadError, match=f"no way to say.*{mode}"):
        convert(folder, tmp_path / "out.gguf")


def test_a_rerankers_pooling_in_gguf_is_refused_by_name(tmp_path: Path) -> None:
    path = family("qwen3").write_gguf(tmp_path / "model.gguf", metadata={"qwen3.pooling_type": 4})
    with Model.load(path) as model, pytest.raises(ValueError, match="rank"):
        model.embed("fox")


@pytest.mark.parametrize("prefix", ["", "model."])
def test_a_checkpoint_without_an_output_matrix_only_embeds(prefix: str, tmp_path: Path) -> None:
    source = family("qwen3", tie_word_embeddings=False)
    with Model.load(whole := source.write_folder(tmp_path / "whole")) as model:
        expected = model.embed("fox", pooling="last")
    del source.weights["lm_head.weight"]
    with pytest.raises(ModelLoadError, match=r"lm_head\.weight is missing"):
        Model.load(source.write_folder(tmp_path / "damaged"))

    source.weights = {prefix + k.removeprefix("model."): w for k, w in source.weights.items()}
    folder = with_pooling(tmp_path / "model", {"pooling_mode": "lasttoken"}, source)
    convert(folder, file := tmp_path / "out.gguf", quantize="f32")
    for path in (folder, file):
        with Model.load(path) as model:
            assert np.array_equal(model.embed("fox"), expected)
            for call in (model.generate, model.logits, model.perplexity):
                with pytest.raises(ValueError, match="no output matrix"):
                    call([5, 6, 7])
    with pytest.raises(ModelLoadError, match=r"draft_model.*no output matrix"):
        Model.load(whole, draft_model=folder)
