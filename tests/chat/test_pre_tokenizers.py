"""Each name in `tokenizer.ggml.pre` cuts text as it does in llama.cpp."""

import json
from pathlib import Path

import pytest

import pre_tokenizer_cases as cases
from families import EXPECTED
from rushlight import ModelLoadError, Tokenizer

DIGESTS = json.loads((EXPECTED / "pre_tokenizers.json").read_text())


@pytest.mark.parametrize("name", DIGESTS)
def test_ids_are_those_of_llama_cpp(name: str, tmp_path: Path) -> None:
    encode = Tokenizer.load(cases.write(tmp_path / "m.gguf", name))._core.encode
    for piece_bytes in (None, 0):
        ids = [encode(text, False, False, None, piece_bytes) for text in cases.comparable(name)]
        assert cases.digest(ids) == DIGESTS[name]


def test_every_name_that_is_accepted_has_been_compared(tmp_path: Path) -> None:
    with pytest.raises(ModelLoadError, match='"superbpe"') as caught:
        Tokenizer.load(cases.write(tmp_path / "m.gguf", "superbpe"))
    assert sorted(str(caught.value).split("these are: ")[1].split(", ")) == sorted(DIGESTS)
