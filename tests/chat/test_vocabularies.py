"""Qwen3.5's and Gemma 4's kinds of tokenizer, against transformers and llama.cpp."""

import json
import unicodedata

import gguf
import pytest

import samples
from families import EXPECTED
from rushlight import Tokenizer, convert
from vocabularies import KINDS

IDS = json.loads((EXPECTED / "vocabularies.json").read_text())


@pytest.fixture(scope="module", params=KINDS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def kind(name):
    return KINDS[name]()


@pytest.fixture(scope="module", params=["json", "gguf", "converted"])
def tokenizer(request, kind, tmp_path_factory):
    path = tmp_path_factory.mktemp("vocabulary") / "model"
    if request.param == "gguf":
        return Tokenizer.load(kind.write_gguf(path))
    folder = kind.write_folder(path)
    if request.param == "converted":
        convert(folder, path := folder / "out.gguf", quantize="f32")
    return Tokenizer.load(path)


def test_ids_match_transformers(name, kind, tokenizer):
    assert [tokenizer.encode(text, special=True) for text in kind.texts] == IDS[name][
        "transformers"
    ]
    assert [tokenizer.encode_chat(chat) for chat in samples.CHATS] == IDS[name]["chats"]


def test_ids_match_llama_cpp_unless_the_file_asks_for_nfc(name, kind, tmp_path):
    """llama.cpp never normalizes these kinds, and the ids that it publishes for Qwen3.5 show it."""
    tokenizer = Tokenizer.load(kind.write_gguf(tmp_path / "model", **{"normalizer.nfc": None}))
    assert [tokenizer.encode(text, special=True) for text in kind.texts] == IDS[name]["llama.cpp"]


def test_texts_come_back_with_their_leading_spaces(name, kind, tokenizer):
    for text, ids in zip(kind.texts, IDS[name]["transformers"], strict=True):
        expected = (
            text.replace("▁", " ") if name == "gemma4" else unicodedata.normalize("NFC", text)
        )
        assert tokenizer.decode(ids) == expected


def test_the_end_of_a_turn_ends_a_reply_and_only_gemma_has_a_bos(name, kind, tokenizer):
    """Gemma 4's files name `<eos>` as their end, but its replies end with `<turn|>`."""
    vocabulary = kind.model.vocabulary
    assert vocabulary[{"qwen35": "<|im_end|>", "gemma4": "<turn|>"}[name]] in tokenizer.eos
    assert tokenizer.bos == (vocabulary["<bos>"] if name == "gemma4" else None)


def test_convert_names_the_kind_as_llama_cpps_converter_does(kind, tmp_path):
    convert(kind.write_folder(tmp_path), path := tmp_path / "out.gguf", quantize="f32")
    fields = gguf.GGUFReader(path).fields
    for key in ("model", "pre", "token_type"):
        if kind.metadata[key]:
            assert fields[f"tokenizer.ggml.{key}"].contents() == kind.metadata[key]


def test_qwen2s_pattern_cuts_combining_marks_off_their_letters(tmp_path):
    kind, text = KINDS["qwen35"](), "x\u0301"
    paths = (kind.write_gguf(tmp_path / pre, pre=pre) for pre in ("qwen35", "qwen2"))
    assert [len(Tokenizer.load(path).encode(text)) for path in paths] == [1, 3]
