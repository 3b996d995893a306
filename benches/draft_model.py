"""Decoding with SmolLM2-135M as the draft model of the 360M, beside the 360M without one."""

import argparse
from statistics import median, quantiles
from typing import Any

from models import gguf_file
from rushlight import Model

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Tell a story about a lost key.",
    "List the planets of the solar system, with a fact about each.",
    "Explain how a hash table works.",
    "Write a polite email that asks for a refund.",
]
SAMPLING: dict[str, Any] = {"greedy": {"temperature": 0}, "temperature 0.8": {"temperature": 0.8}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    pairs = ["360M-BF16:135M-Q4_0", "360M-Q8_0:135M-Q8_0"]
    parser.add_argument("pairs", nargs="*", default=pairs, help="each a model and its draft model")
    print("| model | draft model | sampling | accepted | speed, of that without (quartiles) |")
    print("| --- | --- | --- | --- | --- |")
    for name, draft in (pair.split(":") for pair in parser.parse_args().pairs):
        path = gguf_file(name)
        with Model.load(path) as plain, Model.load(path, draft_model=gguf_file(draft)) as drafted:
            for label, options in SAMPLING.items():
                ratios, before = [], drafted.stats()
                for seed, question in enumerate(QUESTIONS):
                    ask = [{"role": "user", "content": question}]
                    replies = {
                        model: model.generate(ask, max_tokens=96, seed=seed, **options)
                        for model in (plain, drafted)[:: (-1) ** seed]
                    }
                    if replies[plain] != replies[drafted]:
                        raise SystemExit(f"the draft model changed the reply to {question!r}")
                    ratios.append(replies[plain].timings.decode / replies[drafted].timings.decode)
                after, (low, _, high) = drafted.stats(), quantiles(ratios)
                accepted = after.accepted_tokens - before.accepted_tokens
                share = f"{accepted} of {after.drafted_tokens - before.drafted_tokens}"
                speed = f"{median(ratios):.2f}x ({low:.2f} to {high:.2f})"
                print(f"| {name} | {draft} | {label} | {share} | {speed} |", flush=True)


if __name__ == "__main__":
    main()
