"""DeepSeek's cache, and the forms that its files come in."""

import json

import numpy as np
import pytest

import tiny
from families import family, kl
from rushlight import Model, ModelLoadError

MLA_KEYS = {f"deepseek2.attention.{kind}_length_mla": None for kind in ("key", "value")}
OLD_SIZES = {
    f"deepseek2.attention.{key}": size
    for key, size in {"key_length": 64, "value_length": 64, "head_count_kv": 4}.items()
}


def logits(path, tokens=tiny.TOKENS, **options):
    with Model.load(path, context_length=len(tokens), **options) as model:
        assert model.info.kv_bytes_per_token == 3 * (64 + 32) * 2
        return model.logits(tokens)


def with_tensors(source, change):
    tensors = change(dict(source._gguf_tensors()))
    source._gguf_tensors = tensors.items
    return source


def layouts(kind, folder):
    """With the two tensors and their keys; with one tensor; with the two, flat, and no keys."""
    source = family("deepseek-v2-lite")
    whole = {
        f"blk.{layer}.attn_kv_b.weight": source.weights[
            f"model.layers.{layer}.self_attn.kv_b_proj.weight"
        ]
        for layer in range(3)
    }

    def split(name):
        return "attn_k_b" in name or "attn_v_b" in name

    yield source.write_gguf(folder / "new", kind)
    for name, change in {
        "old": lambda all: {k: w for k, w in all.items() if not split(k)} | whole,
        "bare": lambda all: all,
        "both": lambda all: (
            {k: w.reshape(-1, w.shape[-1]) if split(k) else w for k, w in all.items()} | whole
        ),
    }.items():
        yield with_tensors(family(source.name), change).write_gguf(
            folder / name, kind, MLA_KEYS | OLD_SIZES
        )


@pytest.mark.parametrize("mmap", [False, True])
def test_every_gguf_layout_gives_the_latent_cache_and_the_same_logits(tmp_path, mmap):
    first, *others = (logits(path, mmap=mmap) for path in layouts("F16", tmp_path))
    assert all(np.array_equal(first, other) for other in others)
    quantized = [kl(first, logits(path, mmap=mmap)) for path in layouts("Q8_0", tmp_path)]
    assert 0 < max(quantized) < min(2 * min(quantized), 0.05)


@pytest.mark.parametrize(("multiplier", "correction"), [(0.0707, 1.590), (0.1, 1.874)])
def test_yarns_multiplier_scales_the_softmax_at_every_position(tmp_path, multiplier, correction):
    def at(multiplier, query_scale):
        scaled = lambda all: {k: w * query_scale if "attn_q." in k else w for k, w in all.items()}  # noqa: E731
        metadata = {"deepseek2.rope.scaling.yarn_log_multiplier": multiplier}
        path = with_tensors(family("deepseek-v2-lite"), scaled).write_gguf(
            tmp_path / "m", metadata=metadata
        )
        return logits(path, (tiny.TOKENS * 17)[:5001])[[1, 50, 5000]]

    corrected = at(multiplier, 1)
    np.testing.assert_allclose(corrected, at(1e-20, correction), atol=0.03)
    assert np.abs(corrected - at(1e-20, 1)).max(1).min() > 0.1


def test_a_missing_expert_scale_is_one(tmp_path):
    def at(scale):
        metadata = {"deepseek2.expert_weights_scale": scale}
        return logits(family("deepseek-v2").write_gguf(tmp_path / "m", metadata=metadata))

    assert np.array_equal(at(None), at(1.0))
    assert not np.array_equal(at(None), at(2.5))


def test_stacked_experts_and_a_drafting_layer_change_nothing(tmp_path):
    source = family("deepseek-v3")
    expected = logits(source.write_folder(tmp_path / "plain"))
    for layer in ("model.layers.1.mlp.experts", "model.layers.2.mlp.experts"):
        gates, ups, downs = (
            np.stack([source.weights.pop(f"{layer}.{n}.{kind}_proj.weight") for n in range(16)])
            for kind in ("gate", "up", "down")
        )
        source.weights |= {
            f"{layer}.gate_up_proj": np.hstack([gates, ups]),
            f"{layer}.down_proj": downs,
        }
    source.weights["model.layers.3.eh_proj.weight"] = np.ones((2, 2), np.float32)
    source.config["num_nextn_predict_layers"] = 1
    assert np.array_equal(logits(source.write_folder(tmp_path / "stacked")), expected)


def test_block_scaled_fp8_is_its_weights(tmp_path):
    source, rng, block = family("deepseek-v3"), np.random.default_rng(0), (48, 24)
    magnitudes = [
        m / 8 * 2.0**-6 if e == 0 else (1 + m / 8) * 2.0 ** (e - 7)
        for e in range(16)
        for m in range(8)
    ]
    levels, coded = np.float32([*magnitudes, *(-m for m in magnitudes)]), set()
    stored = family("deepseek-v3")
    for name, weights in source.weights.items():
        if "proj" in name:
            scales = rng.uniform(0.001, 0.003, -(-np.array(weights.shape) // block)).astype(
                np.float32
            )
            wide = np.kron(scales, np.ones(block, np.float32))[: len(weights), : weights.shape[1]]
            codes = np.searchsorted(magnitudes[:126], np.abs(weights / wide)) + 128 * (weights < 0)
            stored.weights |= {name: codes.astype(np.uint8), f"{name}_scale_inv": scales}
            weights[...] = levels[codes] * wide
            coded |= set(codes.flat)
    assert len(coded) > 240
    stored.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}
    file = stored.write_folder(tmp_path / "fp8") / "model.safetensors"
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b'"U8"', b'"F8_E4M3"')
    file.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])

    expected = logits(source.write_folder(tmp_path / "wide"), quantize="f16")
    assert np.array_equal(logits(file.parent), expected)
    assert np.array_equal(logits(file.parent, mmap=True), expected)
    assert kl(expected, logits(file.parent, quantize="q8_0")) < 0.1
    (file.parent / "config.json").write_text(json.dumps(source.config))
    with pytest.raises(ModelLoadError, match="F8_E4M3"):
        Model.load(file.parent)
