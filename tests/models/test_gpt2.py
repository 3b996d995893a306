"""GPT-2 beyond what every architecture is tested for: its features, forms and learned positions."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import pytest
import safetensors.numpy

import checks
import samples
import tiny
from checks import divergence, logits
from families import EXPECTED, POSITIONS, family, kl
from recorded import LOGITS, bound
from rushlight import ContextLengthError, Model, ModelLoadError, convert


def test_exact_gelu_and_an_own_inner_size_survive_converting(tmp_path: Path) -> None:
    folder = family("gpt2-odd").write_folder(tmp_path / "exact")
    convert(folder, tmp_path / "out.gguf", quantize="f32")
    assert np.array_equal(logits(tmp_path / "out.gguf"), exact := logits(folder))
    approximate = logits(family("gpt2-odd", activation_function="gelu_new").write_folder(tmp_path))
    assert not np.array_equal(approximate, exact)
    assert kl(LOGITS["gpt2-odd"], exact[POSITIONS]) < bound("gpt2-odd")


def test_scales_that_llama_cpp_would_ignore_are_not_converted(tmp_path: Path) -> None:
    with pytest.raises(ModelLoadError, match=r"no way to say.*attention scale"):
        convert(family("gpt2-scaled").write_folder(tmp_path), tmp_path / "out.gguf")


def test_weights_in_half_precision_are_transposed_too(tmp_path: Path) -> None:
    folder = (source := family("gpt2-odd")).write_folder(tmp_path)
    halves = {name: values.astype(np.float16) for name, values in source.weights.items()}
    safetensors.numpy.save_file(halves, folder / "model.safetensors")
    assert divergence("gpt2-odd", folder) < bound("gpt2-odd")


def test_q8_0_weights_are_near(tmp_path: Path) -> None:
    checks.assert_q8_0_is_near("gpt2", tmp_path, 0.005)


def test_the_positions_are_never_quantized(tmp_path: Path) -> None:
    convert(family("gpt2").write_folder(tmp_path), path := tmp_path / "out.gguf", quantize="q4_k_m")
    formats = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert (formats["position_embd.weight"], formats["blk.0.ffn_up.weight"]) == ("F32", "Q5_0")


@pytest.mark.parametrize("device", ["cpu", "candle-cpu"])
def test_the_context_ends_with_the_last_position(device: str, tmp_path: Path) -> None:
    folder = family("gpt2", n_positions=45).write_folder(tmp_path)
    # Drafts must not go beyond it either. A prompt that repeats gets some from prompt lookup.
    draft = folder if device == "cpu" else None
    with Model.load(folder, device=device, draft_model=draft) as model:
        assert model.info.context_length == 45
        reply = model.generate([5, 6] * 10, max_tokens=99, ignore_eos=True, temperature=0)
        assert (len(reply.tokens), reply.finish_reason) == (25, "length")
        assert len(model.logits(tiny.TOKENS[:45])) == 45
        with pytest.raises(ContextLengthError):
            model.logits(tiny.TOKENS[:46])
        with pytest.raises(ValueError, match=r'overflow="shift".*learned positions'):
            model.generate([5], overflow="shift")
    with pytest.raises(ValueError, match=r"limit is 45.*positions"):
        Model.load(folder, context_length=46)


def test_rope_cannot_be_overridden(tmp_path: Path) -> None:
    with pytest.raises(ModelLoadError, match="no RoPE"):
        Model.load(family("gpt2").write_folder(tmp_path), rope_freq_base=1e6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"activation_function": "relu"}, 'activation_function is "relu"'),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"n_head": 5}, "n_embd must be a multiple of n_head"),
        ({"n_positions": 1024}, r"wpe.weight has shape \[512, 64\]"),
        ({"n_inner": 128}, "c_fc.weight has shape"),
        ({"n_layer": 2**28}, "h.2.ln_1.weight is missing"),
        ({"n_layer": 1}, "h.1.* has no place"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(
    changes: dict[str, Any], cause: str, tmp_path: Path
) -> None:
    source = family("gpt2")
    source.config |= changes
    with pytest.raises(ModelLoadError, match=cause):
        Model.load(source.write_folder(tmp_path))


@pytest.mark.hub
def test_trained_weights_continue_a_text_as_in_transformers() -> None:
    record = json.loads((EXPECTED / "gpt2.json").read_text())
    with Model.load("distilbert/distilgpt2") as model:
        assert model.tokenize(samples.STORY) == record["prompt"]
        reply = model.generate(samples.STORY, max_tokens=len(record["greedy"]), temperature=0)
        assert list(reply.tokens) == record["greedy"]
        assert model.perplexity(samples.STORY) == pytest.approx(record["perplexity"], rel=1e-3)
