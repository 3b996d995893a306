"""Times the encoders' tokenizers beside the `tokenizers` library, on one thread.

Run it with `benches/run benches/tokenizing.py`.
"""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import hf_hub_download

from rushlight import Tokenizer

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "ibm-granite/granite-embedding-small-english-r2",
]
PAGES = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))


def seconds(work: Callable[[], object], rounds: int = 5) -> float:
    """The least CPU time of several rounds."""
    times = []
    for _ in range(rounds):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def measure(name: str, passages: list[str]) -> None:
    import tokenizers

    file = hf_hub_download(name, "tokenizer.json")
    theirs, encode = tokenizers.Tokenizer.from_file(file), Tokenizer.load(name)._core.encode_input
    theirs.no_padding()
    theirs.enable_truncation(512)
    assert [encode(it, None, 512, True)[0] for it in passages] == [
        it.ids for it in theirs.encode_batch_fast(passages)
    ]
    rates = [
        len(passages) / seconds(lambda: [encode(it, None, 512, True) for it in passages]),
        len(passages) / seconds(lambda: [it.ids for it in theirs.encode_batch_fast(passages)]),
    ]
    huge = " ".join(passages) * 100
    truncating = seconds(lambda: encode(huge, None, 512, True))
    print(
        f"| {name} | {rates[0]:,.0f} | {rates[1]:,.0f} "
        f"| {len(huge) / 1e6:.0f} MB in {1e3 * truncating:.1f} ms |"
    )


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    paragraphs = [it for page in PAGES for it in page.read_text(encoding="utf-8").split("\n\n")]
    passages = [it for it in paragraphs if 100 < len(it) < 1000 and it[0].isalpha()]
    # The library would take the spelling of a control token for that token.
    passages = [it for it in passages if not re.search(r"\[[A-Z]+\]|</?[a-z]+>", it)]
    print(f"{len(passages)} passages of {sum(map(len, passages)) // len(passages)} characters\n")
    print("| model | passages a second | the library's | truncating |\n| --- | --- | --- | --- |")
    for name in MODELS:
        measure(name, passages)


if __name__ == "__main__":
    main()
