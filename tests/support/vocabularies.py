"""Tiny vocabularies of Qwen3.5's kind and of Gemma 4's, in tokenizer.json and in GGUF.

tests/oracles/vocabularies.py checks that they are written as transformers and llama.cpp's
converter write them, and records their ids.
"""

import json
from dataclasses import dataclass
from itertools import accumulate

import gemma4
import qwen35
import samples
import tiny

CONTROL, USER_DEFINED, NORMAL, BYTE = 3, 4, 1, 6
TEXTS = [
    *samples.TEXTS,
    " the fox",
    "the  fox   the     fox ",
    "the\nfox\n\nthe\n\n\nfox\n\n\n\n\n\n\n \n\r\n",
    "\t\tthe \t fox",
    "<b> </b> 1212",
    "It'S the fox's",
    # Combining marks that no composed character stands for: after a letter, a space and a sign.
    "x\u0301 fox\u0301x \u0301!\u0301",
    "\u0915\u093f\u0924\u093e\u092c \u0915\u093f",
    # These have one, which Qwen3.5 takes. llama.cpp doesn't normalize.
    "cafe\u0301 caf\u00e9 \u212b",
    "\x00\x7f \U0001f980\u00a0\u2581the",
]


def merges_for(words):
    """Merges that build each word from its characters, left to right."""
    pairs = [pair for word in words for pair in zip(accumulate(word), word[1:], strict=False)]
    return list(dict.fromkeys(pairs))


@dataclass
class Kind:
    """A tiny model of the family, with a vocabulary of the family's kind."""

    model: tiny.Tiny
    special: list
    """The tokens that tokenizer.json adds as special."""
    plain: list
    """Those that it adds as text."""
    steps: dict
    """All of tokenizer.json but its tokens and merges."""
    settings: dict
    """tokenizer_config.json."""
    metadata: dict
    """GGUF's keys under `tokenizer.ggml`, but for the tokens and merges."""

    @property
    def texts(self):
        return [*TEXTS, "the".join([*self.special, *self.plain]) + " fox\n"]

    def write_folder(self, folder):
        vocabulary = self.model.vocabulary
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        added = [
            {"id": index, "content": token, "special": token in self.special, **flags}
            for index, token in enumerate(vocabulary.tokens)
            if token in self.special + self.plain
        ]
        # Gemma 4 has its added tokens among the others too. Qwen3.5's come after the others.
        left_out = [] if vocabulary.sentence_piece else self.special + self.plain
        ids = {token: n for n, token in enumerate(vocabulary.tokens) if token not in left_out}
        model = self.steps["model"] | {"vocab": ids, "merges": vocabulary.merges}
        files = {
            "tokenizer.json": self.steps | {"added_tokens": added, "model": model},
            "tokenizer_config.json": self.settings | {"chat_template": vocabulary.template},
        }
        self.model.write_folder(folder)
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        return folder

    def write_gguf(self, path, **changes):
        merges = [" ".join(pair) for pair in self.model.vocabulary.merges]
        metadata = (self.metadata | {"merges": merges} | changes).items()
        return self.model.write_gguf(path, metadata={f"tokenizer.ggml.{k}": v for k, v in metadata})


QWEN35_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def qwen35_kind():
    # Some words lie across a cut of the pre-tokenizer, and show whether it was made.
    words = ["x\u0301", "!\u0301", "\u0915\u093f", " the", " fox", "    ", "\n\n\n", " \n", "12"]
    words += ["'S", "t'", "e\n", "caf\u00e9"]
    merges = merges_for(tiny.spell(word.encode()) for word in words)
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|image_pad|>"]
    plain = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    ordinary = [*tiny.spell(range(256)), *map("".join, merges)]
    vocabulary = tiny.Vocabulary([*ordinary, *special, *plain], merges, False, tiny.CHATML)
    split = {"type": "Split", "pattern": {"Regex": QWEN35_PATTERN}}
    split |= {"behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False}
    byte_level |= {"trim_offsets": True, "use_regex": False}
    steps = {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level | {"add_prefix_space": True, "use_regex": True},
        "model": {"type": "BPE", "continuing_subword_prefix": "", "end_of_word_suffix": ""},
    }
    settings = {"tokenizer_class": "Qwen3_5Tokenizer", "bos_token": None, "add_bos_token": False}
    settings |= {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    kinds = [NORMAL] * len(ordinary) + [CONTROL] * len(special) + [USER_DEFINED] * len(plain)
    metadata = {
        "model": "gpt2",
        "pre": "qwen35",
        "token_type": kinds,
        "scores": None,
        "bos_token_id": None,
        "eos_token_id": vocabulary["<|im_end|>"],
        "padding_token_id": vocabulary["<|endoftext|>"],
        "add_bos_token": False,
        "normalizer.nfc": True,
    }
    config = qwen35.VARIANTS["qwen35-odd"] | {"eos_token_id": vocabulary["<|endoftext|>"]}
    model = qwen35.Qwen35(config, vocabulary, name="qwen35-odd")
    return Kind(model, special, plain, steps, settings, metadata)


GEMMA4_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)


def gemma4_kind():
    # Nothing is cut at a space, so a token may have one inside it.
    words = ["\n\n\n", "▁▁▁▁", "\t\t", "▁the", "the", "▁fox", "fox", ">▁</", "x\u0301", "caf\u00e9"]
    merges = merges_for(words)
    controls = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>", "<|image|>"]
    # tokenizer.json has these as special too, but the converter leaves them for a parser to read.
    marks = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]
    ordinary = [*map("".join, merges), *sorted({*"".join(words), *"bdilmnorsu12"})]
    tokens = [*controls, *marks, *(f"<0x{byte:02X}>" for byte in range(256)), *ordinary]
    vocabulary = tiny.Vocabulary(tokens, merges, True, GEMMA4_TEMPLATE)
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    split = {"type": "Split", "pattern": {"String": " "}}
    bos = {"SpecialToken": {"id": "<bos>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    steps = {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": split | {"behavior": "MergedWithPrevious", "invert": False},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, bos, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<bos>": {"id": "<bos>", "ids": [2], "tokens": ["<bos>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}],
        },
        "model": {"type": "BPE", "unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
    }
    settings = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk", "mask")}
    settings |= {"tokenizer_class": "GemmaTokenizer", "extra_special_tokens": controls[5:] + marks}
    kinds = [CONTROL] * len(controls) + [USER_DEFINED] * len(marks) + [BYTE] * 256
    roles = ["padding", "eos", "bos", "unknown", "mask"]
    metadata = {f"{role}_token_id": index for index, role in enumerate(roles)} | {
        "model": "gemma4",
        "pre": None,
        "token_type": kinds + [NORMAL] * len(ordinary),
        # The scores say nothing. Only the merges rank the tokens.
        "scores": [-1000.0] * len(tokens),
        "add_space_prefix": False,
        "add_bos_token": True,
        "add_sep_token": False,
    }
    config = gemma4.VARIANTS["gemma4-dense"] | {"eos_token_id": 1, "bos_token_id": 2}
    model = gemma4.Gemma4(config, vocabulary, name="gemma4-dense")
    return Kind(model, controls + marks, [], steps, settings, metadata)


KINDS = {"qwen35": qwen35_kind, "gemma4": gemma4_kind}
