"""Grammar engines behind one interface, each through its own quickest Python calls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from llama_models.llama3.tokenizer import Tokenizer
from numpy.typing import NDArray

Mask = NDArray[np.int32]


@dataclass
class Run:
    """One text in progress."""

    fill: Callable[[], object]
    accept: Callable[[int], object]
    is_complete: Callable[[], bool]


# Compiles a schema and makes its first matcher, or raises. The result starts a run.
Compile = Callable[[str], Callable[[], Run]]


def rushlight(tokenizer: Tokenizer, mask: Mask) -> Compile:
    from rushlight import Grammar, Vocabulary

    pieces = [tokenizer.model.decode_single_token_bytes(t) for t in range(tokenizer.n_words)]
    vocabulary = Vocabulary(pieces, eos=tokenizer.eot_id, special=tokenizer.special_tokens.values())

    def start(first: Any) -> Run:
        matcher = first.copy()
        return Run(partial(matcher.fill_mask, mask), matcher.accept, lambda: matcher.is_complete)

    return lambda schema: partial(start, Grammar.json_schema(schema).matcher(vocabulary))


def llguidance(tokenizer: Tokenizer, mask: Mask) -> Compile:
    from llguidance import LLMatcher
    from llguidance.tiktoken import lltokenizer_from_encoding

    vocabulary = lltokenizer_from_encoding(tokenizer.model, eos_token=tokenizer.eot_id)

    def start(first: Any) -> Run:
        matcher = first.deep_copy()
        fill = partial(matcher.unsafe_compute_mask_ptr, mask.ctypes.data, mask.nbytes)
        return Run(fill, matcher.consume_token, matcher.is_accepting)

    def compile_schema(schema: str) -> Callable[[], Run]:
        first = LLMatcher(vocabulary, LLMatcher.grammar_from_json_schema(schema), log_level=0)
        if first.is_error():
            raise ValueError(first.get_error())
        return partial(start, first)

    return compile_schema


def glrmask(tokenizer: Tokenizer, mask: Mask) -> Compile:
    from glrmask import Grammar, Vocab

    text = range(min(tokenizer.special_tokens.values()))
    vocabulary = Vocab.from_id_to_bytes(
        {t: tokenizer.model.decode_single_token_bytes(t) for t in text}
    )

    def start(constraint: Any) -> Run:
        state = constraint.start()
        return Run(partial(state.fill_mask, mask), state.commit_token, state.is_accepting)

    return lambda schema: partial(start, Grammar.from_json_schema(schema).compile(vocabulary))


ENGINES = {"Rushlight": rushlight, "llguidance": llguidance, "GLRMask": glrmask}
