"""LoRA adapters for the tiny models, as PEFT saves them or as llama.cpp converts them."""

import json
from dataclasses import dataclass, field

import gguf
import numpy as np
import safetensors.numpy

import tiny
from families import family

PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
TABLES = ("embed_tokens", "wte")


@dataclass
class Adapter:
    base: tiny.Tiny
    targets: list
    settings: dict = field(default_factory=dict)
    seed: int = 0

    def __post_init__(self):
        self.config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8}
        self.config |= {"target_modules": self.targets} | self.settings
        rng, self.pairs = np.random.RandomState(self.seed), {}
        shapes = {name.removesuffix(".weight"): w.shape for name, w in self.base.weights.items()}
        shapes.setdefault("lm_head", next(iter(shapes.values())))
        for name, shape in shapes.items():
            if (kind := name.rpartition(".")[2]) in self.targets:
                rank = self.config.get("rank_pattern", {}).get(kind, self.config["r"])
                # A table has a row for each input, and so has GPT-2's Conv1D.
                rows, columns = shape[::-1] if kind.startswith((*TABLES, "c_")) else shape
                sizes = [(rank, columns), (rows, rank)]
                self.pairs[name] = [np.float32(0.08 * rng.standard_normal(size)) for size in sizes]

    def write_folder(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {}
        for name, pair in self.pairs.items():
            for half, values in zip("AB", pair, strict=True):
                ending = (
                    f"lora_embedding_{half}" if name.endswith(TABLES) else f"lora_{half}.weight"
                )
                tensors[f"base_model.model.{name}.{ending}"] = values
        safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(self.config))
        return folder

    def write_gguf(self, path, metadata=None):
        """For a Llama, a Qwen3.5, a Gemma 4 or an LFM."""
        writer = gguf.GGUFWriter(path, self.base.architecture)
        alpha = float(self.config["lora_alpha"])
        own = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha}
        tiny.add_metadata(writer, own | (metadata or {}))
        for module, pair in self.pairs.items():
            name, a, b = self.base.gguf_pair(module, *pair)
            for half, values in (("a", a.T if name == "token_embd" else a), ("b", b)):
                writer.add_tensor(f"{name}.weight.lora_{half}", np.ascontiguousarray(values))
        return tiny.finish(writer, path)


ATTENTION = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
PATTERNS = {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"layers\.1\..*_proj": 2}}
DELTA_RULE = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
PER_LAYER = ["per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"]
VARIANTS = {
    "all": lambda: Adapter(tiny.Tiny(), [*PROJECTIONS, "embed_tokens", "lm_head"]),
    "some": lambda: Adapter(tiny.Tiny(tiny.VARIANTS["biased"]), ["k_proj", "up_proj"]),
    "patterns": lambda: Adapter(tiny.Tiny(), ["q_proj", "v_proj"], PATTERNS | {"use_rslora": True}),
    "tied": lambda: Adapter(tiny.Tiny(tiny.VARIANTS["tied"]), ["lm_head", "o_proj"]),
    "gemma3": lambda: Adapter(family("gemma3"), [*PROJECTIONS, "embed_tokens"]),
    "phi3": lambda: Adapter(family("phi3-long"), ["qkv_proj", "gate_up_proj", "down_proj"]),
    "deepseek": lambda: Adapter(family("deepseek-v3", first_k_dense_replace=3), ATTENTION),
    "qwen35": lambda: Adapter(family("qwen35"), [*PROJECTIONS, *DELTA_RULE]),
    # In GGUF these are the second halves of merged matrices.
    "qwen35-halves": lambda: Adapter(family("qwen35"), ["in_proj_z", "in_proj_a"]),
    "gpt-oss": lambda: Adapter(family("gpt-oss-odd"), PROJECTIONS[:4]),
    "lfm2": lambda: Adapter(family("lfm2"), ["q_proj", "in_proj", "out_proj", "w1", "w2", "w3"]),
    "lfm3": lambda: Adapter(family("lfm3"), ["k_proj", "g_proj", "o_proj", "in_proj", "w2"]),
    "gpt2": lambda: Adapter(
        family("gpt2"), ["c_attn", "c_proj", "c_fc", "wte"], {"fan_in_fan_out": True}
    ),
    "gemma4-e": lambda: Adapter(family("gemma4-e"), [*PROJECTIONS, *PER_LAYER]),
    # Where keys are values, an adapter of the keys changes both.
    "gemma4-keys": lambda: Adapter(family("gemma4-dense"), ["k_proj", "v_proj"]),
}
