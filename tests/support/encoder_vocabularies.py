"""Tiny WordPiece, Unigram and RoBERTa tokenizers, and inputs for them and for trained ones.

tests/oracles/encoder_tokenizers.py records what transformers and llama.cpp make of them.
"""

import base64
import json
import random
import struct
from pathlib import Path
from typing import Any

import samples
import tiny
from rushlight import Tokenizer, convert
from vocabularies import merges_for

TRAINED = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "google-bert/bert-base-cased",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "FacebookAI/xlm-roberta-base",
    "FacebookAI/roberta-base",
    "ibm-granite/granite-embedding-small-english-r2",
]
TEXTS = [
    *samples.TEXTS,
    " The red FOX, the foxes. ",
    "Caf\u00e9 cafe\u0301 \u0130 \ufb01x \uff21\uff42 \u00bd",
    "a\x00b\x07c\u200bd\ufffd \u00a0\u3000\u2028e\u00ad",
    "\u4f60\u597dthe\u4f60 \u0915\u093f \U0001f469\u200d\U0001f52c\U0001f980 \u2581the",
    "a" * 100 + " " + "a" * 101,
]
FIVE, TWELVE = "the red fox the fox", "red fox, the red fox; the red foxes the"
PAIRS = [("", ""), ("fox", "the red"), (FIVE, TWELVE), (TWELVE, FIVE), (TWELVE, TWELVE + " a b")]
# A text, a second one or None, and the most tokens.
INPUTS = [(text, None, 512) for text in TEXTS] + [(TWELVE, None, 7)]
INPUTS += [(*pair, limit) for pair in PAIRS for limit in (9, 10, 18, 64)]

ATOMS = [*"aaabc    \n\t\r12.,!-_'AZ#\u2581\x00\x04\x7f\x85\u00a0\u3000\u00e9\u0130\ufb01\u00bd"]
ATOMS += ["e\u0301", "\u0301", "\u0323", "\u1100\u1161", "\u11a8", "\u4f60", "\u597d", "\ud55c"]
ATOMS += ["\U0001f980", "\u0915\u093f", "\u200b", "\u200d", "\ufffd", "\u03a3", "\u201c", "\uff21"]
ATOMS += ["'s", "the", " the", " fox", "Red", "ab", "##", "\r\n", " unbelievably", "12345"]


def mixtures(rng: random.Random, count: int, longest_run: int = 120) -> list[str]:
    """Texts of a few atoms or of many, with some long runs."""

    def mixture() -> str:
        atoms = rng.sample(ATOMS, rng.choice([1, 2, 3, 5, 10, len(ATOMS)]))
        runs = [1] * 30 + [2, 3, rng.randrange(1, longest_run)]
        return "".join(rng.choice(atoms) * rng.choice(runs) for _ in range(rng.randrange(1, 60)))

    return [mixture() for _ in range(count)]


def encode_input(
    tokenizer: Tokenizer, text: str, pair: str | None = None, limit: int = 2**30
) -> list[Any]:
    """The ids, truncated to `limit`, and the index of the first of type 1."""
    return list(tokenizer._core.encode_input(text, pair, limit, True))


def charsmap(replacements: dict[str, str]) -> bytes:
    """SentencePiece's double-array trie, with a block of 256 units for each node's children."""
    keys = {key.encode(): value.encode() + b"\0" for key, value in replacements.items()}
    nodes = sorted({key[:end] for key in keys for end in range(len(key) + 1)})
    blocks = {node: 256 * (index + 1) for index, node in enumerate(nodes)}
    units, strings = [0] * (256 * (len(nodes) + 1)), b""
    for node, block in blocks.items():
        index, label = (blocks[node[:-1]] ^ node[-1], node[-1]) if node else (0, 0)
        units[index] = (index ^ block) << 10 | (node in keys) << 8 | label
        if node in keys:
            units[block] = 1 << 31 | len(strings)
            strings += keys[node]
    return struct.pack(f"<I{len(units)}I", 4 * len(units), *units) + strings


def write(folder: Path, files: dict[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_bytes(text.encode())
    return folder


def added(tokens: list[str], special: list[str]) -> list[dict[str, Any]]:
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return [{"id": tokens.index(it), "content": it, "special": True, **flags} for it in special]


BERT_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
LETTERS = "abcdefhilnoprstx\u00e9AFT12"
WORD_PIECES = [*BERT_SPECIAL, *LETTERS, *(f"##{it}" for it in LETTERS), *".,!'#[]\u4f60"]
WORD_PIECES += ["the", "The", "red", "fox", "##es", "cafe", "caf\u00e9", "##aaa", "##\u4f60", "sep"]


def word_piece(*, old: bool = False, **settings: Any) -> dict[str, Any]:
    files = {"tokenizer_config.json": {"tokenizer_class": "BertTokenizer", **settings}}
    if old:
        return files | {"vocab.txt": "".join(f"{token}\n" for token in WORD_PIECES)}
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    vocabulary = {token: index for index, token in enumerate(WORD_PIECES)}
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    steps = {
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": added(WORD_PIECES, BERT_SPECIAL),
        "normalizer": normalizer | {"strip_accents": None, "lowercase": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": model | {"max_input_chars_per_word": 100, "vocab": vocabulary},
    }
    return files | {"tokenizer.json": steps}


ROBERTA_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
ROBERTA_FRAME = {"type": "RobertaProcessing", "sep": ["</s>", 2], "cls": ["<s>", 0]}
ROBERTA_FRAME |= {"trim_offsets": True, "add_prefix_space": False}
REPLACEMENTS = {"\ufb01": "fi", "\uff21": "A", "e\u0301": "\u00e9", "\x07": "", "\u200b": " "}
REPLACEMENTS |= dict.fromkeys("\t\n\r\u00a0\u3000", " ")


def unigram(name: str = "XLMRobertaTokenizer", *, byte_fallback: bool = False) -> dict[str, Any]:
    """With XLM-RoBERTa's steps as newer files have them, which its class replaces."""
    pieces = [*LETTERS, *"▁.,</>\u4f60", "▁the", "the", "▁red", "▁fox", "ox", "es", "xes", "▁a"]
    pieces += ["aa", "aaa", "ab", "bc", "caf\u00e9", "\u4f60\u597d", "▁▁"]
    pieces += [f"<0x{byte:02X}>" for byte in range(0xF0 * byte_fallback)]
    rng = random.Random(0)
    scored = [[it, 0.0] for it in ROBERTA_SPECIAL]
    scored += [[it, -rng.randrange(3000, 9000) / 1024] for it in pieces]
    encoded = base64.b64encode(charsmap(REPLACEMENTS)).decode()
    normalizers = [
        {"type": "Precompiled", "precompiled_charsmap": encoded},
        {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
    ]
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    steps = {
        "added_tokens": added(ROBERTA_SPECIAL, ROBERTA_SPECIAL),
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": metaspace,
        "post_processor": ROBERTA_FRAME,
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, metaspace]},
        "model": {"type": "Unigram", "unk_id": 3, "vocab": scored, "byte_fallback": byte_fallback},
    }
    return {"tokenizer.json": steps, "tokenizer_config.json": {"tokenizer_class": name}}


def roberta(*, old: bool = False, **settings: Any) -> dict[str, Any]:
    merges = merges_for(tiny.spell(word.encode()) for word in [" the", " red", " fox", "  ", "aaa"])
    tokens = [*ROBERTA_SPECIAL, *tiny.spell(range(256)), *map("".join, merges)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    files = {"tokenizer_config.json": {"tokenizer_class": "RobertaTokenizer", **settings}}
    if old:
        lines = ["#version: 0.2", *map(" ".join, merges), ""]
        return files | {"vocab.json": vocabulary, "merges.txt": "\n".join(lines)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    steps = {
        "added_tokens": added(tokens, ROBERTA_SPECIAL),
        "pre_tokenizer": byte_level,
        "post_processor": ROBERTA_FRAME,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
    return files | {"tokenizer.json": steps}


FOLDERS = {
    "bert": word_piece(),
    "bert-cased": word_piece(do_lower_case=False),
    "bert-accents": word_piece(strip_accents=False, tokenize_chinese_chars=False),
    "bert-left": word_piece(truncation_side="left"),
    "bert-old": word_piece(old=True, do_lower_case=False, strip_accents=True),
    "xlm-roberta": unigram(),
    "unigram-bytes": unigram("PreTrainedTokenizerFast", byte_fallback=True),
    "roberta": roberta(),
    "roberta-old": roberta(old=True, add_prefix_space=True),
}
# Those that GGUF can't describe.
INEXPRESSIBLE = {"unigram-bytes": "falls back to bytes", "roberta-old": "way of cutting words"}


def to_gguf(tokenizer: Path, scratch: Path) -> Path:
    """Converts a tiny model that has this tokenizer."""
    config = {"vocab_size": Tokenizer.load(tokenizer).vocab_size, "num_hidden_layers": 1}
    model = tiny.Tiny(config).write_folder(scratch / "weights")
    convert(model, path := scratch / "converted.gguf", tokenizer=tokenizer)
    return path
