"""Tiny encoders and rerankers with random weights, saved as sentence-transformers saves them."""

import json
import string
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy

from families import family

HIDDEN, INNER, LAYERS = 96, 128, 4
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
LETTERS = [
    *string.ascii_letters,
    *".,:?",
    *"\N{GREEK SMALL LETTER SIGMA}\N{GREEK SMALL LETTER FINAL SIGMA}",
]
PIECES = [*SPECIAL, *LETTERS, *(f"##{it}" for it in LETTERS), "the", "fox", "red", "query"]
# The longest has over 256 tokens, which is more than one block of queries.
TEXTS = [
    "the red fox",
    "",
    "Where is the FOX\N{GREEK CAPITAL LETTER SIGMA}?",
    "a quick brown fox. " * 3,
    "jumps over dogs, " * 20,
]
QUERY = "Where is the fox?"


@dataclass
class TinyEncoder:
    model_type: str
    settings: dict = field(default_factory=dict)
    """What `config.json` has besides the sizes."""
    labels: int = 0
    """Those of its classifier, if it is a cross-encoder."""
    modules: tuple = (("Pooling", {"pooling_mode": "mean"}),)
    files: dict = field(default_factory=dict)
    """sentence-transformers' other files."""

    def __post_init__(self):
        self._random, self.weights = np.random.default_rng(7), {}
        name = CLASSES[self.model_type]
        self.config = {
            "model_type": self.model_type,
            "architectures": [name + ("ForSequenceClassification" if self.labels else "Model")],
            "vocab_size": len(PIECES),
            "hidden_size": HIDDEN,
            "intermediate_size": INNER,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": 3,
            "max_position_embeddings": 400,
            "pad_token_id": 0,
            **self.settings,
        }
        if self.labels:
            self.config["id2label"] = {str(index): f"LABEL_{index}" for index in range(self.labels)}
        build = {"modernbert": self._modern_bert, "nomic_bert": self._nomic_bert}
        build.get(self.model_type, self._bert)()

    def _normal(self, *shape, scale):
        return self._random.normal(0, scale, shape).astype(np.float32)

    def _linear(self, name, rows, columns=HIDDEN, bias=True):
        self.weights[f"{name}.weight"] = self._normal(rows, columns, scale=1.3 / columns**0.5)
        if bias:
            self.weights[f"{name}.bias"] = self._normal(rows, scale=0.2)

    def _norm(self, name, bias=True):
        self.weights[f"{name}.weight"] = 1 + self._normal(HIDDEN, scale=0.2)
        if bias:
            self.weights[f"{name}.bias"] = self._normal(HIDDEN, scale=0.2)

    def _table(self, name, rows):
        self.weights[f"{name}.weight"] = self._normal(rows, HIDDEN, scale=0.5)

    def _bert(self):
        is_bert = self.model_type == "bert"
        base = ("bert." if is_bert else "roberta.") if self.labels else ""
        self._table(f"{base}embeddings.word_embeddings", len(PIECES))
        self._table(f"{base}embeddings.position_embeddings", 400)
        self._table(
            f"{base}embeddings.token_type_embeddings", self.config.get("type_vocab_size", 2)
        )
        self._norm(f"{base}embeddings.LayerNorm")
        for layer in (f"{base}encoder.layer.{index}" for index in range(LAYERS)):
            for name in ("self.query", "self.key", "self.value", "output.dense"):
                self._linear(f"{layer}.attention.{name}", HIDDEN)
            self._norm(f"{layer}.attention.output.LayerNorm")
            self._linear(f"{layer}.intermediate.dense", INNER)
            self._linear(f"{layer}.output.dense", HIDDEN, INNER)
            self._norm(f"{layer}.output.LayerNorm")
        self._linear(
            "classifier.dense" if self.labels and not is_bert else f"{base}pooler.dense", HIDDEN
        )
        if self.labels:
            self._linear("classifier" if is_bert else "classifier.out_proj", self.labels)

    def _modern_bert(self):
        self.config |= {"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
        base, has = "model." if self.labels else "", lambda key: self.config.get(key, False)
        self._table(f"{base}embeddings.tok_embeddings", len(PIECES))
        self._norm(f"{base}embeddings.norm", has("norm_bias"))
        for index in range(LAYERS):
            layer = f"{base}layers.{index}"
            for name in ("attn_norm", "mlp_norm")[index == 0 :]:
                self._norm(f"{layer}.{name}", has("norm_bias"))
            self._linear(f"{layer}.attn.Wqkv", 3 * HIDDEN, bias=has("attention_bias"))
            self._linear(f"{layer}.attn.Wo", HIDDEN, bias=has("attention_bias"))
            self._linear(f"{layer}.mlp.Wi", 2 * INNER, bias=has("mlp_bias"))
            self._linear(f"{layer}.mlp.Wo", HIDDEN, INNER, bias=has("mlp_bias"))
        self._norm(f"{base}final_norm", has("norm_bias"))
        if self.labels:
            self._linear("head.dense", HIDDEN, bias=has("classifier_bias"))
            self._norm("head.norm", has("norm_bias"))
            self._linear("classifier", self.labels)

    def _nomic_bert(self):
        self._table("embeddings.word_embeddings", len(PIECES))
        self._table("embeddings.token_type_embeddings", 2)
        self._norm("emb_ln")
        for layer in (f"encoder.layers.{index}" for index in range(LAYERS)):
            self._linear(f"{layer}.attn.Wqkv", 3 * HIDDEN, bias=False)
            self._linear(f"{layer}.attn.out_proj", HIDDEN, bias=False)
            for name in ("fc11", "fc12"):
                self._linear(f"{layer}.mlp.{name}", INNER, bias=False)
            self._linear(f"{layer}.mlp.fc2", HIDDEN, INNER, bias=False)
            self._norm(f"{layer}.norm1")
            self._norm(f"{layer}.norm2")

    def write_folder(self, folder):
        inputs = ["input_ids", "attention_mask", "token_type_ids"]
        roles = zip(("pad", "unk", "cls", "sep", "mask"), SPECIAL, strict=True)
        tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}
        tokenizer |= {f"{role}_token": token for role, token in roles}
        files = {"config.json": self.config, "tokenizer.json": _word_piece()}
        write_json(folder, files | {"tokenizer_config.json": tokenizer} | self.files)
        safetensors.numpy.save_file(self.weights, folder / "model.safetensors", {"format": "pt"})
        if self.modules and not self.labels:
            write_modules(folder, self.modules, HIDDEN)
        return folder


def write_json(folder: Path, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def write_modules(folder, modules, hidden):
    """Writes `modules.json`, and each module's settings and random weights."""
    random, prefix = np.random.default_rng(11), "sentence_transformers.models."
    listed = [{"idx": 0, "name": "0", "path": "", "type": prefix + "Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        path = f"{index}_{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": prefix + kind})
        size = {"word_embedding_dimension": hidden} if kind == "Pooling" else {}
        write_json(folder, {f"{path}/config.json": size | config} if kind != "Normalize" else {})
        if kind == "Dense":
            shape = (config["out_features"], config["in_features"])
            weights = {"linear.weight": random.normal(0, shape[1] ** -0.5, shape)}
            weights |= {"linear.bias": random.normal(0, 0.2, shape[0])} if config["bias"] else {}
        elif kind == "LayerNorm":
            weights = {
                f"norm.{it}": random.normal(1, 0.2, config["dimension"])
                for it in ("weight", "bias")
            }
        else:
            continue
        weights = {name: values.astype(np.float32) for name, values in weights.items()}
        safetensors.numpy.save_file(weights, folder / path / "model.safetensors")
    write_json(folder, {"modules.json": listed})


def _word_piece():
    def special(token, kind):
        return {"SpecialToken": {"id": token, "type_id": kind}}

    single = [special("[CLS]", 0), {"Sequence": {"id": "A", "type_id": 0}}, special("[SEP]", 0)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": token, "special": True, **flags}
            for index, token in enumerate(SPECIAL)
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": False,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}, special("[SEP]", 1)],
            "special_tokens": {
                token: {"id": token, "ids": [SPECIAL.index(token)], "tokens": [token]}
                for token in ("[CLS]", "[SEP]")
            },
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {piece: index for index, piece in enumerate(PIECES)},
        },
    }


def dense(inputs, outputs, activation, bias=True, **more):
    config = {"in_features": inputs, "out_features": outputs, "bias": bias, **more}
    return "Dense", config | {"activation_function": f"torch.nn.{activation}"}


def pooled(mode, *after, **settings):
    return (("Pooling", {"pooling_mode": mode, **settings}), *after)


def prompts(**settings):
    named = {"prompts": {"query": "query: ", "document": "the text: "}}
    return {"config_sentence_transformers.json": named | settings}


class DecoderWithModules:
    """A Qwen3 that sentence-transformers has given a dense layer and a prompt."""

    labels = 0

    def write_folder(self, folder):
        source = family("qwen3")
        source.write_folder(folder)
        hidden, path = source.config["hidden_size"], folder / "tokenizer_config.json"
        modules = pooled("mean", dense(hidden, 24, "Tanh"), ("Normalize", {}), include_prompt=False)
        write_modules(folder, modules, hidden)
        write_json(folder, prompts(default_prompt_name="query"))
        path.write_text(json.dumps(json.loads(path.read_text()) | {"pad_token": "<|endoftext|>"}))
        return folder


CLASSES = {
    "bert": "Bert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "modernbert": "ModernBert",
    "nomic_bert": "NomicBert",
}
_ROBERTA = {"pad_token_id": 4, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
_MODERN = {"local_attention": 40, "global_rope_theta": 8000.0, "local_rope_theta": 300.0}
_MODERN_AS_SAVED_NOW = {
    "local_attention": 10,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "rope_parameters": {
        "full_attention": {"rope_type": "yarn", "rope_theta": 5e3, "factor": 4.0}
        | {"original_max_position_embeddings": 100},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
    "hidden_activation": "silu",
    "norm_eps": 0.05,
    "num_attention_heads": 2,
} | dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias"), True)
# Nomic's published files have these names too, which llama.cpp's converter reads.
NOMIC_NAMES = {
    "n_embd": HIDDEN,
    "n_inner": INNER,
    "n_layer": LAYERS,
    "n_head": 3,
    "n_positions": 8192,
    "rotary_emb_base": 500,
    "layer_norm_epsilon": 1e-12,
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
} | dict.fromkeys(
    (
        "causal",
        "prenorm",
        "qkv_proj_bias",
        "mlp_fc1_bias",
        "mlp_fc2_bias",
        "rotary_emb_interleaved",
    ),
    False,
)
_NOMIC = NOMIC_NAMES | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
_ALL_FLAGS = {f"pooling_mode_{it}": True for it in ("mean_tokens", "lasttoken", "cls_token")}

EMBEDDERS = {
    "bert": lambda: TinyEncoder("bert", modules=pooled("mean", ("Normalize", {}))),
    "bert, other settings": lambda: TinyEncoder(
        "bert", {"hidden_act": "gelu_new", "layer_norm_eps": 0.05, "num_attention_heads": 8}
    ),
    "roberta": lambda: TinyEncoder("roberta", _ROBERTA, modules=pooled("cls")),
    "xlm-roberta": lambda: TinyEncoder("xlm-roberta", _ROBERTA, modules=pooled("lasttoken")),
    "modernbert": lambda: TinyEncoder("modernbert", _MODERN | {"global_attn_every_n_layers": 2}),
    "modernbert, cls": lambda: TinyEncoder("modernbert", _MODERN, modules=pooled("cls")),
    "modernbert, as saved now": lambda: TinyEncoder("modernbert", _MODERN_AS_SAVED_NOW),
    "nomic": lambda: TinyEncoder("nomic_bert", _NOMIC),
    "no modules": lambda: TinyEncoder("bert", modules=()),
    "other modes": lambda: TinyEncoder(
        "bert", modules=pooled(["max", "weightedmean", "mean_sqrt_len_tokens"])
    ),
    "modes as flags": lambda: TinyEncoder("bert", modules=(("Pooling", _ALL_FLAGS),)),
    "dense layers": lambda: TinyEncoder(
        "bert",
        modules=pooled(
            "cls",
            dense(HIDDEN, 50, "Tanh"),
            ("Normalize", {}),
            dense(50, 40, "GELU", bias=False),
            ("LayerNorm", {"dimension": 40}),
            dense(40, 21, "Identity"),
        ),
    ),
    "a default prompt": lambda: TinyEncoder("bert", files=prompts(default_prompt_name="document")),
    "a prompt that isn't pooled": lambda: TinyEncoder(
        "bert",
        modules=pooled("mean", include_prompt=False),
        files=prompts(default_prompt_name="query"),
    ),
    "short and lower case": lambda: TinyEncoder(
        "bert", files={"sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": True}}
    ),
    "cut by other settings": lambda: TinyEncoder(
        "bert",
        modules=pooled("mean", ("Normalize", {})),
        files={
            "sentence_bert_config.json": {"processing_kwargs": {"text": {"max_length": 16}}},
            "config_sentence_transformers.json": {
                "truncate_dim": 24,
                "default_prompt_name": "query",
            },
        },
    ),
    "nomic, beyond its training": lambda: TinyEncoder(
        "nomic_bert",
        _NOMIC | {"max_position_embeddings": 50},
        files={"sentence_bert_config.json": {"max_seq_length": 200}},
    ),
    "a decoder": DecoderWithModules,
}
_IDENTITY = "torch.nn.modules.linear.Identity"
_HEAD = {"classifier_pooling": "mean", "classifier_activation": "silu", "classifier_bias": True}
RERANKERS = {
    "bert reranker": lambda: TinyEncoder("bert", labels=1),
    "xlm-roberta reranker": lambda: TinyEncoder(
        "xlm-roberta", {"sentence_transformers": {"activation_fn": _IDENTITY}}, labels=1
    ),
    "modernbert reranker": lambda: TinyEncoder("modernbert", _MODERN, labels=1),
    "modernbert reranker, mean": lambda: TinyEncoder("modernbert", _MODERN | _HEAD, labels=1),
    "reranker of modules": lambda: TinyEncoder(
        "modernbert",
        _MODERN,
        modules=pooled(
            "cls", dense(HIDDEN, 32, "ReLU"), dense(32, 1, "Identity", module_output_name="scores")
        ),
        files={
            "config_sentence_transformers.json": {"model_type": "CrossEncoder"}
            | {"activation_fn": _IDENTITY},
            "sentence_bert_config.json": {"transformer_task": "feature-extraction"},
        },
    ),
}
