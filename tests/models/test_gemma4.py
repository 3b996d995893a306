"""Gemma 4 beyond what every architecture is tested for: its features, forms and adapters."""

import gguf
import pytest

import adapters
import checks
from changes import as_folder, enlarge_residual
from checks import divergence
from families import family
from gemma4_cases import ABLATIONS, FORMS, add_unused_keys_and_values, publish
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
    "form", ["keys and values in shared layers", "published with experts", "per_layer_config"]
)
def test_a_published_form_converts_to_its_text_model(form, tmp_path):
    name, write = FORMS[form]
    convert(write(family(name), tmp_path / "model"), path := tmp_path / "out.gguf", quantize="f32")
    assert divergence(name, path) < bound(name)
    assert not any("tower" in tensor.name for tensor in gguf.GGUFReader(path).tensors)


@pytest.mark.parametrize("name", ["gemma4-e", "gemma4-dense", "gemma4-moe"])
def test_a_gguf_file_runs_on_candle(name, tmp_path):
    path = family(name).write_gguf(tmp_path / "model.gguf")
    assert divergence(name, path, device="candle-cpu") < bound(name)


@pytest.mark.parametrize("device", ["cpu", "candle-cpu"])
@pytest.mark.parametrize("name", ["gemma3", "gemma4-e", "gemma4-dense"])
def test_the_residual_stream_may_pass_the_largest_f16(name, device, tmp_path):
    """A KL that is NaN is under no bound, so the logits are finite too."""
    folder = as_folder(enlarge_residual)(family(name), tmp_path)
    assert divergence(name, folder, device=device) < bound(name)
    assert divergence(name, folder, device=device, quantize="f16") < BOUND


@pytest.mark.parametrize("name", ["gemma4-e", "gemma4-moe"])
def test_q8_0_weights_are_near(name, tmp_path):
    """llama.cpp is at 0.004 and 0.002 on these."""
    checks.assert_q8_0_is_near(name, tmp_path, 0.02)


def test_the_small_per_layer_projections_keep_at_least_8_bits(tmp_path):
    formats = checks.formats_in_q4_k_m("gemma4-e", tmp_path)
    names = ["per_layer_model_proj", "blk.0.inp_gate", "blk.0.proj"]
    assert {formats[f"{name}.weight"] for name in names} <= {"Q8_0", "F16", "BF16", "F32"}
    assert formats["rope_freqs.weight"] == formats["blk.0.layer_output_scale.weight"] == "F32"
    assert formats["per_layer_token_embd.weight"] != "F32"


@pytest.mark.parametrize("name", ["gemma4-e", "gemma4-keys"])
def test_an_adapter_in_any_file_agrees_with_peft(name, tmp_path):
    checks.assert_every_adapter_file_agrees(name, publish, tmp_path)


def test_an_adapter_may_have_keys_and_values_for_shared_layers(tmp_path):
    """One that was trained while those layers still had the modules. They were never run."""
    adapter = adapters.VARIANTS["gemma4-e"]()
    base = adapter.base.write_folder(tmp_path)
    add_unused_keys_and_values(adapter.base)
    adapter.pairs = adapters.Adapter(adapter.base, ["k_proj", "v_proj"]).pairs | adapter.pairs
    assert "model.layers.8.self_attn.k_proj" in adapter.pairs
    lora = adapter.write_folder(tmp_path / "lora")
    assert checks.adapted_divergence("gemma4-e", base, lora) < 2e-5


def test_an_image_is_refused_by_name(tmp_path):
    checks.assert_media_are_refused(as_folder(publish)(family("gemma4-e"), tmp_path))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"hidden_activation": "relu"}, "hidden_activation"),
        ({"top_k_experts": 9}, "9 of 8 experts"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, cause, tmp_path):
    source = family("gemma4-moe")
    source.config |= changes
    with pytest.raises(ModelLoadError, match=cause):
        Model.load(source.write_folder(tmp_path))
