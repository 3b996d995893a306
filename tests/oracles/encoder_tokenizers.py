"""Checks the encoders' tokenizers. Run it with `benches/run`.

It records transformers' ids for a few inputs, with tiny and with trained tokenizers. Then it
compares Rushlight with transformers on many more, and with llama.cpp on real GGUF vocabularies.
With arguments, it compares only the tokenizers whose names contain one.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import peers
from huggingface_hub import snapshot_download
from llama_cpp import Llama
from transformers import AutoTokenizer

import encoder_vocabularies as cases
from encoder_vocabularies import encode_input
from families import EXPECTED
from rushlight import Tokenizer

FILES = ["config.json", "tokenizer*.json", "special_tokens_map.json", "vocab.txt"]
PROSE = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
PASSAGES = PROSE.split("\n\n")


def expected_input(theirs: Any, text: str, pair: str | None = None, limit: int = 2**30) -> Any:
    # Only in a batch is an empty second text not taken for none.
    batch = [text] if pair is None else [(text, pair)]
    found = theirs(batch, truncation=True, max_length=limit, return_token_type_ids=True)
    (ids,), (types,) = found["input_ids"], found["token_type_ids"]
    return [ids, [*types, 1].index(1)]


def record(theirs: Any) -> dict[str, Any]:
    inputs = [expected_input(theirs, *case) for case in cases.INPUTS]
    ids = expected_input(theirs, cases.TEXTS[1], cases.TWELVE)[0]
    return {"inputs": inputs, "decoded": theirs.decode(ids, skip_special_tokens=True)}


def compare(name: str, ours: Tokenizer, theirs: Any) -> None:
    rng = random.Random(name)
    codes = [code for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
    codes = [code for code in codes if code < 0x20000 or code % 64 == 0]
    sweeps = ["a".join(map(chr, codes[at : at + 40])) for at in range(0, len(codes), 40)]
    texts = [*PASSAGES, *cases.mixtures(rng, 300)]
    inputs = [(text, None, 2**30) for text in [*texts, *sweeps, PROSE, PROSE.replace(" ", "")]]
    short = [text[:250] for text in texts]
    inputs += [(*rng.sample(short, 2), rng.randrange(24, 200)) for _ in range(300)]
    # The library keeps every pair of the parts that it cuts off, so two long texts exhaust memory.
    inputs += [(PROSE * 4, None, 512), (cases.FIVE, PROSE * 4, 512)]
    for case in inputs:
        assert encode_input(ours, *case) == expected_input(theirs, *case), (name, case)
    for text in texts:
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False), (name, text)
    print(f"{name}: Rushlight agrees with transformers on {len(inputs)} inputs", flush=True)


def compare_llama_cpp(name: str, path: Path) -> None:
    """llama.cpp has its own Unicode tables and no NFC for BPE, so it differs on some odd texts."""
    ours, peer = Tokenizer.load(path), Llama(str(path), vocab_only=True, verbose=False)

    def agrees(text: str) -> bool:
        return encode_input(ours, text)[0] == peer.tokenize(text.encode(), special=False)

    published = (peers.LLAMA_CPP / "models/ggml-vocab-bert-bge.gguf.inp").read_bytes().decode()
    plain = [*PASSAGES, *published.split("\n__ggml_vocab_test__\n")]
    odd = cases.mixtures(random.Random(0), 200)
    counts = [f"{sum(map(agrees, texts))} of {len(texts)}" for texts in (plain, odd)]
    print(f"{name}: Rushlight agrees with llama.cpp on {counts[0]} texts, and {counts[1]} odd ones")
    assert all(map(agrees, PASSAGES)), name


def main() -> None:
    records = {}
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: cases.write(Path(scratch, name), it) for name, it in cases.FOLDERS.items()}
        folders |= {it: Path(snapshot_download(it, allow_patterns=FILES)) for it in cases.TRAINED}
        for name, folder in folders.items():
            theirs = AutoTokenizer.from_pretrained(folder)
            records[name] = record(theirs)
            if sys.argv[1:] and not any(part in name for part in sys.argv[1:]):
                continue
            compare(name, ours := Tokenizer.load(folder), theirs)
            if name in cases.TRAINED:
                path = cases.to_gguf(folder, Path(scratch))
                converted = Tokenizer.load(path)
                for pair in zip(PASSAGES, cases.mixtures(random.Random(1), 300), strict=False):
                    assert encode_input(converted, *pair) == encode_input(ours, *pair), name
                compare_llama_cpp(name, path)
                path.unlink()
    compact = {"separators": (",", ":")}
    lines = (f"{json.dumps(name)}: {json.dumps(it, **compact)}" for name, it in records.items())
    (EXPECTED / "encoder_tokenizers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name in ("bert-bge", "nomic-bert-moe"):
        compare_llama_cpp(name, peers.LLAMA_CPP / f"models/ggml-vocab-{name}.gguf")


if __name__ == "__main__":
    main()
