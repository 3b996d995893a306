"""SmolLM3, Granite, Ministral 3 and GLM-4.7-Flash, beyond what every architecture is tested for."""

from pathlib import Path
from typing import Any

import numpy as np
import pytest

import tiny
from changes import add_random
from checks import divergence, logits
from families import MINISTRAL3_ROPE, family, kl
from recorded import BOUND
from relatives_cases import publish
from rushlight import Model, ModelLoadError, Snapshot, SnapshotError, convert


@pytest.mark.parametrize("name", ["smollm3", "granite-moe", "ministral3", "glm4-moe-lite"])
def test_q8_0_weights_are_near(name: str, tmp_path: Path) -> None:
    assert divergence(name, family(name).write_gguf(tmp_path / "model.gguf", "Q8_0")) < 0.05


def test_glms_prediction_layer_is_left_out(tmp_path: Path) -> None:
    source = family("glm4-moe-lite", num_nextn_predict_layers=1)
    add_random(source, {"model.layers.3.eh_proj.weight": (64, 128)})
    assert divergence("glm4-moe-lite", source.write_folder(tmp_path)) < BOUND


def test_fp8_with_a_scale_for_each_matrix_is_its_weights(tmp_path: Path) -> None:
    wide, stored, rng = family("ministral3"), family("ministral3"), np.random.default_rng(0)
    for index, name in enumerate(name for name in wide.weights if "proj" in name):
        # These codes are the numbers from 1 to 1.875, and their negatives.
        eighths, signs = (rng.integers(n, size=wide.weights[name].shape) for n in (8, 2))
        scale = np.array(0.1 + 0.01 * index, np.float32)
        wide.weights[name] = np.float32((1 + eighths / 8) * (1 - 2 * signs)) * scale
        stored.weights[name] = np.uint8(0x38 + eighths + 0x80 * signs)
        stored.weights[f"{name}_scale_inv"] = scale
        stored.weights[name.replace(".weight", ".activation_scale")] = scale
    publish(stored)
    stored.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": None}
    file = stored.write_folder(tmp_path / "fp8") / "model.safetensors"
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b'"U8"', b'"F8_E4M3"')
    file.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    expected = logits(wide.write_folder(tmp_path / "wide"), quantize="f16")
    assert np.array_equal(logits(file.parent), expected)


def test_a_shift_leaves_keys_without_rope_as_they_are(tmp_path: Path) -> None:
    """In one layer without positions, a shift is the same as never having had those tokens."""
    source = family("smollm3", num_hidden_layers=1, no_rope_layers=[0])
    options: Any = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
    with Model.load(source.write_folder(tmp_path), context_length=64) as model:
        prompt = tiny.TOKENS[:60]
        reply = model.generate(prompt, overflow="shift", keep_tokens=0, max_tokens=10, **options)
        kept = [*prompt, *reply.tokens[:-1]][32:]
        again = model.generate(kept, max_tokens=1, **options)
    assert again.tokens[0] == reply.tokens[-1]
    assert again.logprobs[0].logprob == pytest.approx(reply.logprobs[-1].logprob, abs=2e-3)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("smollm3", {"no_rope_layers": [1, 1, 0, 1, 1]}),
        ("smollm3-window", {"sliding_window": 41}),
        ("granite", {"embedding_multiplier": 2.0}),
        ("granite", {"residual_multiplier": 0.5}),
        ("granite", {"attention_multiplier": 0.5}),
        ("granite", {"logits_scaling": 2.0}),
        ("granite-moe", {"num_experts_per_tok": 2}),
        ("ministral3", {"rope_parameters": MINISTRAL3_ROPE | {"mscale": 0.9}}),
        ("glm4-moe-lite", {"routed_scaling_factor": 1.0}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_snapshot_is_refused_under_another_setting(
    name: str, changes: dict[str, Any], tmp_path: Path
) -> None:
    source = family(name)
    with Model.load(source.write_folder(tmp_path / "first")) as model:
        snapshot = Snapshot.from_buffer(model.prefill(tiny.TOKENS[:40]).to_bytes())
    source.config |= changes
    with (
        Model.load(source.write_folder(tmp_path / "second")) as model,
        pytest.raises(SnapshotError),
    ):
        model.generate(tiny.TOKENS[:50], snapshot=snapshot, max_tokens=1)


def test_other_layers_without_rope_survive_converting(tmp_path: Path) -> None:
    folder = family("smollm3", no_rope_layer_interval=2).write_folder(tmp_path / "model")
    convert(folder, file := tmp_path / "out.gguf", quantize="f32")
    assert kl(logits(folder), logits(file)) < 1e-5


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        (
            "mistral",
            {"model_type": "mistral3", "text_config": {"model_type": "x"}},
            '"x".*ministral3',
        ),
        ("mistral", {"rope_parameters": MINISTRAL3_ROPE}, "llama_4_scaling_beta"),
        ("mistral", {"residual_multiplier": 0.5}, "residual_multiplier"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("glm4-moe-lite", {"mlp_layer_types": ["sparse", "dense", "sparse"]}, "mlp_layer_types"),
        ("glm4-moe-lite", {"scoring_func": "softmax"}, "scoring_func"),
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
    ("key", "value"), [("rope.scaling.finetuned", False), ("attention.rope_pattern", [True, False])]
)
def test_granite_without_rope_is_refused_by_name(key: str, value: Any, tmp_path: Path) -> None:
    metadata = {f"granite.{key}": value}
    with pytest.raises(ModelLoadError, match=key):
        Model.load(family("granite").write_gguf(tmp_path / "model.gguf", metadata=metadata))
