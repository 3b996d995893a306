"""IQ2 and IQ3 in whole files. test_kernels.py has their bare kernels."""

import logging
from pathlib import Path

import gguf
import numpy as np
import pytest

import tiny
from checks import logits
from families import EXPECTED, kl
from grid_models import GRID_FORMATS, write_mixed
from rushlight import Model, _core, convert

# Each engine rounds the input of a quantized matmul to 8 bits, in its own way.
ROUNDING = 1e-3


@pytest.fixture(scope="module")
def mixed(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_mixed(tmp_path_factory.mktemp("mixed") / "Q4_K_M.gguf")


@pytest.fixture(scope="module")
def exact(tmp_path_factory: pytest.TempPathFactory) -> np.ndarray:
    return logits(write_mixed(tmp_path_factory.mktemp("exact") / "F32.gguf", dequantized=True))


@pytest.mark.parametrize("name", GRID_FORMATS)
def test_every_entry_of_a_grid_is_the_gguf_packages_in_all_kernels(name: str) -> None:
    kind = gguf.GGMLQuantizationType[name]
    stored = np.random.RandomState(0).randint(0, 256, (512, gguf.GGML_QUANT_SIZES[kind][1]), "u1")
    stored[:, :2] = np.float16([1]).view(np.uint8)
    weights = gguf.quants.dequantize(stored, kind)
    grid = getattr(gguf.quants, name).grid[0, 0]
    # An entry is known here only up to its scale.
    drawn, listed = (
        {(vector / vector.max()).tobytes() for vector in vectors}
        for vectors in (np.abs(weights).reshape(-1, grid.shape[1]), grid)
    )
    assert drawn == listed
    assert np.array_equal(_core.dequantize(name, stored.tobytes(), 512, 256), weights.ravel())
    x = 127 * np.eye(256, dtype=np.float32).ravel()
    for kernels in _core.available_kernels():
        products = _core.multiply(name, stored.tobytes(), 512, 256, x, kernels, False)
        assert np.array_equal(products, 127 * weights.T.ravel()), kernels


def test_a_mixed_file_agrees_with_its_weights_and_llama_cpp(mixed: Path, exact: np.ndarray) -> None:
    with Model.load(mixed) as model:
        assert {*GRID_FORMATS, "Q4_K"} <= set(model.info.formats)
        ours = model.logits(tiny.TOKENS)
    assert kl(exact, ours) < ROUNDING
    assert kl(np.load(EXPECTED / "grid_formats.npy"), ours[tiny.POSITIONS]) < ROUNDING


def test_a_mixed_file_has_the_same_bits_however_it_is_run(mixed: Path) -> None:
    with Model.load(mixed, threads=1) as model:
        expected = model.logits(tiny.TOKENS[:24])
    for index, kernels in enumerate(_core.available_kernels()):
        with Model.load(mixed, kernels=kernels, batch_tokens=23, mmap=index == 0) as model:
            assert np.array_equal(model.logits(tiny.TOKENS[:24]), expected), kernels


def test_candle_runs_them_as_q8_0(
    mixed: Path, exact: np.ndarray, caplog: pytest.LogCaptureFixture
) -> None:
    with (
        caplog.at_level(logging.INFO, "rushlight"),
        Model.load(mixed, device="candle-cpu") as model,
    ):
        assert kl(exact[:24], model.logits(tiny.TOKENS[:24])) < ROUNDING
    assert all(f"no {name}, so those weights became Q8_0" in caplog.text for name in GRID_FORMATS)


def test_a_mixed_file_converts(mixed: Path, exact: np.ndarray, tmp_path: Path) -> None:
    convert(mixed, path := tmp_path / "out.gguf", quantize="f32")
    assert np.array_equal(logits(path), exact)
