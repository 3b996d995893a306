"""WordPiece, Unigram and RoBERTa's BPE, and the inputs that encoders get from them."""

import base64
import json
import random
from pathlib import Path
from typing import Any

import pytest

import encoder_vocabularies as cases
import tiny
from encoder_vocabularies import FOLDERS, INEXPRESSIBLE, encode_input
from families import EXPECTED
from rushlight import ContextLengthError, ModelLoadError, Tokenizer
from rushlight._load import references
from rushlight._load.hub.files import choose

RECORDS = json.loads((EXPECTED / "encoder_tokenizers.json").read_text())
ONE_OF_EACH = ["bert", "xlm-roberta", "roberta"]


def load(folder: Path, files: dict[str, Any]) -> Tokenizer:
    return Tokenizer.load(cases.write(folder, files))


def check(tokenizer: Tokenizer, name: str) -> None:
    assert [encode_input(tokenizer, *case) for case in cases.INPUTS] == RECORDS[name]["inputs"]
    ids, _ = encode_input(tokenizer, cases.TEXTS[1], cases.TWELVE)
    assert tokenizer.decode(ids, special=False) == RECORDS[name]["decoded"]


@pytest.mark.parametrize("name", FOLDERS)
def test_inputs_are_those_of_transformers(name: str, tmp_path: Path) -> None:
    check(load(tmp_path, FOLDERS[name]), name)


@pytest.mark.hub
@pytest.mark.parametrize("name", [cases.TRAINED[0], cases.TRAINED[4], cases.TRAINED[7]])
def test_trained_tokenizers_give_the_inputs_of_transformers(name: str) -> None:
    check(Tokenizer.load(name), name)


@pytest.mark.parametrize("name", [it for it in FOLDERS if it not in INEXPRESSIBLE])
def test_a_converted_tokenizer_gives_the_same_inputs(name: str, tmp_path: Path) -> None:
    path = cases.to_gguf(cases.write(tmp_path / "tokenizer", FOLDERS[name]), tmp_path)
    check(Tokenizer.load(path), name)


@pytest.mark.parametrize(("name", "cause"), INEXPRESSIBLE.items())
def test_what_gguf_cannot_say_is_not_converted(name: str, cause: str, tmp_path: Path) -> None:
    with pytest.raises(ModelLoadError, match=cause):
        cases.to_gguf(cases.write(tmp_path / "tokenizer", FOLDERS[name]), tmp_path)


def test_word_piece_as_older_converters_wrote_it(tmp_path: Path) -> None:
    tokens = ["[PAD]", "[unused0]", "[UNK]", "[CLS]", "[SEP]", "▁fox", "es", "▁[", "▁cafe"]
    keys = {"model": "bert", "tokens": tokens, "token_type": [3, 1, 3, 3, 3, 1, 1, 1, 1]}
    keys |= {"bos_token_id": None, "eos_token_id": None, "cls_token_id": 3, "scores": None}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tokenizer = Tokenizer.load(tiny.Tiny().write_gguf(tmp_path / "m.gguf", metadata=metadata))
    assert encode_input(tokenizer, "Foxes es", "[Café") == [[3, 5, 6, 2, 4, 7, 8, 4], 5]
    assert tokenizer.decode([3, 5, 6, 1, 4]) == "[CLS] foxes [unused0] [SEP]"


@pytest.mark.parametrize("name", FOLDERS)
def test_word_by_word_gives_the_ids_of_the_whole_text(name: str, tmp_path: Path) -> None:
    encode = load(tmp_path, FOLDERS[name])._core.encode
    for text in cases.mixtures(random.Random(name), 100):
        assert encode(text, False, False, None, 0) == encode(text, False, False, None, 2**40), text


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_spelled_control_tokens_stay_text(name: str, tmp_path: Path) -> None:
    tokenizer = load(tmp_path, FOLDERS[name])
    opening, closing = encode_input(tokenizer, "")[0]
    text = f"a{tokenizer.decode([closing])} {tokenizer.decode([opening])}"
    assert not {opening, closing} & {*encode_input(tokenizer, text)[0][1:-1]}
    assert not {opening, closing} & {*tokenizer.encode(text)}
    assert {opening, closing} <= {*tokenizer.encode(text, special=True)}


def test_an_input_that_is_too_long_is_refused_with_both_counts(tmp_path: Path) -> None:
    encode = load(tmp_path, FOLDERS["bert"])._core.encode_input
    assert len(encode("fox " * 8, None, 10, False)[0]) == 10
    for text, pair, count in [("fox " * 9, None, 11), ("fox " * 5000, "red", 5004)]:
        with pytest.raises(ContextLengthError) as caught:
            encode(text, pair, 10, False)
        assert (caught.value.prompt_tokens, caught.value.context_length) == (count, 10)
    with pytest.raises(ContextLengthError, match="at least 13 tokens"):
        encode("fox " * 2**20, None, 10, False)
    with pytest.raises(ContextLengthError, match="has 5 tokens"):
        encode("fox", "fox", 2, True)


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "bert-left"])
def test_only_one_end_of_a_huge_text_is_read(name: str, tmp_path: Path) -> None:
    tokenizer, checkpoints = load(tmp_path, FOLDERS[name]), []
    text = "the red " * 20 + "fox é " * 2**21 + "red the " * 20
    found = tokenizer._core.encode_input(text, None, 30, True, lambda: checkpoints.append(1))
    assert list(found) == encode_input(tokenizer, text[:200] + text[-200:], None, 30)
    # Tokenizing all of it would pass hundreds.
    assert len(checkpoints) < 5


@pytest.mark.parametrize("name", ["bert", "bert-left"])
def test_tokens_are_found_beyond_a_long_stretch_without_any(name: str, tmp_path: Path) -> None:
    tokenizer = load(tmp_path, FOLDERS[name])
    for limit in (5, 50):
        found = encode_input(tokenizer, f"the {'a' * 1_100_000}{' ' * 99_000}red fox", None, limit)
        assert found == encode_input(tokenizer, f"the {'a' * 101} red fox", None, limit)


def test_a_unigram_word_may_be_of_any_length(tmp_path: Path) -> None:
    tokenizer = load(tmp_path, FOLDERS["xlm-roberta"])
    text = "a" * (2**20 + 50)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_checkpoint_stops_a_long_text(tmp_path: Path) -> None:
    encode = load(tmp_path, FOLDERS["bert"])._core.encode_input
    with pytest.raises(ZeroDivisionError):
        encode("a " * 20_000, None, 10, False, lambda: 1 / 0)


def test_vocab_txt_may_have_a_bom_and_crlf(tmp_path: Path) -> None:
    files = FOLDERS["bert-old"]
    saved = files | {"vocab.txt": "\ufeff" + files["vocab.txt"].replace("\n", "\r\n")}
    tokenizer = load(tmp_path, saved | {"added_tokens.json": {"zebra": len(cases.WORD_PIECES)}})
    check(tokenizer, "bert-old")
    assert tokenizer.encode("[PAD] zebra", special=True) == [0, len(cases.WORD_PIECES)]


@pytest.mark.parametrize("part", ["model", "tokenizer"])
@pytest.mark.parametrize("old", [["vocab.txt"], ["added_tokens.json", "merges.txt", "vocab.json"]])
def test_old_files_are_downloaded_only_without_a_tokenizer_json(old: list[str], part: Any) -> None:
    reference, listing = references.parse("owner/name", None), [*old, "model.safetensors"]
    assert choose(reference, listing, part).settings == old
    assert choose(reference, [*listing, "tokenizer.json"], part).settings == ["tokenizer.json"]


def test_a_tokenizer_that_gives_no_token_types_has_no_second_part(tmp_path: Path) -> None:
    tokenizer = load(tmp_path, cases.word_piece(model_input_names=["input_ids", "attention_mask"]))
    assert encode_input(tokenizer, "fox", "fox")[1] == 5


def changed(name: str, **steps: Any) -> dict[str, Any]:
    """A folder's tokenizer.json alone, with other steps or other parts of its model."""
    file = FOLDERS[name]["tokenizer.json"]
    return {"tokenizer.json": file | steps | {"model": file["model"] | steps.get("model", {})}}


def precompiled(charsmap: bytes) -> dict[str, Any]:
    encoded = base64.b64encode(charsmap).decode()
    return changed(
        "xlm-roberta", normalizer={"type": "Precompiled", "precompiled_charsmap": encoded}
    )


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (cases.word_piece(do_lower_case="no"), "do_lower_case"),
        (cases.word_piece(truncation_side="middle"), "truncation_side"),
        (cases.word_piece(cls_token="<go>"), 'cls_token, "<go>", is not in'),
        (cases.word_piece(old=True, unk_token="?"), "unk_token"),
        (cases.word_piece(old=True, tokenizer_class="BertJapaneseTokenizer"), "BertJapanese"),
        (cases.roberta(old=True) | {"merges.txt": "q z"}, "merges.txt holds"),
        (changed("bert", model={"continuing_subword_prefix": "@@"}), "subword_prefix"),
        (changed("bert", model={"type": "WordLevel"}), "only BPE, WordPiece and Unigram"),
        (changed("xlm-roberta", model={"unk_id": 999}), "unknown token's id is 999"),
        (changed("roberta", post_processor=cases.ROBERTA_FRAME | {"cls": ["x", 999]}), "token 999"),
        (precompiled(b"\x04\0\0\0\0\0\xff\x0f"), "precompiled_charsmap is damaged"),
        (precompiled(cases.charsmap({"a": "xyz", "b": "c"})[:-4]), "charsmap is damaged"),
    ],
)
def test_a_damaged_or_unknown_tokenizer_is_refused(
    files: dict[str, Any], cause: str, tmp_path: Path
) -> None:
    with pytest.raises(ModelLoadError, match=cause):
        load(tmp_path, files)
