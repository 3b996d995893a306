"""Every kernel against the `gguf` package's dequantization."""

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grid_models import GRID_FORMATS
from rushlight import _core

# The byte offsets of each format's F16 scales. Any bits are valid everywhere else.
SCALES = {name: [0] for name in ("Q8_0", "Q5_0", "Q4_0", "IQ4_NL", "IQ4_XS", *GRID_FORMATS)}
SCALES |= {name: [0, 2] for name in ("Q5_1", "Q4_1", "Q5_K", "Q4_K")}
SCALES |= {"Q6_K": [208], "Q3_K": [108], "Q2_K": [80, 82], "MXFP4": []}
FORMATS = ["F32", "F16", "BF16", *SCALES]


def block(name):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


def decode(name, stored):
    return gguf.quants.dequantize(stored, gguf.GGMLQuantizationType[name])


@st.composite
def matrices(draw, name):
    """Stored rows with arbitrary codes, or only extreme ones, and a source of randomness."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    weights, size = block(name)
    rows, blocks = draw(st.integers(1, 100)), draw(st.integers(1, 600 // weights))
    if name not in SCALES:
        values = rng.standard_normal((rows, blocks), np.float32)
        return gguf.quants.quantize(values, gguf.GGMLQuantizationType[name]).view(np.uint8), rng
    choices = draw(st.sampled_from([range(256), [0x00], [0xFF], [0x80], [0x7F, 0x80]]))
    stored = rng.choice(np.array(choices, np.uint8), (rows, blocks, size))
    for offset in SCALES[name]:
        scales = rng.standard_normal((rows, blocks, 1)) * draw(st.sampled_from([1e-6, 0.01, 50]))
        stored[:, :, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    if name == "MXFP4":
        stored[:, :, 0] = rng.integers(100, 135, (rows, blocks))
    return stored.reshape(rows, -1), rng


def multiply(name, stored, x, kernels, mmap=False):
    rows, columns = len(stored), x.shape[1]
    flat = _core.multiply(name, stored.tobytes(), rows, columns, x.ravel(), kernels, mmap)
    return flat.reshape(len(x), rows)


@pytest.mark.parametrize("name", FORMATS)
@given(st.data())
@settings(max_examples=30)
def test_rows_dequantize_exactly(name, data):
    stored, _ = data.draw(matrices(name))
    weights = decode(name, stored)
    assert np.array_equal(_core.dequantize(name, stored.tobytes(), *weights.shape), weights.ravel())


@pytest.mark.parametrize("name", FORMATS)
@given(st.data(), st.integers(1, 20) | st.sampled_from([63, 64, 65, 129, 512]), st.booleans())
@settings(max_examples=25)
def test_products_are_right_and_identical_in_all_kernels(name, data, tokens, saturated):
    stored, rng = data.draw(matrices(name))
    weights = decode(name, stored).astype(np.float64)
    # These activations lose nothing in 8 bits, so only the rounding of sums is left to allow for.
    shape = (tokens, weights.shape[1])
    x = rng.integers(-127, 128, shape).astype(np.float32)
    x[:, :: 1 if saturated else 32] = rng.choice([-127, 127], (tokens, 1))
    x *= np.repeat(2.0 ** rng.integers(-6, 3, shape), 32, axis=1)[:, : shape[1]]

    *others, scalar = (multiply(name, stored, x, kernels) for kernels in _core.available_kernels())
    magnitude = np.abs(x).sum(1, keepdims=True) * np.abs(weights).max(1)
    assert np.all(np.abs(scalar - x @ weights.T) <= 1e-5 * magnitude)
    for products in others:
        assert np.array_equal(products, scalar)
    for kernels in _core.available_kernels():
        assert np.array_equal(multiply(name, stored, x[:3], kernels, mmap=True), scalar[:3])
    assert np.array_equal(multiply(name, stored, x[-1:], _core.available_kernels()[0]), scalar[-1:])


@pytest.mark.parametrize("kernels", _core.available_kernels())
def test_activations_round_to_the_nearest_step_and_pass_nan_on(kernels):
    identity = gguf.quants.quantize(127 * np.eye(64, dtype="f"), gguf.GGMLQuantizationType.Q8_0)
    x = np.random.default_rng(0).standard_normal((50, 64), np.float32)
    x[0], x[1] = 0, 1e-42
    step = np.abs(x).reshape(50, 2, 32).max(-1).repeat(32, axis=1) / 127
    assert np.all(np.abs(multiply("Q8_0", identity, x, kernels) / 127 - x) <= 0.501 * step + 1e-36)
    x[2, 5] = np.nan
    assert np.isnan(multiply("Q8_0", identity, x, kernels)[2]).all()


BUDGETS = {
    "Q8_0": 0.0056,
    "Q6_K": 0.0185,
    "Q5_K": 0.037,
    "Q5_1": 0.037,
    "Q5_0": 0.043,
    "Q4_K": 0.073,
    "Q4_0": 0.086,
}


@pytest.mark.parametrize(("name", "budget"), [("F16", 3e-4), ("BF16", 2e-3), *BUDGETS.items()])
def test_quantizers_stay_within_their_error_budget(name, budget):
    x = np.random.default_rng(0).standard_normal(256 * 64, np.float32)
    x[:256] = 0
    decoded = decode(name, np.frombuffer(_core.quantize(name, x), np.uint8))
    assert not decoded[:256].any()
    assert np.linalg.norm(decoded - x) / np.linalg.norm(x) < budget
