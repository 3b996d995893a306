"""Encoders against sentence-transformers, whose results tests/oracles/encoders_*.py record."""

import json

import gguf
import numpy as np
import pytest

import encoders
from encoders import EMBEDDERS, HIDDEN, NOMIC_NAMES, QUERY, RERANKERS, TEXTS, TinyEncoder
from families import EXPECTED
from rushlight import DeviceError, Model, ModelLoadError, _core, convert
from search_texts import varied

OUTPUTS = dict(np.load(EXPECTED / "encoders.npz"))
RECORDED = json.loads((EXPECTED / "encoders.json").read_text())
TRAINED = dict(np.load(EXPECTED / "trained_encoders.npz"))
NOT_EMPTY = [text for text in TEXTS if text]
# GGUF has no place for their layers after the pooling, for their modes, or for two kinds of RoPE.
NOT_IN_GGUF = {"other modes", "modes as flags", "dense layers", "a decoder", "reranker of modules"}
NOT_IN_GGUF |= {"modernbert, as saved now"}


def results(name, source, **options):
    with Model.load(source, **options) as model:
        if name in RERANKERS:
            ranked = sorted(model.rerank(QUERY, NOT_EMPTY), key=lambda each: each.index)
            return np.array([each.score for each in ranked])
        texts = NOT_EMPTY if name == "a decoder" else TEXTS
        # Without `modules.json`, sentence-transformers doesn't normalize, and Rushlight does.
        return model.embed(texts, truncate=True, normalize=False if name == "no modules" else None)


@pytest.mark.parametrize("name", [*EMBEDDERS, *RERANKERS])
def test_it_agrees_with_sentence_transformers_and_with_its_own_gguf_file(name, tmp_path):
    folder = (EMBEDDERS | RERANKERS)[name]().write_folder(tmp_path / "model")
    found = results(name, folder)
    np.testing.assert_allclose(
        found, OUTPUTS[name], atol=2e-3 if "decoder" in name else 5e-5, rtol=2e-5
    )
    if name in NOT_IN_GGUF:
        with pytest.raises(ModelLoadError, match="GGUF has no way to say"):
            convert(folder, tmp_path / "model.gguf", quantize="f32")
    else:
        convert(folder, file := tmp_path / "model.gguf", quantize="f32")
        assert np.array_equal(results(name, file), found)


@pytest.mark.parametrize("name", RECORDED["tensors"])
def test_a_converted_file_has_the_tensors_of_llama_cpps(name, tmp_path):
    convert(EMBEDDERS[name]().write_folder(tmp_path / "model"), file := tmp_path / "model.gguf")

    def sizes(shapes):
        return {tensor: [size for size in shape if size > 1] for tensor, shape in shapes}

    found = ((it.name, it.shape.tolist()) for it in gguf.GGUFReader(file).tensors)
    assert sizes(found) == sizes(RECORDED["tensors"][name].items())


@pytest.mark.parametrize("name", ["bert, other settings", "modernbert, cls", "nomic"])
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_a_text_has_the_same_bits_however_it_is_run(name, quantize, tmp_path):
    folder = EMBEDDERS[name]().write_folder(tmp_path)
    with Model.load(folder, quantize=quantize, threads=1) as model:
        alone = np.stack([model.embed(text) for text in TEXTS])
    cosines = (alone * OUTPUTS[name]).sum(1) / np.linalg.norm(alone, axis=1)
    assert (cosines / np.linalg.norm(OUTPUTS[name], axis=1)).min() > 0.995
    for options in [
        {"threads": 3, "batch_tokens": 1000},
        {"batch_tokens": 1, "mmap": True},
        *({"kernels": kernels} for kernels in _core.available_kernels()),
    ]:
        with Model.load(folder, quantize=quantize, **options) as model:
            together = model.embed(TEXTS[::-1] + TEXTS)
        assert np.array_equal(together, np.concatenate([alone[::-1], alone])), options


@pytest.mark.hub
def test_trained_models_agree_with_sentence_transformers():
    texts = varied(40)[::4]
    with Model.load("sentence-transformers/all-MiniLM-L6-v2") as model:
        assert (model.info.context_length, model.info.kv_memory) == (256, 0)
        found = model.embed(texts, truncate=True)
    np.testing.assert_allclose(found, TRAINED["all-MiniLM-L6-v2"], atol=1e-5)
    # Rounding costs most in the shortest texts.
    words = ["", "?", "no", "yes.", "!", "...", "ok", "the red fox"]
    vectors = []
    for quantize in (None, "q8_0"):
        with Model.load("sentence-transformers/all-MiniLM-L6-v2", quantize=quantize) as model:
            vectors.append(model.embed(words))
    assert (vectors[0] * vectors[1]).sum(axis=1).min() > 0.999
    with Model.load("cross-encoder/ms-marco-MiniLM-L6-v2") as model:
        ranked = model.rerank("When will my order arrive?", texts, truncate=True)
    expected = TRAINED["ms-marco-MiniLM-L6-v2"]
    assert [each.index for each in ranked] == np.argsort(-expected).tolist()
    np.testing.assert_allclose([each.score for each in ranked], np.sort(expected)[::-1], atol=1e-3)


def test_checkpoints_are_read_as_they_were_saved_for_other_tasks_and_by_other_code(tmp_path):
    plain, masked = TinyEncoder("bert"), TinyEncoder("bert")
    masked.config["architectures"] = ["BertForTokenClassification"]
    masked.weights = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): it
        for name, it in plain.weights.items()
    }
    masked.weights["bert.embeddings.position_ids"] = np.arange(400)[None]
    for name in ("cls.predictions.bias", "classifier.weight"):
        masked.weights[name] = np.zeros((9, HIDDEN), np.float32)
    nomic = TinyEncoder("nomic_bert")
    nomic.config = {"model_type": "nomic_bert", **NOMIC_NAMES}
    for source, name in [(masked, "no modules"), (nomic, "nomic")]:
        found = results(name, source.write_folder(tmp_path / name))
        np.testing.assert_allclose(found, OUTPUTS[name], atol=5e-5)


REFUSED = [
    ("bert", "is_decoder", True),
    ("bert", "add_cross_attention", True),
    ("bert", "position_embedding_type", "relative_key"),
    ("bert", "hidden_act", "relu"),
    ("roberta", "pad_token_id", 399),
    ("modernbert", "hidden_activation", "mish"),
    ("modernbert", "classifier_pooling", "max"),
    ("modernbert", "layer_types", ["linear_attention"] * 4),
    ("nomic_bert", "head_dim", 16),
    ("nomic_bert", "prenorm", True),
    ("nomic_bert", "rotary_emb_fraction", 0.5),
    ("nomic_bert", "moe_every_n_layers", 2),
]


@pytest.mark.parametrize(("model_type", "key", "value"), REFUSED)
def test_a_setting_that_is_not_implemented_is_refused_by_name(model_type, key, value, tmp_path):
    source = TinyEncoder(model_type, {key: value}, labels=int(model_type == "modernbert"))
    with pytest.raises(ModelLoadError, match=key):
        Model.load(source.write_folder(tmp_path))


@pytest.mark.parametrize("model_type", encoders.CLASSES)
def test_each_field_of_the_config_class_is_tested_or_changes_no_result(model_type):
    sources = [make() for make in (EMBEDDERS | RERANKERS).values()]
    tested = {key for it in sources if isinstance(it, TinyEncoder) for key in it.config}
    tested |= {key for _, key, _ in REFUSED}
    for_training = ("dropout", "initializer", "sparse_pred", "deterministic", "decoder_bias")
    for_generating = ("use_cache", "tie_word_embeddings")
    for key in set(RECORDED["fields"][model_type]) - tested:
        assert any(word in key for word in for_training + for_generating), key


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules.json": [{"path": "", "type": "custom.Splade"}]}, "custom.Splade"),
        ({"modules.json": [{"path": "../x", "type": "sentence_transformers.Dense"}]}, "outside"),
        ({"modules.json": {}}, "list of modules"),
        ({"2_Dense/config.json": encoders.dense(HIDDEN, 9, "Tanh")[1]}, r"linear\.weight"),
        ({"2_Dense/config.json": encoders.dense(HIDDEN, 50, "Mish")[1]}, "Mish"),
        (
            {"2_Dense/config.json": encoders.dense(HIDDEN, 50, "Tanh", use_residual=True)[1]},
            "use_res",
        ),
        ({"sentence_bert_config.json": {"max_seq_length": "long"}}, "max_seq_length"),
        ({"sentence_bert_config.json": {"config_args": {"is_decoder": True}}}, "config_args"),
        ({"sentence_bert_config.json": {"modality_config": {"message": {}}}}, "message"),
        (encoders.prompts(default_prompt_name="passage"), "default_prompt_name"),
    ],
)
def test_sentence_transformers_files_are_followed_or_refused(files, cause, tmp_path):
    encoders.write_json(EMBEDDERS["dense layers"]().write_folder(tmp_path), files)
    with pytest.raises(ModelLoadError, match=cause):
        Model.load(tmp_path)
    # That is how a download is refused before its weights.
    assert _core.inspect(tmp_path)["memory"] is None


def test_a_decoder_with_a_module_that_is_not_implemented_still_generates(tmp_path):
    folder = EMBEDDERS["a decoder"]().write_folder(tmp_path)
    encoders.write_json(folder, {"modules.json": [{"path": "", "type": "custom.Splade"}]})
    with Model.load(folder) as model:
        assert len(model.generate("fox", max_tokens=2, ignore_eos=True).tokens) == 2
        with pytest.raises(ModelLoadError, match=r"custom\.Splade"):
            model.embed("fox")
        assert model.embed("fox", pooling="last").shape == (model.info.hidden_size,)


def test_options_of_a_load_that_an_encoder_cannot_take_are_refused(tmp_path):
    folder = EMBEDDERS["short and lower case"]().write_folder(tmp_path)
    for options, error, cause in [
        ({"context_length": 401}, ValueError, "limit is 400"),
        ({"lora": folder}, ValueError, "encoder can't take lora"),
        ({"device": "candle-cpu"}, DeviceError, "can't run encoders"),
    ]:
        with pytest.raises(error, match=cause):
            Model.load(folder, **options)
    with Model.load(folder, context_length=400) as model:
        assert model.embed(TEXTS).shape == (5, HIDDEN)
