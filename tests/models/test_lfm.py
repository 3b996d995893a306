"""LFM2 and LFM3 beyond what every architecture is tested for: features, forms and adapters."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import pytest

import checks
from changes import as_folder
from checks import divergence, logits
from families import family, kl
from lfm import layers
from lfm_cases import add_vision_tower
from recorded import BOUND, bound
from rushlight import Model, ModelLoadError, convert


@pytest.mark.parametrize("name", ["lfm2-odd", "lfm2-moe-plain", "lfm3-odd"])
def test_what_llama_cpp_lacks_survives_converting(name: str, tmp_path: Path) -> None:
    convert(family(name).write_folder(tmp_path / "model"), tmp_path / "out.gguf", quantize="f32")
    assert divergence(name, tmp_path / "out.gguf") < bound(name)


def test_a_window_in_gguf_is_that_of_all_attention(tmp_path: Path) -> None:
    metadata = {"lfm2.attention.sliding_window": 40}
    windowed = logits(family("lfm2").write_gguf(tmp_path / "window.gguf", metadata=metadata))
    full = logits(family("lfm2").write_gguf(tmp_path / "full.gguf"))
    assert np.array_equal(windowed[:40], full[:40])
    assert not np.array_equal(windowed[40], full[40])
    assert kl(full[100:], windowed[100:]) > 10 * BOUND


@pytest.mark.parametrize(("name", "limit"), [("lfm2", 0.02), ("lfm2-moe", 0.05), ("lfm3", 0.05)])
def test_q8_0_weights_are_near(name: str, limit: float, tmp_path: Path) -> None:
    checks.assert_q8_0_is_near(name, tmp_path, limit)


def test_the_tensors_that_llama_cpp_needs_in_f32_are_never_quantized(tmp_path: Path) -> None:
    formats = checks.formats_in_q4_k_m("lfm2-moe", tmp_path)
    names = ["shortconv.conv.weight", "exp_probs_b.bias", "ffn_gate_inp.weight"]
    assert {formats[f"blk.2.{name}"] for name in names} == {"F32"}
    assert formats["blk.2.shortconv.in_proj.weight"] != "F32"


@pytest.mark.parametrize("name", ["lfm2", "lfm3"])
def test_an_adapter_in_any_file_agrees_with_peft(name: str, tmp_path: Path) -> None:
    checks.assert_every_adapter_file_agrees(name, add_vision_tower, tmp_path)


def test_a_vision_tower_is_left_out_and_an_image_is_refused(tmp_path: Path) -> None:
    folder = as_folder(add_vision_tower)(family("lfm3"), tmp_path / "model")
    checks.assert_media_are_refused(folder)
    convert(folder, tmp_path / "out.gguf")
    names = [tensor.name for tensor in gguf.GGUFReader(tmp_path / "out.gguf").tensors]
    assert len(names) == len(family("lfm3").weights) + len(["rope_freqs"])


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("lfm2", {"layer_types": 6 * ["mamba"]}, "layer_types has mamba"),
        ("lfm2", layers("ccscfc"), "sliding_attention"),
        ("lfm2", layers("ccf"), "layer_types has no layer 3"),
        ("lfm2", layers("cccccc"), "no layer has attention"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache is 1"),
        ("lfm2", {"num_hidden_layers": 2**28}, "layers.6.operator_norm.weight is missing"),
        ("lfm2", {"architectures": ["Lfm2BidirectionalModel"]}, "Bidirectional.*causal"),
        ("lfm2", {"text_config": {"model_type": "lfm2_moe"}}, "text_config.model_type"),
        ("lfm2-moe", {"use_expert_bias": False}, "expert_bias has no place"),
        ("lfm3", {"architectures": ["D1Model"]}, "D1Model.*causal"),
        ("lfm3", {"use_sandwich_norm": False}, "norm.weight has no place"),
        ("lfm3", {"use_attention_gate": False}, "g_proj.weight has no place"),
        ("lfm3", {"sliding_window": None}, "sliding_window is missing"),
        ("lfm3", {"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters must have"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(
    name: str, changes: dict[str, Any], cause: str, tmp_path: Path
) -> None:
    source = family(name)
    source.config |= changes
    with pytest.raises(ModelLoadError, match=cause):
        Model.load(source.write_folder(tmp_path))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("lfm2", "lfm2.attention.causal", False),
        ("lfm2", "lfm2.attention.head_count_kv", [0, 0, 2, 0, 1, 0]),
        ("lfm2", "lfm2.attention.head_count_kv", [0, 0, 2]),
        ("lfm2", "lfm2.shortconv.l_cache", None),
        ("lfm2-moe", "lfm2moe.expert_gating_func", 1),
        ("lfm2-moe", "lfm2moe.attention.sliding_window", 40),
        ("lfm3", "lfm3.attention.sliding_window_pattern", None),
        ("lfm3", "lfm3.rope.freq_base_swa", None),
    ],
)
def test_so_is_a_key_of_gguf(name: str, key: str, value: Any, tmp_path: Path) -> None:
    with pytest.raises(ModelLoadError, match=key):
        Model.load(family(name).write_gguf(tmp_path / "model.gguf", metadata={key: value}))
