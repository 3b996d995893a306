"""Ministral 3 beyond its original context, where its queries grow with their position."""

from pathlib import Path

import numpy as np
import pytest
import safetensors

import tiny
from changes import as_folder
from checks import logits
from families import EXPECTED, MINISTRAL3_ROPE, family, kl
from query_scale import BETA, ORIGINAL, POSITIONS, ministral
from recorded import BOUND, bound
from relatives_cases import publish
from rushlight import Model, Snapshot, SnapshotError, convert

LOGITS = np.load(EXPECTED / "query_scale.npy")


def test_every_kind_of_file_matches_transformers(tmp_path: Path) -> None:
    folder = ministral().write_folder(tmp_path / "model")
    convert(folder, converted := tmp_path / "converted.gguf", quantize="f32")
    metadata = {
        "mistral3.rope.scaling.original_context_length": ORIGINAL,
        "mistral3.attention.temperature_scale": BETA,
    }
    file = ministral().write_gguf(tmp_path / "model.gguf", metadata=metadata)
    for path in (folder, converted, file, as_folder(publish)(ministral(), tmp_path / "wrapped")):
        found = logits(path, batch_tokens=100)[POSITIONS]
        assert kl(LOGITS, found) < bound("ministral3"), path.name


def test_candle_matches_transformers(tmp_path: Path) -> None:
    with Model.load(ministral().write_folder(tmp_path), device="candle-cpu") as model:
        found = model.logits(tiny.TOKENS[: POSITIONS[3] + 1])[POSITIONS[:4]]
    assert kl(LOGITS[:4], found) < bound("ministral3")


def test_the_scale_changes_no_bit_within_the_original_context(tmp_path: Path) -> None:
    scaled, plain = (logits(ministral(it).write_folder(tmp_path / str(it))) for it in (BETA, 0))
    assert (scaled != plain).any(axis=1).tolist() == [at >= ORIGINAL for at in range(len(plain))]
    assert kl(LOGITS, plain[POSITIONS]) > 10 * BOUND


def test_it_has_its_whole_context(tmp_path: Path) -> None:
    with Model.load(ministral().write_folder(tmp_path)) as model:
        assert model.info.context_length == model.info.trained_context_length == 8192


def test_only_a_longer_snapshot_depends_on_the_scale(tmp_path: Path) -> None:
    def resume(model: Model, snapshot: Snapshot) -> int:
        return model.generate(tiny.TOKENS[:99], snapshot=snapshot, max_tokens=1).usage.cached_tokens

    folder = ministral().write_folder(tmp_path / "first")
    with Model.load(folder) as model:
        short, long = (model.prefill(tiny.TOKENS[:end]) for end in (ORIGINAL, ORIGINAL + 1))
    short.save(tmp_path / "short.snapshot")
    with safetensors.safe_open(tmp_path / "short.snapshot", "numpy") as file:
        # Snapshots have had this fingerprint since before the scale was implemented.
        assert file.metadata()["settings"] == "bab3559cedeede5285ac3654f749d6a7"

    for snapshot in (long, Snapshot.from_buffer(long.to_bytes())):
        with Model.load(folder, context_length=128) as model:
            assert resume(model, snapshot) == ORIGINAL + 1
        for beta in (0, 0.25):
            with Model.load(ministral(beta).write_folder(tmp_path / "second")) as model:
                assert resume(model, short) == ORIGINAL
                with pytest.raises(SnapshotError, match="other settings"):
                    resume(model, snapshot)


def test_a_wrapped_mistral_that_states_a_scale_is_limited_to_where_it_is_1(tmp_path: Path) -> None:
    path = as_folder(publish)(family("mistral", rope_parameters=MINISTRAL3_ROPE), tmp_path)
    with pytest.raises(ValueError, match=r"limit is 512.*llama_4_scaling_beta"):
        Model.load(path, context_length=513)
