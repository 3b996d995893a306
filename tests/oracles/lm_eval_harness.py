"""Has lm-evaluation-harness score a small multiple-choice task, by transformers and by the server.

It needs `lm-eval[api]` and `accelerate` beside the peers, and SmolLM2-135M-Instruct in the hub's
cache. The task is written here, so nothing is downloaded. Run it with `benches/run`.
"""

import os
import sys

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}

import datasets
import lm_eval
import numpy as np

import samples
from rushlight import Model
from rushlight.server import create_app
from servers import keep_to_loopback, serving

# A question, and its choices with the right one first.
QUESTIONS = [
    ("What is the capital of France?", "Paris", "Lyon", "Madrid"),
    ("How many legs has a spider?", "Eight", "Six", "Forty-two"),
    ("Which gas do plants take in?", "Carbon dioxide", "Helium", "Pure neon"),
    ("What is 7 + 5?", "12", "75", "13"),
    ("Who wrote Hamlet?", "William Shakespeare", "Jane Austen", "Gabriel García Márquez"),
    ("Which of these is a mammal?", "A whale", "A trout", "A 🦀"),
    ("What does water become below 0 °C?", "It becomes ice.", "It boils away.", "Nothing at all."),
    ("Which is the largest ocean?", "The Pacific", "The Arctic", "The North Sea"),
    ("What does `len([1, 2])` return?", "2", "[1, 2]", "None"),
    ("Which planet is nearest to the sun?", "Mercury", "Neptune", "The moon"),
]
# After a whole answer in the model's own chat format, its likeliest token is the end token.
PROMPTS = [
    "Question: {}\nAnswer:",
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\nThe answer is",
]
# The most that a choice's log-likelihood may differ, in nats, for each kind of weights.
BOUNDS = {"f32": 0.05, "q8_0": 1.0}


def task(**_):
    rows = [
        {"prompt": prompt.format(question), "choices": [f"{it.rstrip('.')}." for it in choices]}
        for prompt in PROMPTS
        for question, *choices in QUESTIONS
    ]
    return datasets.DatasetDict(test=datasets.Dataset.from_list(rows))


def evaluate(kind, **arguments):
    """Returns each choice's log-likelihood and whether it is the greedy one, and the accuracy."""
    config = {"task": "quiz", "custom_dataset": task, "test_split": "test", "doc_to_target": 0}
    config |= {
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": "choices",
    }
    results = lm_eval.simple_evaluate(
        kind, arguments, [config | {"metric_list": [{"metric": "acc"}]}], bootstrap_iters=0
    )
    rows = sorted(results["samples"]["quiz"], key=lambda row: row["doc_id"])
    scores = np.array([row["filtered_resps"] for row in rows], float).reshape(-1, 2)
    return scores[:, 0], scores[:, 1], results["results"]["quiz"]["acc,none"]


def main():
    keep_to_loopback()
    theirs, their_greedy, their_accuracy = evaluate(
        "hf", pretrained=samples.SMOLLM, dtype="float32", device="cpu"
    )
    print(f"transformers: {len(theirs)} choices, accuracy {their_accuracy:.0%}")
    has_failed = False
    for kind, bound in BOUNDS.items():
        with Model.load(samples.SMOLLM, quantize=kind) as model, serving(create_app(model)) as http:
            url = f"{http.base_url}/v1/completions"
            ours, greedy, accuracy = evaluate(
                "local-completions", model=samples.SMOLLM, base_url=url, batch_size=8
            )
        errors = abs(ours - theirs)
        print(
            f"{kind}: accuracy {accuracy:.0%}, log-likelihoods differ by {errors.mean():.4f} on "
            f"average and {errors.max():.4f} at most; {sum(greedy != their_greedy)} other is_greedy"
        )
        has_failed |= not errors.max() <= bound
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
