"""The shapes of each family of models, for random ones of any size."""

from dataclasses import dataclass, replace

from .._load.random_model import RandomModel, Setting, Shapes

_EXPERTS, _EXPERT_INNER, _WINDOW = 8, 32, 40
_ROUTING: dict[str, Setting] = {
    "expert_count": _EXPERTS,
    "expert_used_count": 3,
    "expert_feed_forward_length": _EXPERT_INNER,
}


@dataclass(frozen=True, slots=True)
class Sizes:
    """The defaults are those of a tiny model."""

    format: str = "Q8_0"
    layers: int = 2
    hidden: int = 64
    inner: int = 96
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    vocabulary: int = 256


def llama(sizes: Sizes) -> RandomModel:
    return _model("llama", sizes, [_attention(sizes) | _feed_forward(sizes)] * sizes.layers)


def gemma4(sizes: Sizes, period: int, shared_layers: int, window: int) -> RandomModel:
    """Every `period`th layer has full attention, with heads of twice the size."""
    hidden, per_layer, full_size = sizes.hidden, sizes.head_size, 2 * sizes.head_size
    has_window = [(layer + 1) % period > 0 for layer in range(sizes.layers - 1)] + [False]
    blocks = []
    for layer, slides in enumerate(has_window):
        own = sizes if slides else replace(sizes, head_size=full_size)
        block = _attention(own, has_norms=True) | _feed_forward(own)
        block |= _norms(hidden, "post_attention_norm", "post_ffw_norm", "post_norm")
        block |= {"inp_gate": (per_layer, hidden), "proj": (hidden, per_layer)}
        if layer >= sizes.layers - shared_layers:
            del block["attn_k"], block["attn_v"], block["attn_k_norm"]
        blocks.append(block | {"layer_output_scale": (1,)})
    settings: dict[str, Setting] = {
        "attention.key_length": full_size,
        "attention.value_length": full_size,
        "attention.key_length_swa": sizes.head_size,
        "attention.value_length_swa": sizes.head_size,
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": has_window,
        "attention.shared_kv_layers": shared_layers,
        "embedding_length_per_layer_input": per_layer,
        "final_logit_softcapping": 30.0,
    }
    model = _model("gemma4", sizes, blocks, settings)
    del model.shapes["output.weight"]
    model.shapes["per_layer_token_embd.weight"] = (sizes.vocabulary, sizes.layers * per_layer)
    model.shapes["per_layer_model_proj.weight"] = (sizes.layers * per_layer, hidden)
    model.shapes["per_layer_proj_norm.weight"] = (per_layer,)
    model.shapes["rope_freqs.weight"] = (full_size // 2,)
    return model


def tiny_models() -> dict[str, RandomModel]:
    """One of each family, by its name."""
    sizes = Sizes()
    hidden, width = sizes.hidden, sizes.head_size * sizes.kv_heads
    plain = _attention(sizes) | _feed_forward(sizes)
    normed = _attention(sizes, has_norms=True)
    biases = {"attn_q.bias": (2 * width,), "attn_k.bias": (width,), "attn_v.bias": (width,)}
    gemma3 = plain | normed | _norms(hidden, "post_attention_norm", "post_ffw_norm")
    phi3 = {name: plain[name] for name in ("attn_norm", "attn_output", "ffn_norm", "ffn_down")}
    phi3 |= {"attn_qkv": (4 * width, hidden), "ffn_up": (2 * sizes.inner, hidden)}
    window: dict[str, Setting] = {"attention.sliding_window": _WINDOW}
    experts = normed | _norms(hidden, "ffn_norm") | _experts(hidden)
    return {
        "Llama": llama(sizes),
        "Mistral": _model("llama", sizes, [plain] * 2, window),
        "Qwen2": _model("qwen2", sizes, [plain | biases] * 2),
        "Qwen3": _model("qwen3", sizes, [plain | normed] * 2),
        "Qwen3 MoE": _model("qwen3moe", sizes, [experts] * 2, _ROUTING),
        "Qwen3.5": _qwen35(sizes, has_experts=False),
        "Qwen3.5 MoE": _qwen35(sizes, has_experts=True),
        "Gemma 3": _model(
            "gemma3", sizes, [gemma3] * 2, window | {"attention.sliding_window_pattern": 2}
        ),
        "Gemma 4": gemma4(replace(sizes, layers=4), period=2, shared_layers=2, window=_WINDOW),
        "Phi-3": _model("phi3", sizes, [phi3] * 2),
        "DeepSeek": _deepseek(sizes),
        "GPT-2": _gpt2(sizes),
        "gpt-oss": _gpt_oss(sizes),
        "LFM2 MoE": _lfm(sizes, "lfm2moe"),
        "LFM3": _lfm(sizes, "lfm3"),
    }


def _qwen35(sizes: Sizes, has_experts: bool) -> RandomModel:
    hidden, key_size, key_heads, value_heads, taps = sizes.hidden, 128, 1, 2, 4
    values, channels = value_heads * key_size, (2 * key_heads + value_heads) * key_size
    recurrent: Shapes = {
        "attn_qkv": (channels, hidden),
        "attn_gate": (values, hidden),
        **dict.fromkeys(["ssm_alpha", "ssm_beta"], (value_heads, hidden)),
        **dict.fromkeys(["ssm_a", "ssm_dt.bias"], (value_heads,)),
        "ssm_conv1d": (channels, taps),
        "ssm_norm": (key_size,),
        "ssm_out": (hidden, values),
    }
    # Each query has a gate beside it.
    full = _attention(sizes, has_norms=True)
    full["attn_q"] = (2 * sizes.heads * sizes.head_size, hidden)
    common = _norms(hidden, "attn_norm", "post_attention_norm")
    settings: dict[str, Setting] = {
        "full_attention_interval": 2,
        "rope.dimension_count": 16,
        "ssm.conv_kernel": taps,
        "ssm.state_size": key_size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": values,
    }
    if has_experts:
        common |= _experts(hidden) | _gated(hidden, 64, "_shexp")
        common["ffn_gate_inp_shexp"] = (1, hidden)
        settings |= _ROUTING | {"expert_shared_feed_forward_length": 64}
    else:
        common |= _gated(hidden, sizes.inner)
    blocks = [recurrent | common, full | common, recurrent | common]
    return _model("qwen35moe" if has_experts else "qwen35", sizes, blocks, settings)


def _deepseek(sizes: Sizes) -> RandomModel:
    hidden, heads, size, latent, rotary = sizes.hidden, sizes.heads, 32, 64, 32
    attention: Shapes = {
        **_norms(hidden, "attn_norm", "ffn_norm"),
        "attn_q": (heads * (size + rotary), hidden),
        "attn_kv_a_mqa": (latent + rotary, hidden),
        "attn_kv_a_norm": (latent,),
        "attn_k_b": (heads, latent, size),
        "attn_v_b": (heads, size, latent),
        "attn_output": (hidden, heads * size),
    }
    experts = _experts(hidden) | _gated(hidden, _EXPERT_INNER, "_shexp")
    blocks = [_gated(hidden, sizes.inner), experts | {"exp_probs_b.bias": (_EXPERTS,)}]
    settings: dict[str, Setting] = {
        **_ROUTING,
        "attention.head_count_kv": 1,
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rotary,
        "attention.value_length": latent,
        "attention.key_length_mla": size + rotary,
        "attention.value_length_mla": size,
        "rope.dimension_count": rotary,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
        "expert_group_count": 4,
        "expert_group_used_count": 2,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
    }
    return _model("deepseek2", sizes, [attention | block for block in blocks], settings)


def _gpt2(sizes: Sizes) -> RandomModel:
    hidden, inner, context = sizes.hidden, sizes.inner, 2048
    block = _norms(hidden, "attn_norm", "ffn_norm")
    block |= {"attn_qkv": (3 * hidden, hidden), "attn_output": (hidden, hidden)}
    block |= {"ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    block |= {f"{name}.bias": shape[:1] for name, shape in block.items()}
    own = replace(sizes, kv_heads=sizes.heads, head_size=hidden // sizes.heads)
    model = _model("gpt2", own, [block] * 2, {"context_length": context})
    model.shapes["output_norm.bias"] = (hidden,)
    model.shapes["position_embd.weight"] = (context, hidden)
    return model


def _gpt_oss(sizes: Sizes) -> RandomModel:
    matrices = _attention(sizes) | _experts(sizes.hidden)
    biases: Shapes = {f"{name}.bias": shape[:-1] for name, shape in matrices.items() if shape[1:]}
    block = matrices | biases | _norms(sizes.hidden, "post_attention_norm")
    block["attn_sinks"] = (sizes.heads,)
    return _model("gpt-oss", sizes, [block] * 2, _ROUTING | {"attention.sliding_window": _WINDOW})


def _lfm(sizes: Sizes, architecture: str) -> RandomModel:
    hidden, taps = sizes.hidden, 3
    convolution: Shapes = {
        "attn_norm": (hidden,),
        "shortconv.in_proj": (3 * hidden, hidden),
        "shortconv.conv": (hidden, taps),
        "shortconv.out_proj": (hidden, hidden),
    }
    attention = _attention(sizes, has_norms=True)
    settings: dict[str, Setting] = {
        "shortconv.l_cache": taps,
        "attention.head_count_kv": [sizes.kv_heads, 0, sizes.kv_heads],
    }
    if architecture == "lfm3":
        attention["attn_gate"] = (sizes.heads, hidden)
        common = _feed_forward(sizes) | _norms(hidden, "post_attention_norm", "post_ffw_norm")
        settings |= {
            "attention.sliding_window": _WINDOW,
            "attention.sliding_window_pattern": [True, False, False],
            "rope.freq_base_swa": 1000.0,
        }
    else:
        common = _norms(hidden, "ffn_norm") | _experts(hidden) | {"exp_probs_b.bias": (_EXPERTS,)}
        settings |= _ROUTING
    blocks = [block | common for block in (attention, convolution, attention)]
    model = _model(architecture, sizes, blocks, settings)
    if architecture != "lfm3":
        model.shapes["token_embd_norm.weight"] = model.shapes.pop("output_norm.weight")
    return model


def _model(
    architecture: str,
    sizes: Sizes,
    blocks: list[Shapes],
    settings: dict[str, Setting] | None = None,
) -> RandomModel:
    shapes = _norms(sizes.hidden, "output_norm")
    shapes |= dict.fromkeys(["token_embd", "output"], (sizes.vocabulary, sizes.hidden))
    for layer, block in enumerate(blocks):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    usual: dict[str, Setting] = {
        "block_count": len(blocks),
        "context_length": 2048,
        "embedding_length": sizes.hidden,
        "feed_forward_length": sizes.inner,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.key_length": sizes.head_size,
        "attention.value_length": sizes.head_size,
    }
    named = {
        name if name.endswith((".bias", "ssm_a")) else f"{name}.weight": shape
        for name, shape in shapes.items()
    }
    return RandomModel(architecture, sizes.format, usual | (settings or {}), named)


def _norms(width: int, *names: str) -> Shapes:
    return dict.fromkeys(names, (width,))


def _attention(sizes: Sizes, has_norms: bool = False) -> Shapes:
    queries, keys = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
    return {
        "attn_norm": (sizes.hidden,),
        "attn_q": (queries, sizes.hidden),
        **dict.fromkeys(["attn_k", "attn_v"], (keys, sizes.hidden)),
        "attn_output": (sizes.hidden, queries),
        **(_norms(sizes.head_size, "attn_q_norm", "attn_k_norm") if has_norms else {}),
    }


def _gated(hidden: int, inner: int, suffix: str = "") -> Shapes:
    projections = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return {f"ffn_{name}{suffix}": shape for name, shape in projections.items()}


def _feed_forward(sizes: Sizes) -> Shapes:
    return _norms(sizes.hidden, "ffn_norm") | _gated(sizes.hidden, sizes.inner)


def _experts(hidden: int) -> Shapes:
    each = _gated(hidden, _EXPERT_INNER, "_exps")
    stacked: Shapes = {name: (_EXPERTS, *shape) for name, shape in each.items()}
    return stacked | {"ffn_gate_inp": (_EXPERTS, hidden)}
