"""Tiny Llama models, written as a Hugging Face folder or as GGUF. The weights come from a seed."""

import json
import math
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
UNPRINTABLE = [byte for byte in range(256) if byte not in PRINTABLE]


def spell(data):
    """Bytes as a byte-level vocabulary writes them."""
    return "".join(chr(b if b in PRINTABLE else 0x100 + UNPRINTABLE.index(b)) for b in data)


@dataclass
class Vocabulary:
    """The first three tokens are control tokens: unknown, BOS and EOS."""

    tokens: list
    merges: list
    sentence_piece: bool
    template: str

    def __getitem__(self, piece):
        return self.tokens.index(spell(piece) if isinstance(piece, bytes) else piece)


def byte_level(*pieces):
    merges = [("t", "h"), ("th", "e"), (spell(b" "), "the"), ("e", "r")]
    tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *spell(range(256))]
    tokens += [*map("".join, merges), *map(spell, pieces)]
    return Vocabulary(tokens, merges, False, CHATML)


def sentence_piece():
    merges = [("▁", "f"), ("o", "x"), ("▁f", "ox"), ("▁", "r"), ("e", "d"), ("▁r", "ed")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*map("".join, merges), *"▁abcdefghijklmnopqrstuvwxyz"]
    template = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{{ eos_token }}{% endfor %}"
    return Vocabulary(tokens, merges, True, template)


@dataclass
class Tiny:
    overrides: dict = field(default_factory=dict)
    vocabulary: Vocabulary = field(default_factory=byte_level)
    seed: int = 0
    architecture = "llama"

    def __post_init__(self):
        self.config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": len(self.vocabulary.tokens),
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000.0,
            "tie_word_embeddings": False,
            "eos_token_id": 2,
        } | self.overrides
        c = self.config
        self.head_size = c.get("head_dim", c["hidden_size"] // c["num_attention_heads"])
        # The streams of `RandomState` never change between versions of NumPy.
        rng = np.random.RandomState(self.seed)
        self.weights = {
            name: (
                1 + 0.2 * rng.standard_normal(shape)
                if "norm" in name
                else 1.5 * rng.standard_normal(shape) / math.sqrt(shape[-1])
            ).astype(np.float32)
            for name, shape in self._shapes()
        }

    def _shapes(self):
        c = self.config
        hidden, inner = c["hidden_size"], c["intermediate_size"]
        queries, keys = (self.head_size * c[f"num_{n}_heads"] for n in ("attention", "key_value"))
        yield "model.embed_tokens.weight", (c["vocab_size"], hidden)
        for layer in (f"model.layers.{index}" for index in range(c["num_hidden_layers"])):
            for name, shape in {
                "self_attn.q_proj": (queries, hidden),
                "self_attn.k_proj": (keys, hidden),
                "self_attn.v_proj": (keys, hidden),
                "self_attn.o_proj": (hidden, queries),
                "mlp.gate_proj": (inner, hidden),
                "mlp.up_proj": (inner, hidden),
                "mlp.down_proj": (hidden, inner),
                "input_layernorm": (hidden,),
                "post_attention_layernorm": (hidden,),
            }.items():
                yield f"{layer}.{name}.weight", shape
                if "proj" in name and c.get("mlp_bias" if "mlp" in name else "attention_bias"):
                    yield f"{layer}.{name}.bias", shape[:1]
        yield "model.norm.weight", (hidden,)
        if not c["tie_word_embeddings"]:
            yield "lm_head.weight", (c["vocab_size"], hidden)

    def write_folder(self, folder, shards=1):
        folder.mkdir(parents=True, exist_ok=True)
        names = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        names = names if shards > 1 else ["model.safetensors"]
        places = {tensor: names[i % shards] for i, tensor in enumerate(self.weights)}
        for name in names:
            part = {k: v for k, v in self.weights.items() if places[k] == name}
            safetensors.numpy.save_file(part, folder / name, metadata={"format": "pt"})
        tokens = self.vocabulary.tokens
        files = {
            "config.json": self.config,
            "tokenizer.json": self._tokenizer_json(),
            "tokenizer_config.json": {
                "bos_token": tokens[1],
                "eos_token": {"content": tokens[2], "__type": "AddedToken"},
                "chat_template": self.vocabulary.template,
            },
        }
        if shards > 1:
            files["model.safetensors.index.json"] = {"weight_map": places}
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        return folder

    def _tokenizer_json(self):
        v = self.vocabulary
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        file = {
            "added_tokens": [
                {"id": i, "content": v.tokens[i], "special": True, **flags} for i in range(3)
            ],
            "model": {
                "type": "BPE",
                "vocab": {token: index for index, token in enumerate(v.tokens)},
                "merges": v.merges,
                "byte_fallback": v.sentence_piece,
            },
        }
        if not v.sentence_piece:
            step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
            return file | {"pre_tokenizer": step, "decoder": step}
        bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
        return file | {
            "pre_tokenizer": {
                "type": "Metaspace",
                "replacement": "▁",
                "prepend_scheme": "first",
                "split": False,
            },
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [bos, {"Sequence": text}],
                "pair": [bos, {"Sequence": text}],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
            },
            "decoder": {
                "type": "Sequence",
                "decoders": [
                    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                    {"type": "ByteFallback"},
                    {"type": "Fuse"},
                    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
                ],
            },
        }

    def write_gguf(self, path, kind="F32", metadata=None, architecture="llama", **writer_options):
        """`metadata` overrides entries, and removes those that it sets to `None`."""
        writer = gguf.GGUFWriter(path, architecture, **writer_options)
        add_metadata(writer, self._model_metadata() | self.tokenizer_metadata() | (metadata or {}))
        for name, values in self._gguf_tensors():
            kept = ("ffn_gate_inp", "conv1d", "shortconv.conv", ".bias")
            is_matrix = values.ndim > 1 and not any(part in name for part in kept)
            stored = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
            writer.add_tensor(name, gguf.quants.quantize(values, stored), raw_dtype=stored)
        return finish(writer, path)

    def _model_metadata(self):
        c, linear = self.config, self._scaling("linear")
        return {
            "llama.block_count": c["num_hidden_layers"],
            "llama.context_length": c["max_position_embeddings"],
            "llama.embedding_length": c["hidden_size"],
            "llama.feed_forward_length": c["intermediate_size"],
            "llama.attention.head_count": c["num_attention_heads"],
            "llama.attention.head_count_kv": c["num_key_value_heads"],
            "llama.attention.key_length": self.head_size,
            "llama.attention.value_length": self.head_size,
            "llama.attention.layer_norm_rms_epsilon": c["rms_norm_eps"],
            "llama.rope.freq_base": self._base(),
            "llama.rope.scaling.type": linear and "linear",
            "llama.rope.scaling.factor": linear and linear["factor"],
        }

    def tokenizer_metadata(self):
        v = self.vocabulary
        kinds = [6 if token.startswith("<0x") else 1 for token in v.tokens[3:]]
        return {
            "tokenizer.ggml.model": "llama" if v.sentence_piece else "gpt2",
            "tokenizer.ggml.pre": "default" if v.sentence_piece else "gpt-2",
            "tokenizer.ggml.tokens": v.tokens,
            "tokenizer.ggml.token_type": [2 if v.sentence_piece else 3, 3, 3, *kinds],
            "tokenizer.ggml.scores": [-float(index) for index in range(len(v.tokens))],
            "tokenizer.ggml.merges": None if v.sentence_piece else list(map(" ".join, v.merges)),
            "tokenizer.ggml.bos_token_id": 1,
            "tokenizer.ggml.eos_token_id": 2,
            "tokenizer.chat_template": v.template,
        }

    def _scaling(self, kind):
        scaling = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        return scaling if scaling.get("rope_type", scaling.get("type")) == kind else None

    def _base(self):
        return self.config.get("rope_parameters", self.config)["rope_theta"]

    def paired(self, rows):
        """In the order of a Llama's queries and keys in GGUF."""
        halves = rows.reshape(-1, 2, self.head_size // 2, *rows.shape[1:])
        return halves.swapaxes(1, 2).reshape(rows.shape)

    def gguf_pair(self, name, a, b):
        """GGUF's name for a module, and a LoRA adapter's two matrices for it in GGUF's order."""
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self.config["num_hidden_layers"])
        return names.get_name(name), a, self.paired(b) if name.endswith(("q_proj", "k_proj")) else b

    def _gguf_tensors(self):
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self.config["num_hidden_layers"])
        for name, values in self.weights.items():
            if "q_proj" in name or "k_proj" in name:
                values = self.paired(values)
            yield names.get_name(name, try_suffixes=(".weight", ".bias")) or name, values
        if s := self._scaling("llama3"):
            frequencies = self._base() ** -(np.arange(0, self.head_size, 2) / self.head_size)
            turns = s["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            kept = np.interp(turns, [s["low_freq_factor"], s["high_freq_factor"]], [0, 1])
            yield "rope_freqs.weight", (1 / (kept + (1 - kept) / s["factor"])).astype(np.float32)


def add_metadata(writer, metadata):
    for key, value in metadata.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def scripted(vocabulary, *chains):
    """A model that follows each token of a chain with the next, and any other with the end."""
    following = {vocabulary[a]: vocabulary[b] for c in chains for a, b in pairwise(c)}
    size = len(vocabulary.tokens)
    tiny = Tiny({"hidden_size": size, "head_dim": 2, "num_hidden_layers": 1}, vocabulary)
    tiny.weights = {name: np.full_like(w, "norm" in name) for name, w in tiny.weights.items()}
    tiny.weights["model.embed_tokens.weight"] += np.eye(size, dtype=np.float32)
    for token in range(size):
        tiny.weights["lm_head.weight"][following.get(token, 2), token] = 10
    return tiny


_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "grouped": {},
    "tied": {"tie_word_embeddings": True, "num_key_value_heads": 4},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3": {"rope_scaling": _LLAMA3},
    "llama3-new-config": {"rope_parameters": _LLAMA3 | {"rope_theta": 500.0}},
    "biased": {"attention_bias": True, "mlp_bias": True},
    "odd": {"hidden_size": 51, "intermediate_size": 77, "head_dim": 10}
    | {"num_attention_heads": 3, "num_key_value_heads": 1},
}
# Past a page, a span of attention and the original context of the scaled variants.
TOKENS = np.random.RandomState(1).randint(0, 259, 300).tolist()
POSITIONS = [0, 1, 33, 255, 256, 299]
