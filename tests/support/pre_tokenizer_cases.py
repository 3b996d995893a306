"""Vocabularies whose ids show where a pre-tokenizer cuts, for each name in `tokenizer.ggml.pre`."""

import hashlib
import random
from pathlib import Path

import gguf

import tiny

TEXTS = [
    "He's HERE'S I'LL camelCaseWord we'Re 'tis Ali'nin",
    "x1 12 123 1234 12345 1234567 678.90 \u00bd \u0663\u0664 a1b22",
    "(a)/b.\n\n/c ?!\r\n$5 + <x|y> `z` a_b-c ~^= \u201cq\u201d\u2026",
    "  two   spaces\t\ttabs \n\n  \n end  ",
    "caf\u00e9 na\u00efve \u043f\u0440\u0438\u0432\u0435\u0442 \U0001f980\U0001f980!",
    "\u4f60\u597d\uff0c\u4e16\u754c123 ab\u4f60cd \u3053\u3093\u3002 \ud55c\uad6d\uc5b4x \u3105",
]
OVER_CHARACTERS = ["gemma4", "granite-embed-multi-311m", "mmbert"]


def comparable(name: str, texts: list[str] = TEXTS) -> list[str]:
    """These two families' patterns start a word at a capital letter, which llama.cpp ignores."""
    return [text.lower() for text in texts] if name in ("kimi-k2", "youtu") else texts


def write(path: Path, name: str, texts: list[str] = TEXTS) -> Path:
    """Any two to four neighbours in the texts can merge, so nearly every cut changes the ids."""
    if name in OVER_CHARACTERS:
        spelled = [text.replace(" ", "▁") for text in texts]
        spelled += [f"▁{line}" for text in spelled for line in text.split("\n")]
        spelled = [line for text in spelled for line in text.split("\n")]
        symbols = [*sorted({*"".join(spelled)}), *(f"<0x{byte:02X}>" for byte in range(256))]
    else:
        spelled, symbols = [tiny.spell(text.encode()) for text in texts], [*tiny.spell(range(256))]
    merges = []
    for cuts in [(1, 2)], [(1, 3), (2, 3)], [(2, 4)]:
        pairs = {
            (text[at : at + middle], text[at + middle : at + end])
            for text in spelled
            for middle, end in cuts
            for at in range(len(text) - end + 1)
        }
        merges += random.Random(0).sample(sorted(pairs), len(pairs))
    # No merge makes the last word, which shows whether a word that is a token skips the merges.
    words = [*dict.fromkeys([*symbols, *map("".join, merges), tiny.spell(b" spaces")])]
    breaks = ["\n", "\n\n"] * (name in OVER_CHARACTERS)
    keys = {
        "model": "gpt2",
        "pre": name,
        "tokens": ["<s>", "<mask>", *breaks, *words],
        "token_type": [3, 3] + [4] * len(breaks) + [1] * len(words),
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    writer = gguf.GGUFWriter(path, "llama")
    tiny.add_metadata(writer, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    return tiny.finish(writer, path)


def digest(ids: list[list[int]]) -> str:
    return hashlib.sha256(repr(ids).encode()).hexdigest()[:12]
