"""Rushlight's grammars in another engine: a logits processor for transformers."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rushlight import Grammar, Matcher, Vocabulary


class GrammarProcessor:
    """Keeps each row of a batch within a grammar. It serves one call of `generate`."""

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary) -> None:
        self._start = grammar.matcher(vocabulary)
        self._size = len(vocabulary)
        # By the row's tokens, since beam search reorders and copies rows between steps.
        self._matchers: dict[tuple[int, ...], Matcher] = {}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        rows = [tuple(row) for row in input_ids.tolist()]
        self._matchers = {row: self._advance(row) for row in rows}
        # A model may have more logits than tokens. The mask bans those.
        width = scores.shape[-1]
        words = np.empty((len(rows), (max(width, self._size) + 31) // 32), np.int32)
        for row, mask in zip(rows, words, strict=True):
            self._matchers[row].fill_mask(mask)
        allowed = np.unpackbits(words.view(np.uint8), axis=1, count=width, bitorder="little")
        return scores.masked_fill(torch.from_numpy(allowed == 0).to(scores.device), -torch.inf)

    def _advance(self, row: tuple[int, ...]) -> Matcher:
        if not self._matchers:
            return self._start
        matcher = self._matchers[row[:-1]].copy()
        # Only the padding after a row's end is ever refused, and it changes nothing.
        matcher.accept(row[-1])
        return matcher


def main() -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name),
    )
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    grammar = Grammar.json_schema(
        {
            "type": "object",
            "properties": {"city": {"type": "string"}, "is_coastal": {"type": "boolean"}},
            "required": ["city", "is_coastal"],
            "additionalProperties": False,
        }
    )
    messages = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(
        **prompt, max_new_tokens=64, logits_processor=[GrammarProcessor(grammar, vocabulary)]
    )
    print(tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
