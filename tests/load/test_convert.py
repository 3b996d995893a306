"""Converted files against llama.cpp's converter, and against their sources."""

import asyncio
import json
import threading

import gguf
import numpy as np
import pytest

import samples
import tiny
from families import VARIANTS, checksum, family, kl
from recorded import CONVERTED
from rushlight import Model, ModelLoadError, Tokenizer, _core, aconvert, convert
from rushlight._progress import Progress


def logits(source, **options):
    with Model.load(source, context_length=512, **options) as model:
        return model.logits(tiny.TOKENS)


def metadata(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


@pytest.mark.parametrize("name", CONVERTED)
def test_it_writes_what_llama_cpps_converter_does_and_what_that_drops(name, tmp_path):
    folder = family(name).write_folder(tmp_path / "model")
    convert(folder, first := tmp_path / "first.gguf", quantize="f32")
    assert checksum(first) == CONVERTED[name]["tensors"]
    theirs, ours = CONVERTED[name]["metadata"], metadata(first)
    for key, value in theirs.items():
        assert ours.get(key) == pytest.approx(value), key
    assert kl(logits(folder), logits(first)) < 1e-5
    convert(first, second := tmp_path / "second.gguf", quantize="f32")
    assert second.read_bytes() == first.read_bytes()


@pytest.mark.parametrize("name", tiny.VARIANTS)
def test_every_llama_keeps_its_logits(name, tmp_path):
    folder = tiny.Tiny(tiny.VARIANTS[name]).write_folder(tmp_path, shards=2)
    convert(folder, tmp_path / "out.gguf", quantize="f32")
    assert kl(logits(folder), logits(tmp_path / "out.gguf")) < 1e-6


@pytest.mark.parametrize(
    ("name", "cause"), [("qwen2-window", "sliding_window"), ("deepseek-v3-halves", "RoPE")]
)
def test_what_gguf_cannot_say_is_refused(name, cause, tmp_path):
    assert VARIANTS[name][1] is None
    with pytest.raises(ModelLoadError, match=f"no way to say.*{cause}"):
        convert(family(name).write_folder(tmp_path / "model"), tmp_path / "out.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K"])
def test_a_file_has_the_weights_that_quantize_gives(kind, tmp_path):
    wide = tiny.Tiny({"hidden_size": 256, "intermediate_size": 256})
    source = wide.write_gguf(tmp_path / "parts.gguf", split_max_tensors=8).with_name(
        "parts-00002-of-00003.gguf"
    )
    formats = convert(source, out := tmp_path / "out.gguf", quantize=kind, threads=3)
    assert np.array_equal(logits(out), logits(source, quantize=kind))
    tensors = gguf.GGUFReader(out).tensors
    assert formats == {
        name: sum(t.n_bytes for t in tensors if t.tensor_type.name == name) for name in formats
    }
    assert max(formats, key=formats.get) == kind.removesuffix("_M")
    assert metadata(out)["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{kind}"]


def test_narrow_rows_get_the_formats_that_llama_cpp_gives_them(model_file, tmp_path):
    for kind, most in [("Q4_K_M", "Q5_0"), ("Q5_K_M", "Q5_1"), ("Q6_K", "Q8_0")]:
        assert set(convert(model_file, tmp_path / "out", quantize=kind)) == {most, "Q8_0", "F32"}
    with Model.load(model_file, quantize="q5_k_m") as model:
        assert set(model.info.formats) == {"Q8_0"}


@pytest.mark.parametrize("vocabulary", [tiny.byte_level(), tiny.sentence_piece()])
def test_the_tokenizer_the_templates_and_the_sampling_come_along(vocabulary, tmp_path):
    folder = tiny.Tiny({"vocab_size": 320, "eos_token_id": [2, 70]}, vocabulary).write_folder(
        tmp_path
    )
    (folder / "generation_config.json").write_text('{"temperature": 0.3, "top_k": 7}')
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("red")
    convert(folder, out := tmp_path / "out.gguf", quantize="f32")
    tools = [{"type": "function", "function": {"name": "f"}}]
    with Model.load(folder) as source, Model.load(out) as model:
        for prompt in [*samples.TEXTS[1:], "red fox", *samples.CHATS]:
            assert model.tokenize(prompt) == source.tokenize(prompt)
        assert model.detokenize(model.tokenize(samples.CHATS[0], tools=tools)) == "red"
        assert (model.tokenizer.eos, model.tokenizer.vocab_size) == (source.tokenizer.eos, 320)
        options = {"seed": 1, "max_tokens": 30, "ignore_eos": True}
        assert model.generate("red", **options).tokens == source.generate("red", **options).tokens


def test_a_tokenizer_that_gguf_cannot_say_is_refused(tmp_path):
    path = tiny.Tiny().write_folder(tmp_path) / "tokenizer.json"
    file = json.loads(path.read_text())
    cutter = file["pre_tokenizer"] | {"use_regex": False}
    for change in ({"normalizer": {"type": "Lowercase"}}, {"pre_tokenizer": cutter}):
        path.write_text(json.dumps(file | change))
        with pytest.raises(ModelLoadError, match=r"tokenizer\.json: GGUF"):
            convert(tmp_path, tmp_path / "out.gguf")


@pytest.mark.hub
def test_a_real_tokenizer_is_known_by_how_it_cuts(expected, tmp_path):
    source = tiny.Tiny({"vocab_size": 49152, "hidden_size": 8}).write_folder(tmp_path)
    convert(source, out := tmp_path / "out.gguf", tokenizer=samples.SMOLLM)
    assert json.loads(_core.inspect(out)["settings"])["tokenizer.ggml.pre"] == "smollm"
    assert list(map(Tokenizer.load(out).encode, samples.TEXTS)) == expected["smollm"]["texts"]


def test_a_failure_leaves_the_target_as_it_was(model_file, tmp_path):
    source = tiny.Tiny()
    source.weights["lm_head.weight"][5, 5] = np.nan
    damaged = source.write_folder(tmp_path / "damaged")
    (out := tmp_path / "out.gguf").write_text("earlier")
    for source, target, options, error, cause in [
        (damaged, out, {}, ModelLoadError, "lm_head.weight holds NaN"),
        (model_file, out, {"quantize": "q3"}, ValueError, "q4_k_m"),
        (model_file, out, {"quantise": "f16"}, TypeError, "did you mean"),
        (model_file, model_file, {}, ValueError, "the source itself"),
        (model_file, damaged, {}, ModelLoadError, "can't write.*not a regular file"),
        (model_file, tmp_path / "no/out.gguf", {}, ModelLoadError, "can't write.*folder"),
    ]:
        with pytest.raises(error, match=cause):
            convert(source, target, **options)
    assert (out.read_text(), set(tmp_path.iterdir())) == ("earlier", {out, damaged})


def test_awaiting_gives_the_same_file_and_cancelling_none(model_file, tmp_path, monkeypatch):
    convert(model_file, first := tmp_path / "first.gguf")
    asyncio.run(aconvert(model_file, second := tmp_path / "second.gguf"))
    assert first.read_bytes() == second.read_bytes()

    begun, cancelled, report = threading.Event(), threading.Event(), Progress.report

    def held(*arguments):
        begun.set()
        cancelled.wait(60)
        report(*arguments)

    async def cancel():
        task = asyncio.create_task(aconvert(model_file, tmp_path / "third.gguf"))
        await asyncio.to_thread(begun.wait, 60)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    monkeypatch.setattr(Progress, "report", held)
    asyncio.run(cancel())
    assert set(tmp_path.iterdir()) == {first, second}
