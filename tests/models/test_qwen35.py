"""Qwen3.5 beyond what every architecture is tested for: its features, forms and adapters."""

import gguf
import pytest

import adapters
import checks
from changes import as_folder, as_gguf
from checks import divergence
from families import family
from qwen35_cases import ABLATIONS, FORMS, publish, unmerge
from recorded import BOUND, bound
from rushlight import Model, ModelLoadError, convert


@pytest.mark.parametrize("feature", ABLATIONS)
def test_leaving_a_feature_out_misses_the_bound_tenfold(feature, tmp_path):
    name, change = ABLATIONS[feature]
    assert divergence(name, as_folder(change)(family(name), tmp_path)) > 10 * BOUND


@pytest.mark.parametrize("form", FORMS)
def test_every_published_form_matches_transformers(form, tmp_path):
    name, write = FORMS[form]
    assert divergence(name, write(family(name), tmp_path / "model")) < bound(name)


@pytest.mark.parametrize(
    "form",
    [
        "published",
        "a tensor for each expert",
        "GGUF with a prediction block",
        "GGUF with separate projections",
    ],
)
def test_a_published_form_converts_to_its_text_model(form, tmp_path):
    name, write = FORMS[form]
    convert(write(family(name), tmp_path / "model"), path := tmp_path / "out.gguf", quantize="f32")
    assert divergence(name, path) < bound(name)
    assert not any("visual" in tensor.name for tensor in gguf.GGUFReader(path).tensors)


@pytest.mark.parametrize("name", ["qwen35", "qwen35-moe", "qwen35-odd"])
def test_a_gguf_file_runs_on_candle(name, tmp_path):
    path = family(name).write_gguf(tmp_path / "model.gguf")
    assert divergence(name, path, device="candle-cpu") < bound(name)


# llama.cpp is at 0.013 and 0.043 on these: the tiny delta rule magnifies any rounding.
@pytest.mark.parametrize(("name", "limit"), [("qwen35", 0.05), ("qwen35-moe", 0.15)])
def test_q8_0_weights_are_near(name, limit, tmp_path):
    checks.assert_q8_0_is_near(name, tmp_path, limit)


def test_the_tensors_that_llama_cpp_needs_in_f32_are_never_quantized(tmp_path):
    formats = checks.formats_in_q4_k_m("qwen35-moe", tmp_path)
    names = ["ssm_conv1d.weight", "ssm_a", "ssm_dt.bias", "ffn_gate_inp_shexp.weight"]
    assert {formats[f"blk.0.{name}"] for name in names} == {"F32"}
    assert formats["blk.0.attn_qkv.weight"] != "F32"


@pytest.mark.parametrize("name", ["qwen35", "qwen35-halves"])
def test_an_adapter_in_any_file_agrees_with_peft(name, tmp_path):
    checks.assert_every_adapter_file_agrees(name, publish, tmp_path)


def test_an_adapter_fits_separate_projections_too(tmp_path):
    adapter = adapters.VARIANTS["qwen35"]()
    base = as_gguf(unmerge)(adapter.base, tmp_path / "model.gguf")
    for lora in (adapter.write_folder(tmp_path / "lora"), adapter.write_gguf(tmp_path / "l.gguf")):
        assert checks.adapted_divergence("qwen35", base, lora) < 2e-5


def test_an_image_is_refused_by_name(tmp_path):
    checks.assert_media_are_refused(as_folder(publish)(family("qwen35"), tmp_path))


def test_a_shift_is_refused_by_name(tmp_path):
    with Model.load(family("qwen35-odd").write_folder(tmp_path)) as model:
        with pytest.raises(ValueError, match="shift"):
            model.generate([5, 6], overflow="shift", max_tokens=1)
        assert len(model.generate([5, 6], max_tokens=1, ignore_eos=True).tokens) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer_types": ["linear_attention", "mamba", "full_attention"]}, "mamba"),
        ({"hidden_act": "relu"}, "hidden_act"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, cause, tmp_path):
    source = family("qwen35-odd")
    source.config |= changes
    with pytest.raises(ModelLoadError, match=cause):
        Model.load(source.write_folder(tmp_path))
