"""gpt-oss beyond what every architecture is tested for: its features, MXFP4, and Harmony."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import pytest
import safetensors

import adapters
import checks
import tiny
from changes import as_folder
from checks import divergence, logits
from families import EXPECTED, checksum, family, kl
from gpt_oss import VARIANTS, GptOss, publish, yarn
from gpt_oss_cases import ABLATIONS, FORMS, harmony_vocabulary
from recorded import BOUND, bound
from rushlight import Model, ModelLoadError, Snapshot, SnapshotError, _core, convert
from rushlight._cli import main
from tool_calls import ASK, TOOLS

NAME = "gpt-oss-moe"
RECORDED = json.loads((EXPECTED / "published.json").read_text())


@pytest.mark.parametrize("feature", ABLATIONS)
def test_leaving_a_feature_out_misses_the_bound_tenfold(feature: str, tmp_path: Path) -> None:
    name, change = ABLATIONS[feature]
    assert divergence(name, as_folder(change)(family(name), tmp_path)) > 10 * BOUND


@pytest.mark.parametrize("form", FORMS)
def test_every_form_matches_transformers(form: str, tmp_path: Path) -> None:
    name, write = FORMS[form]
    assert divergence(name, write(family(name), tmp_path / "model")) < bound(name)


def test_q8_0_weights_are_near(tmp_path: Path) -> None:
    checks.assert_q8_0_is_near(NAME, tmp_path, 0.05)


def test_inspect_counts_the_weights_in_mxfp4_and_not_their_bytes(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    source = family(NAME)
    weights = sum(values.size for values in source.weights.values())
    publish(source)
    assert main(["inspect", str(source.write_folder(tmp_path / "model")), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["parameters"] == weights


def experts_of(path: Path) -> dict[str, tuple[str, bytes]]:
    tensors = (it for it in gguf.GGUFReader(path).tensors if it.name.endswith("_exps.weight"))
    return {it.name: (it.tensor_type.name, it.data.tobytes()) for it in tensors}


def test_mxfp4_is_run_and_converted_without_loss(tmp_path: Path) -> None:
    source = family(NAME)
    floats = dict(source._gguf_tensors())
    publish(source)
    # Codes and scales lie in different shards.
    convert(
        folder := source.write_folder(tmp_path / "model", 3),
        file := tmp_path / "f32.gguf",
        quantize="f32",
    )
    assert checksum(file) == RECORDED["gpt-oss in MXFP4"]
    for tensor in gguf.GGUFReader(file).tensors:
        decoded = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(decoded, floats[tensor.name]), tensor.name
    assert {kind for kind, _ in experts_of(file).values()} == {"MXFP4"}

    expected = logits(file, threads=1)
    # The activations are rounded to 8 bits, as for any quantized weights.
    assert divergence(NAME, folder) < 5 * BOUND
    assert divergence(NAME, folder, device="candle-cpu") < 5 * BOUND
    for index, kernels in enumerate(_core.available_kernels()):
        options = {"kernels": kernels, "threads": 3, "batch_tokens": 37, "mmap": index == 0}
        assert np.array_equal(logits(folder, **options), expected)

    convert(folder, small := tmp_path / "small.gguf", quantize="q4_0")
    assert experts_of(small) == experts_of(file)
    assert np.array_equal(logits(folder, quantize="q4_0"), logits(small))
    with Model.load(folder) as model, Model.load(file) as converted:
        assert model.info.formats == converted.info.formats
        assert model.info.parameters == sum(values.size for values in floats.values())


def test_mapped_mxfp4_follows_a_change_to_the_shard_of_its_scales(tmp_path: Path) -> None:
    publish(source := family(NAME))
    places = {name: f"{name.endswith('_scales')}.safetensors" for name in source.weights}

    def write(shard: str) -> None:
        part = {name: w for name, w in source.weights.items() if places[name] == shard}
        (folder / shard).unlink(missing_ok=True)
        safetensors.numpy.save_file(part, folder / shard)

    folder = source.write_folder(tmp_path / "model", 2)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for shard in set(places.values()):
        write(shard)
    before = logits(folder, mmap=True)
    with Model.load(folder) as model:
        snapshot = Snapshot.from_buffer(model.prefill(tiny.TOKENS[:40]).to_bytes())
    source.weights["model.layers.0.mlp.experts.down_proj_scales"] += 1
    write("True.safetensors")
    assert np.array_equal(logits(folder, mmap=True), logits(folder))
    assert not np.array_equal(logits(folder), before)
    with Model.load(folder) as model, pytest.raises(SnapshotError, match="weights"):
        model.generate(tiny.TOKENS, snapshot=snapshot)


def test_experts_that_cannot_be_mapped_are_copied_with_a_warning(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    folder = as_folder(publish)(family(NAME), tmp_path / "model")
    monkeypatch.setenv("RUSHLIGHT_PACKED_LIMIT", "0")
    assert np.array_equal(logits(folder, mmap=True), logits(folder))
    assert "copied into memory despite mmap" in caplog.text


def test_bf16_experts_keep_their_bits(tmp_path: Path) -> None:
    """Over 128 rows, so that several threads transpose one matrix."""
    source = family("gpt-oss-odd")
    for name in (name for name in source.weights if name.endswith("_proj")):
        source.weights[name] = (source.weights[name].view(np.uint32) & 0xFFFF0000).view(np.float32)
    convert(source.write_folder(tmp_path / "wide"), wide := tmp_path / "wide.gguf", quantize="f32")
    for name in (name for name in source.weights if name.endswith("_proj")):
        source.weights[name] = (source.weights[name].view(np.uint32) >> 16).astype(np.uint16)
    path = source.write_folder(tmp_path / "narrow") / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b'"U16"', b'"BF16"')
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])

    convert(path.parent, narrow := tmp_path / "narrow.gguf", quantize="f32", threads=3)
    assert experts_of(narrow) == experts_of(wide)
    with Model.load(path.parent, threads=3) as model:
        assert "BF16" in model.info.formats
        assert kl(logits(wide), model.logits(tiny.TOKENS)) < BOUND / 10


def test_the_published_yarn_is_not_truncated_though_older_gguf_files_do_not_say_so(
    tmp_path: Path,
) -> None:
    def from_gguf(truncate: bool | None) -> Any:
        scaling = {"original_context_length": 4096, "yarn_truncate": truncate}
        metadata = {f"gpt-oss.rope.scaling.{key}": value for key, value in scaling.items()}
        return logits(family(NAME).write_gguf(tmp_path / f"{truncate}.gguf", metadata=metadata))

    assert np.array_equal(from_gguf(None), from_gguf(False))
    assert not np.array_equal(from_gguf(None), from_gguf(True))
    # In `config.json` no key means truncation, and a converted file has to say that.
    truncating = family(NAME, **yarn(original_max_position_embeddings=4096))
    convert(truncating.write_folder(tmp_path / "model"), tmp_path / "out.gguf", quantize="f32")
    assert np.array_equal(logits(tmp_path / "out.gguf"), from_gguf(True))
    by_default = family(NAME, rope_scaling=None).write_folder(tmp_path / "default")
    assert np.array_equal(logits(by_default), from_gguf(False))


def test_an_adapter_of_attention_agrees_with_peft(tmp_path: Path) -> None:
    adapter = adapters.VARIANTS["gpt-oss"]()
    lora = adapter.write_folder(tmp_path / "lora")
    for base in (
        adapter.base.write_folder(tmp_path / "a"),
        adapter.base.write_gguf(tmp_path / "b"),
    ):
        assert checks.adapted_divergence("gpt-oss", base, lora) < 2e-5


def test_a_harmony_chat_goes_through_reasoning_a_call_and_an_answer(tmp_path: Path) -> None:
    """The weights are random, so the grammar and the budget make the turns."""
    source = GptOss(VARIANTS[NAME][0], harmony_vocabulary())
    ask = {"tools": TOOLS[:1], "seed": 1, "logprobs": 1, "max_tokens": 300, "reasoning_budget": 20}
    ask["logit_bias"] = {
        source.vocabulary["<|channel|>"]: 30.0,
        source.vocabulary["analysis"]: 20.0,
    }
    with Model.load(as_folder(publish)(source, tmp_path)) as model:
        first = model.generate(ASK, tool_choice="required", **ask)
        [call] = first.tool_calls
        assert (call.name, first.finish_reason) == ("weather", "tool_calls")
        assert first.reasoning
        assert set(json.loads(call.arguments)) == {"city"}
        chat = [*ASK, first.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain."}]
        ask |= {"tool_choice": "none", "response_format": bool}
        second = model.generate(chat, **ask)
        assert second.text.strip() in ("true", "false")
        assert second.usage.cached_tokens >= first.usage.prompt_tokens - 1
        assert second == model.generate(chat, cache_salt="cold", **ask)


def retyped(source: GptOss) -> None:
    name = "model.layers.0.mlp.experts.down_proj_scales"
    source.weights[name] = source.weights[name].astype(np.float32)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (retyped, "down_proj_scales is stored as F32, but MXFP4 needs U8"),
        (lambda it: it.weights.pop("model.layers.1.self_attn.sinks"), "sinks.* is missing"),
        (lambda it: it.config.update(intermediate_size=64), "gate_up_proj_blocks has shape"),
        (lambda it: it.config.update(sliding_window=None), "sliding_window gives no size"),
        (lambda it: it.config.update(model_type="llama"), "mxfp4.* is not supported"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(change: Any, cause: str, tmp_path: Path) -> None:
    with pytest.raises(ModelLoadError, match=cause):
        Model.load(as_folder(publish, change)(family(NAME), tmp_path))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rope.freq_base_swa", 5.0),
        ("swiglu_clamp_exp", 3.0),
        ("expert_weights_scale", 2.0),
        ("expert_weights_norm", False),
    ],
)
def test_a_key_of_gguf_that_is_not_implemented_is_refused_by_name(
    key: str, value: Any, tmp_path: Path
) -> None:
    with pytest.raises(ModelLoadError, match=key):
        Model.load(family(NAME).write_gguf(tmp_path / "a.gguf", metadata={f"gpt-oss.{key}": value}))


def test_a_swiglu_that_gguf_cannot_say_is_not_converted(tmp_path: Path) -> None:
    with pytest.raises(ModelLoadError, match=r"no way to say.*swiglu_limit"):
        convert(family("gpt-oss-odd-swiglu").write_folder(tmp_path / "a"), tmp_path / "out.gguf")
