"""The published shapes of some popular models, and the GGUF settings and tensors that they imply.

Only what affects memory is here, and only the text model.
"""

from dataclasses import dataclass
from typing import Any

Settings = dict[str, Any]
Tensors = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Decoder:
    """A Llama, and the base of the other families."""

    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    is_tied: bool = True
    experts: int = 0
    expert_inner: int = 0

    @property
    def architecture(self) -> str:
        return "llama"

    def settings(self) -> Settings:
        """The metadata, without the architecture's prefix."""
        settings = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.hidden,
            "feed_forward_length": self.inner,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
        }
        if self.experts:
            settings["expert_count"] = self.experts
            settings["expert_used_count"] = min(8, self.experts)
            settings["expert_feed_forward_length"] = self.expert_inner
        return settings

    def tensors(self) -> Tensors:
        """The shape of each tensor, rows first."""
        shapes = self._outside_layers()
        for layer in range(self.layers):
            shapes |= {f"blk.{layer}.{name}": shape for name, shape in self._layer(layer).items()}
        is_whole = (".bias", ".scale", "ssm_a")
        return {it if it.endswith(is_whole) else f"{it}.weight": shapes[it] for it in shapes}

    def _outside_layers(self) -> Tensors:
        tables = ["token_embd"] if self.is_tied else ["token_embd", "output"]
        return dict.fromkeys(tables, (self.vocabulary, self.hidden)) | self._norms("output")

    def _layer(self, layer: int) -> Tensors:
        attention = self._attention(self.kv_heads, self.head_size)
        return attention | self._gated(self.inner) | self._norms("attn", "ffn")

    def _norms(self, *names: str) -> Tensors:
        return {f"{name}_norm": (self.hidden,) for name in names}

    def _attention(self, kv_heads: int, head_size: int) -> Tensors:
        return {
            "attn_q": (self.heads * head_size, self.hidden),
            "attn_k": (kv_heads * head_size, self.hidden),
            "attn_v": (kv_heads * head_size, self.hidden),
            "attn_output": (self.hidden, self.heads * head_size),
        }

    def _gated(self, inner: int, suffix: str = "") -> Tensors:
        widening = dict.fromkeys([f"ffn_gate{suffix}", f"ffn_up{suffix}"], (inner, self.hidden))
        return {**widening, f"ffn_down{suffix}": (self.hidden, inner)}

    def _routed(self) -> Tensors:
        each = self._gated(self.expert_inner, "_exps")
        stacked: Tensors = {name: (self.experts, *shape) for name, shape in each.items()}
        return stacked | {"ffn_gate_inp": (self.experts, self.hidden)}


@dataclass(frozen=True)
class Qwen35(Decoder):
    """Every fourth layer has attention, and the others are recurrent, with heads of 128.

    With experts, `inner` is the width of the shared one.
    """

    head_size: int = 256
    vocabulary: int = 248_320
    context: int = 262_144
    value_heads: int = 16
    key_heads: int = 16

    @property
    def architecture(self) -> str:
        return "qwen35moe" if self.experts else "qwen35"

    def settings(self) -> Settings:
        shared = {"expert_shared_feed_forward_length": self.inner} if self.experts else {}
        return super().settings() | shared | {
            "full_attention_interval": 4,
            "rope.dimension_count": self.head_size // 4,
            "ssm.conv_kernel": 4,
            "ssm.state_size": 128,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": 128 * self.value_heads,
        }  # fmt: skip

    def _layer(self, layer: int) -> Tensors:
        shapes = self._recurrent() if (layer + 1) % 4 else self._gated_attention()
        if self.experts:
            shapes |= self._routed() | self._gated(self.inner, "_shexp")
            shapes["ffn_gate_inp_shexp"] = (1, self.hidden)
        else:
            shapes |= self._gated(self.inner)
        return shapes | self._norms("attn", "post_attention")

    def _gated_attention(self) -> Tensors:
        shapes = self._attention(self.kv_heads, self.head_size)
        shapes["attn_q"] = (2 * self.heads * self.head_size, self.hidden)
        return shapes | dict.fromkeys(["attn_q_norm", "attn_k_norm"], (self.head_size,))

    def _recurrent(self) -> Tensors:
        values = 128 * self.value_heads
        channels = 2 * 128 * self.key_heads + values
        return {
            "attn_qkv": (channels, self.hidden),
            "attn_gate": (values, self.hidden),
            **dict.fromkeys(["ssm_alpha", "ssm_beta"], (self.value_heads, self.hidden)),
            **dict.fromkeys(["ssm_a", "ssm_dt.bias"], (self.value_heads,)),
            "ssm_conv1d": (channels, 4),
            "ssm_norm": (128,),
            "ssm_out": (self.hidden, values),
        }


@dataclass(frozen=True)
class Gemma4(Decoder):
    """Every `period`th layer has full attention, with heads of twice the size."""

    head_size: int = 256
    vocabulary: int = 262_144
    context: int = 131_072
    period: int = 6
    window: int = 512
    full_kv_heads: int = 0
    """If it is set, full layers have this many KV heads, and their keys are their values too."""
    shared_layers: int = 0
    """The last layers, which read an earlier layer's keys and values."""
    shared_inner_factor: int = 1
    per_layer: int = 0
    """The width of each layer's own embedding."""

    @property
    def architecture(self) -> str:
        return "gemma4"

    def settings(self) -> Settings:
        layers = range(self.layers)
        return super().settings() | {
            "feed_forward_length": [self._inner(it) for it in layers],
            "embedding_length_per_layer_input": self.per_layer,
            "attention.head_count_kv": [self._kv_heads(it) for it in layers],
            "attention.key_length": 2 * self.head_size,
            "attention.value_length": 2 * self.head_size,
            "attention.key_length_swa": self.head_size,
            "attention.value_length_swa": self.head_size,
            "attention.sliding_window": self.window,
            "attention.sliding_window_pattern": [not self._is_full(it) for it in layers],
            "attention.shared_kv_layers": self.shared_layers,
        }

    def _is_full(self, layer: int) -> bool:
        return (layer + 1) % self.period == 0

    def _is_shared(self, layer: int) -> bool:
        return layer >= self.layers - self.shared_layers

    def _inner(self, layer: int) -> int:
        return self.inner * (self.shared_inner_factor if self._is_shared(layer) else 1)

    def _kv_heads(self, layer: int) -> int:
        return self.full_kv_heads if self.full_kv_heads and self._is_full(layer) else self.kv_heads

    def _outside_layers(self) -> Tensors:
        shapes = super()._outside_layers() | {"rope_freqs": (self.head_size,)}
        if self.per_layer:
            shapes["per_layer_token_embd"] = (self.vocabulary, self.layers * self.per_layer)
            shapes["per_layer_model_proj"] = (self.layers * self.per_layer, self.hidden)
            shapes["per_layer_proj_norm"] = (self.per_layer,)
        return shapes

    def _layer(self, layer: int) -> Tensors:
        head_size = self.head_size * (2 if self._is_full(layer) else 1)
        shapes = self._attention(self._kv_heads(layer), head_size) | self._gated(self._inner(layer))
        shapes |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (head_size,))
        shapes |= self._norms("attn", "post_attention", "ffn", "post_ffw")
        shapes["layer_output_scale"] = (1,)
        if self._is_shared(layer):
            del shapes["attn_k"], shapes["attn_v"], shapes["attn_k_norm"]
        elif self.full_kv_heads and self._is_full(layer):
            del shapes["attn_v"]
        if self.per_layer:
            shapes["inp_gate"] = (self.per_layer, self.hidden)
            shapes["proj"] = (self.hidden, self.per_layer)
            shapes |= self._norms("post")
        if self.experts:
            norms = ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2", "ffn_gate_inp.scale"]
            shapes |= self._routed() | dict.fromkeys(norms, (self.hidden,))
            shapes["ffn_down_exps.scale"] = (self.experts,)
        return shapes


# The first five numbers are the layers, the width, the feed-forward width, heads and KV heads.
MODELS: dict[str, Decoder] = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Decoder(30, 576, 1536, 9, 3, 64, 49_152, 8192),
    "HuggingFaceTB/SmolLM2-360M-Instruct": Decoder(32, 960, 2560, 15, 5, 64, 49_152, 8192),
    "meta-llama/Llama-3.2-1B-Instruct": Decoder(16, 2048, 8192, 32, 8, 64, 128_256, 131_072),
    "meta-llama/Llama-3.1-8B-Instruct": Decoder(
        32, 4096, 14_336, 32, 8, 128, 128_256, 131_072, is_tied=False
    ),
    "Qwen/Qwen3.5-0.8B": Qwen35(24, 1024, 3584, 8, 2),
    "Qwen/Qwen3.5-4B": Qwen35(32, 2560, 9216, 16, 4, value_heads=32),
    "Qwen/Qwen3.5-9B": Qwen35(32, 4096, 12_288, 16, 4, value_heads=32, is_tied=False),
    "Qwen/Qwen3.5-27B": Qwen35(64, 5120, 17_408, 24, 4, value_heads=48, is_tied=False),
    "Qwen/Qwen3.5-35B-A3B": Qwen35(
        40, 2048, 512, 16, 2, value_heads=32, is_tied=False, experts=256, expert_inner=512
    ),
    "google/gemma-4-E2B-it": Gemma4(
        35, 1536, 6144, 8, 1, period=5, shared_layers=20, shared_inner_factor=2, per_layer=256
    ),
    "google/gemma-4-E4B-it": Gemma4(42, 2560, 10_240, 8, 2, shared_layers=18, per_layer=256),
    "google/gemma-4-26B-A4B-it": Gemma4(
        30, 2816, 2112, 16, 8, window=1024, full_kv_heads=2, experts=128, expert_inner=704
    ),
    "google/gemma-4-31B-it": Gemma4(60, 5376, 21_504, 32, 16, window=1024, full_kv_heads=4),
}
