"""Every architecture against transformers, and against itself however it is run."""

from itertools import islice

import numpy as np
import pytest

import tiny
from families import POSITIONS, VARIANTS, YARN, can_shift, checksum, family, kl
from recorded import BOUND, CONVERTED, LOGITS, bound
from rushlight import Model, ModelLoadError, Snapshot, SnapshotError, _core

EXACT = {"max_tokens": 12, "ignore_eos": True, "seed": 1, "logprobs": 2}


def divergence(name, path, **options):
    with Model.load(path, context_length=512, **options) as model:
        return kl(LOGITS[name], model.logits(tiny.TOKENS)[POSITIONS])


@pytest.mark.parametrize(
    ("name", "container"),
    [(name, "folder") for name in VARIANTS] + [(name, "gguf") for name in CONVERTED],
)
def test_it_matches_transformers_and_itself(name, container, tmp_path):
    path = getattr(family(name), f"write_{container}")(tmp_path / "model")
    if container == "gguf":
        assert checksum(path) == CONVERTED[name]["tensors"]
    prompts = [tiny.TOKENS[start:end] for start, end in [(0, 290), (7, 8), (50, 180), (9, 45)]]
    # A model that can't shift stops short of the context's end.
    length = {"overflow": "shift", "max_tokens": 300} if can_shift(name) else {"max_tokens": 100}
    read = length["max_tokens"] - 50
    with Model.load(path, context_length=512, threads=1, batch_tokens=512) as model:
        logits = model.logits(tiny.TOKENS)
        alone = [model.generate(prompt, **EXACT) for prompt in prompts]
        prefix = Snapshot.from_buffer(model.prefill(tiny.TOKENS[:270]).to_bytes())
        stream = model.stream(prompts[0], **EXACT | length)
        list(islice(stream, read))
        paused, rest = (
            Snapshot.from_buffer(stream.snapshot().to_bytes()),
            stream.result().logprobs[read:],
        )
    assert kl(LOGITS[name], logits[POSITIONS]) < bound(name)

    for index, kernels in enumerate(_core.available_kernels()):
        options = {"threads": 3, "batch_tokens": 37 - 30 * (index % 2), "mmap": index == 0}
        with Model.load(path, context_length=512, kernels=kernels, **options) as model:
            streams = [model.stream(prompt, snapshot=prefix, **EXACT).start() for prompt in prompts]
            assert np.array_equal(model.logits(tiny.TOKENS), logits)
            assert [stream.result() for stream in streams] == alone
            assert streams[0].result().usage.cached_tokens == 270
            assert model.resume(paused).result().logprobs == rest


NO_ROPE = {"rope_scaling": {"type": "linear", "factor": 1e9}, "rope_local_base_freq": 1e30}
ABLATIONS = [
    *((name, NO_ROPE) for name in ["mistral", "qwen3", "qwen3-moe", "gemma3", "deepseek-v3"]),
    *((name, {"rope_scaling": None}) for name in ["qwen2", "deepseek-v2", "phi3-long"]),
    *((name, {"sliding_window": None}) for name in ["mistral-window", "qwen2-window", "phi3-long"]),
    ("gemma3", {"sliding_window": 999}),
    ("gemma3-capped", {"final_logit_softcapping": None}),
    ("phi3-long", {"original_max_position_embeddings": 512, "max_position_embeddings": 16384}),
    ("qwen3-moe", {"norm_topk_prob": False}),
    ("deepseek-v2-lite", {"rope_scaling": YARN}),
    ("deepseek-v2", {"topk_group": 1}),
    ("deepseek-v3", {"n_group": 1}),
    ("deepseek-v3", {"scoring_func": "softmax"}),
    ("deepseek-v3", {"routed_scaling_factor": 1.0}),
    ("deepseek-v3", {"rope_interleave": False}),
    ("deepseek-v3", "e_score_correction_bias"),
    ("qwen2", "_proj.bias"),
]


@pytest.mark.parametrize(("name", "left_out"), ABLATIONS, ids=lambda value: str(value)[:40])
def test_leaving_a_feature_out_misses_the_bound_tenfold(name, left_out, tmp_path):
    source = family(name)
    if isinstance(left_out, str):
        source.weights = {k: w * (left_out not in k) for k, w in source.weights.items()}
    else:
        source.config |= left_out
    assert divergence(name, source.write_folder(tmp_path)) > 10 * BOUND


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "deepseek-v2-lite"])
def test_a_q8_0_cache_is_near_and_reproducible_in_half_the_size(name, tmp_path):
    path = family(name).write_folder(tmp_path)
    assert divergence(name, path) < divergence(name, path, kv_type="q8_0") < 5 * BOUND
    with Model.load(path) as wide, Model.load(path, kv_type="q8_0") as model:
        assert 32 * model.info.kv_bytes_per_token == 17 * wide.info.kv_bytes_per_token
        logits, snapshot = (
            model.logits(tiny.TOKENS),
            Snapshot.from_buffer(model.prefill(tiny.TOKENS[:75]).to_bytes()),
        )
        reply = model.generate(tiny.TOKENS, cache_salt="cold", **EXACT)
        with pytest.raises(SnapshotError, match="kv_type"):
            wide.generate(tiny.TOKENS, snapshot=snapshot)
    for kernels in _core.available_kernels():
        with Model.load(path, kv_type="Q8_0", kernels=kernels, batch_tokens=5) as model:
            assert np.array_equal(model.logits(tiny.TOKENS), logits)
            assert model.generate(tiny.TOKENS, snapshot=snapshot, **EXACT) == reply


def test_a_cache_type_that_cannot_be_had_is_named(model_file):
    for kind, cause in [("q8_0", "multiple of 32"), ("q4_0", "must be")]:
        with pytest.raises(ValueError, match=cause):
            Model.load(model_file, kv_type=kind)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_with_an_image_encoder_loads_as_its_text_model(tmp_path, prefix):
    source = family("gemma3")
    text = {
        key: value for key, value in source.config.items() if "rope" not in key and "tie" not in key
    }
    text["rope_parameters"] = {
        "full_attention": {"rope_type": "linear", "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    }
    text["layer_types"] = [f"{'full' if n == 5 else 'sliding'}_attention" for n in range(7)]
    source.config = {"model_type": "gemma3", "text_config": text, "vision_config": {}}
    source.weights = {k.replace("model.", prefix, 1): w for k, w in source.weights.items()}
    source.weights["vision_tower.vision_model.head.weight"] = np.ones((2, 2), np.float32)
    assert divergence("gemma3", source.write_folder(tmp_path)) < BOUND


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "relu"}, "hidden_activation"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen2", {"rope_scaling": {"type": "default", "mrope_section": [2, 3]}}, "mrope_section"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", {"quantization_config": {"quant_method": "awq"}}, "awq.*fp8"),
        ("qwen3-moe", {"num_experts_per_tok": 9}, "9 of 8 experts"),
        ("phi3-long", {"partial_rotary_factor": 0.5}, "8 numbers for 4 pairs"),
        ("deepseek-v3", {"n_group": 5}, "5 equal groups"),
        ("deepseek-v3", {"scoring_func": "sqrtsoftplus"}, "sqrtsoftplus.*sigmoid"),
        ("deepseek-v3", {"topk_method": "hashed"}, "hashed.*noaux_tc"),
        ("deepseek-v3", {"model_type": "deepseek_v32"}, "deepseek_v32.*deepseek_v3"),
        ("deepseek-v3", {"num_hidden_layers": 2}, "layers.2.* has no place"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, changes, cause, tmp_path):
    source = family(name)
    source.config |= changes
    with pytest.raises(ModelLoadError, match=cause):
        Model.load(source.write_folder(tmp_path))
