"""Adapters against PEFT, in both containers and on both kinds of model file."""

import numpy as np
import pytest

import tiny
from adapters import VARIANTS, Adapter
from families import EXPECTED, family, kl
from rushlight import Model, ModelLoadError, Snapshot, SnapshotError, _core, convert

PEFT = dict(np.load(EXPECTED / "tools.npz"))


def logits(source, **options):
    with Model.load(source, context_length=512, **options) as model:
        return model.logits(tiny.TOKENS)[tiny.POSITIONS]


@pytest.mark.parametrize("name", VARIANTS)
def test_it_agrees_with_peft_on_safetensors_and_on_gguf(name, tmp_path):
    adapter, expected = VARIANTS[name](), PEFT[f"lora-{name}"]
    folder, lora = adapter.base.write_folder(tmp_path), adapter.write_folder(tmp_path / "lora")
    convert(folder, file := tmp_path / "base.gguf", quantize="f32")
    assert kl(expected, logits(folder)) > 1e-2
    for base in (folder, file):
        assert kl(expected, logits(base, lora=lora)) < 2e-5
    assert kl(expected, logits(file, lora=lora, device="candle-cpu")) < 2e-5


def test_a_gguf_adapter_is_the_same_as_its_source(tmp_path):
    adapter = VARIANTS["all"]()
    forms = adapter.write_folder(tmp_path / "lora"), adapter.write_gguf(tmp_path / "lora.gguf")
    for base in (adapter.base.write_folder(tmp_path), adapter.base.write_gguf(tmp_path / "m.gguf")):
        assert np.array_equal(*(logits(base, lora=form) for form in forms))


def test_it_runs_beside_quantized_weights_with_the_same_bits_however_it_is_run(
    model_file, tmp_path
):
    lora = VARIANTS["all"]().write_folder(tmp_path)
    found = logits(model_file, lora=lora)
    assert kl(PEFT["lora-all"], found) < 5e-3
    for kernels in _core.available_kernels():
        options = {"kernels": kernels, "threads": 3, "batch_tokens": 7, "mmap": True}
        assert np.array_equal(logits(model_file, lora=lora, **options), found)
    with Model.load(model_file) as plain, Model.load(model_file, lora=lora) as model:
        assert model.info.formats["Q8_0"] == plain.info.formats["Q8_0"]


def test_scales_multiply_and_adapters_add_up(tmp_path):
    base, targets = tiny.Tiny().write_folder(tmp_path), ["q_proj", "up_proj"]
    one, other = (Adapter(tiny.Tiny(), targets, seed=n) for n in (1, 2))
    paths = one.write_folder(tmp_path / "one"), other.write_folder(tmp_path / "other")
    merged = tiny.Tiny()
    for adapter, scale in ((one, 0.5), (other, -1.5)):
        for name, (a, b) in adapter.pairs.items():
            merged.weights[f"{name}.weight"] += scale * 2 * b @ a
    expected = logits(merged.write_folder(tmp_path / "merged"))
    assert kl(expected, logits(base, lora=[paths[0], (paths[1], -3)], lora_scale=0.5)) < 1e-5
    assert np.array_equal(logits(base, lora=(paths[0], 0)), logits(base))


def test_a_snapshot_fits_only_the_same_adapter_at_the_same_scale(model_file, tmp_path):
    one, other = (
        Adapter(tiny.Tiny(), ["v_proj"], seed=n).write_folder(tmp_path / str(n)) for n in (1, 2)
    )
    with Model.load(model_file, lora=one) as model:
        snapshot = Snapshot.from_buffer(model.prefill(tiny.TOKENS[:40]).to_bytes())
    with Model.load(model_file, lora=(one, 1)) as model:
        assert (
            model.generate(tiny.TOKENS, snapshot=snapshot, max_tokens=1).usage.cached_tokens == 40
        )
    for lora in (None, other, (one, 0.5)):
        with (
            Model.load(model_file, lora=lora) as model,
            pytest.raises(SnapshotError, match="adapter"),
        ):
            model.generate(tiny.TOKENS, snapshot=snapshot)


@pytest.mark.parametrize(
    ("base", "settings", "cause"),
    [
        (
            {"hidden_size": 32},
            {},
            r"another model.*q_proj has shape \[32, 32\], and here \[64, 64\]",
        ),
        ({"num_hidden_layers": 3}, {}, "layers.2.self_attn.q_proj, which this model lacks"),
        ({}, {"use_dora": True}, "use_dora"),
        ({}, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({}, {"peft_type": "IA3"}, "IA3"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "changes the model too"),
        ({}, {"lora_alpha": None}, "lora_alpha"),
        ({}, {"lora_alpha": 1e30}, "scale too large"),
        ({}, {"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(model_file, tmp_path, base, settings, cause):
    lora = Adapter(tiny.Tiny(base), ["q_proj"], settings).write_folder(tmp_path)
    with pytest.raises(ModelLoadError, match=cause):
        Model.load(model_file, lora=lora)


def test_files_in_the_wrong_place_are_named_for_what_they_are(model_file, tmp_path):
    adapter = Adapter(tiny.Tiny(), ["q_proj"])
    folder, file = adapter.write_folder(tmp_path / "lora"), adapter.write_gguf(tmp_path / "a.gguf")
    (cut := tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:-100])
    moe = family("qwen3-moe")
    for source, lora, cause in [
        (folder, None, "is an adapter"),
        (file, None, "is an adapter"),
        (model_file, model_file, "not a LoRA adapter"),
        (model_file, tmp_path, "no adapter_config.json"),
        (model_file, cut, "truncated"),
        (moe.write_folder(tmp_path / "moe"), file, 'for a "llama", and this is a "qwen3moe"'),
        (
            tmp_path / "moe",
            Adapter(moe, ["up_proj"]).write_folder(tmp_path / "e"),
            "routed experts",
        ),
    ]:
        with pytest.raises(ModelLoadError, match=cause):
            Model.load(source, lora=lora)
    for options in (
        {"lora": 3},
        {"lora": [(file, "1")]},
        {"lora_scale": 2},
        {"lora": (file, np.nan)},
    ):
        with pytest.raises((TypeError, ValueError), match=r"lora|scale"):
            Model.load(model_file, **options)
