"""llama2.c's checkpoints, against the models that they were written from."""

import struct

import numpy as np
import pytest

import samples
import tiny
from families import EXPECTED, kl
from llama2c import write_checkpoint, write_tokenizer
from rushlight import Model, ModelLoadError, Tokenizer, convert

TRANSFORMERS = dict(np.load(EXPECTED / "logits.npz"))
SPM = tiny.sentence_piece()


@pytest.fixture
def checkpoint(tmp_path):
    write_tokenizer(SPM, tmp_path / "tokenizer.bin")
    return write_checkpoint(tiny.Tiny({}, SPM), tmp_path / "stories.bin")


@pytest.mark.parametrize(("version", "bound"), [(0, 3e-6), (1, 3e-6), (2, 5e-3)])
@pytest.mark.parametrize("name", ["grouped", "tied"])
def test_it_gives_transformers_logits_directly_and_converted(
    name, version, bound, model_file, tmp_path
):
    # Groups of 64 run on from one row of the down projection into the next.
    path = write_checkpoint(tiny.Tiny(tiny.VARIANTS[name]), tmp_path / "m.bin", version, group=64)
    convert(path, tmp_path / "m.gguf", quantize="f32", tokenizer=model_file)
    for source, tokenizer in ((path, model_file), (tmp_path / "m.gguf", None)):
        with Model.load(source, tokenizer=tokenizer) as model:
            assert kl(TRANSFORMERS[name], model.logits(tiny.TOKENS)[tiny.POSITIONS]) < bound


@pytest.mark.parametrize("old", [False, True])
def test_its_tokenizer_is_that_of_the_same_vocabulary_in_gguf(checkpoint, tmp_path, old):
    own = write_tokenizer(SPM, tmp_path / "tokenizer.bin", old)
    expected = Tokenizer.load(tiny.Tiny({}, SPM).write_gguf(tmp_path / "expected.gguf"))
    convert(checkpoint, converted := tmp_path / "converted.gguf")
    for tokenizer in map(Tokenizer.load, (own, checkpoint, converted)):
        for text in [*samples.TEXTS, "red fox"]:
            assert tokenizer.encode(text, add_bos=True) == expected.encode(text, add_bos=True)
            assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_story_ends_at_the_start_of_the_next(checkpoint, tmp_path):
    for tokenizer in (None, tiny.Tiny({}, SPM).write_folder(tmp_path / "other")):
        with Model.load(checkpoint, tokenizer=tokenizer) as model:
            reply = model.generate("red", logit_bias={1: 100})
        assert (reply.tokens, reply.finish_reason) == ([], "stop")


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("stories.bin", lambda d: d[:-4], r"truncated.*\d+ bytes"),
        ("stories.bin", lambda d: d[:28], "truncated"),
        ("stories.bin", lambda d: d + b"1234", "too long"),
        ("stories.bin", lambda d: struct.pack("<i", 1 << 21) + d[4:], "truncated"),
        ("stories.bin", lambda d: b"24ka\3\0\0\0" + d, "version 3"),
        ("stories.bin", lambda d: b"24ka\2\0\0\0" + d[:28] + bytes(999), "header is damaged"),
        ("tokenizer.bin", None, "needs its tokenizer.bin"),
        ("tokenizer.bin", lambda d: d[:-1], "tokenizer.bin.*truncated"),
        ("tokenizer.bin", lambda d: d[:-9], "has 291 tokens, but .* has 292"),
    ],
)
def test_damage_is_named_and_leaves_no_file(checkpoint, tmp_path, file, damage, cause):
    path = tmp_path / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    before = set(tmp_path.iterdir())
    for attempt in (Model.load, lambda source: convert(source, tmp_path / "out.gguf")):
        with pytest.raises(ModelLoadError, match=cause):
            attempt(checkpoint)
    assert set(tmp_path.iterdir()) == before
