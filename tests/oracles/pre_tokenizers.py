"""Checks GGUF's pre-tokenizers against llama.cpp. Run it with `benches/run`.

For each name in llama.cpp's source that Rushlight accepts, it records a digest of llama.cpp's ids
and compares the two on more texts. Then it tries every real vocabulary in that source.
"""

import json
import random
import re
import tempfile
from pathlib import Path

import peers
from llama_cpp import Llama

import pre_tokenizer_cases as cases
from families import EXPECTED
from rushlight import ModelLoadError, Tokenizer


def llama_cpp_ids(path: Path, texts: list[str]) -> list[list[int]]:
    peer = Llama(str(path), vocab_only=True, verbose=False)
    return [peer.tokenize(text.encode(), add_bos=False) for text in texts]


def differences(path: Path, texts: list[str], expected: list[list[int]]) -> list[str]:
    encode = Tokenizer.load(path).encode
    return [text for text, ids in zip(texts, expected, strict=True) if encode(text) != ids]


def check_names(path: Path) -> None:
    source = (peers.LLAMA_CPP / "src/llama-vocab.cpp").read_text(encoding="utf-8")
    rng, whole = random.Random(0), "".join(cases.TEXTS)
    starts = [rng.randrange(len(whole)) for _ in range(450)]
    more = ["".join(whole[at : at + 4] for at in starts[n : n + 3]) for n in range(0, 450, 3)]
    digests, refused = {}, []
    for name in dict.fromkeys(re.findall(r'tokenizer_pre == "([^"]+)"', source)):
        try:
            Tokenizer.load(cases.write(path, name))
        except ModelLoadError:
            refused.append(name)
            continue
        few, many = cases.comparable(name), cases.comparable(name, more)
        digests[name] = cases.digest(expected := llama_cpp_ids(path, few))
        wrong = differences(path, few, expected)
        wrong += differences(cases.write(path, name, many), many, llama_cpp_ids(path, many))
        if wrong:
            print(f"{name}: {len(wrong)} texts differ, such as {wrong[:3]}")
    (EXPECTED / "pre_tokenizers.json").write_text(json.dumps(digests, indent=0) + "\n")
    print(f"{len(digests)} names are known, and these are refused: {', '.join(refused)}")


def check_real_vocabularies() -> None:
    for path in sorted((peers.LLAMA_CPP / "models").glob("ggml-vocab-*.gguf")):
        if (inputs := Path(f"{path}.inp")).exists():
            texts = inputs.read_bytes().decode().split("\n__ggml_vocab_test__\n")
            lines = Path(f"{path}.out").read_text().splitlines()
            expected = [list(map(int, line.split())) for line in lines]
            texts = texts[: len(expected)]
        else:
            texts, expected = cases.TEXTS, llama_cpp_ids(path, cases.TEXTS)
        try:
            print(f"{path.name}: of {len(texts)}, differs on {differences(path, texts, expected)}")
        except ModelLoadError as error:
            print(error)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        check_names(Path(folder, "vocabulary.gguf"))
    check_real_vocabularies()
