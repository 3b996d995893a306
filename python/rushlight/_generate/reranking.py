"""Scores documents against a query, with a cross-encoder or with Qwen3-Reranker."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypedDict

from .. import _checks, _core
from .._errors import ContextLengthError, ModelLoadError
from .._load.loader import LoadedModel
from .._work.job import native_checkpoint
from .embedding import lowered, numbered
from .pooling import Deadline, Input, PoolingSpec, check_mode, in_order, naming, pooled
from .prompts import fitting_ids
from .waiting import Procedure, finite

if TYPE_CHECKING:
    from .waiting import Numbers

# The prompt that Qwen3-Reranker was trained with.
_QWEN3_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_QWEN3_QUESTION = "<Instruct>: {instruction}\n<Query>: {query}\n<Document>:"
_QWEN3_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(frozen=True, slots=True)
class Ranked:
    """One document in the result of `Model.rerank`."""

    index: int
    """The document's place in the list that was given."""
    score: float
    """The document's relevance, as `CrossEncoder.predict` scores it. Higher is more relevant."""


class RerankOptions(TypedDict, total=False):
    """The keyword arguments of `Model.rerank`."""

    top_n: int | None
    """How many of the best documents to return: by default, all of them."""
    truncate: bool
    """Whether to cut a query and a document that are too long together, instead of raising."""
    instruction: str | None
    """A text that tells Qwen3-Reranker what is relevant. A cross-encoder reads it first."""
    timeout: float | None
    """The limit in seconds for all the documents, queueing included."""
    request_id: str | None
    """The call's id in its log record and its span. By default, a random one."""


def rerank(
    model: LoadedModel, query: str, documents: Iterable[str], options: RerankOptions
) -> Procedure[list[Ranked]]:
    _checks.known_options(options, RerankOptions.__annotations__)
    deadline, settings = Deadline(options.get("timeout")), model.core.sentence_settings()
    if (top_n := options.get("top_n")) is not None:
        top_n = _checks.integer("top_n", top_n)
    truncate = _checks.instance("truncate", options.get("truncate", False), bool)
    if (instruction := options.get("instruction")) is None:
        instruction = settings.default_prompt
    else:
        _checks.instance("instruction", instruction, str)
    if not model.script:
        _check_reranker(model)

    # A pair that is too long is found here, before any work is done.
    pairing = _pair_of_texts if model.info.is_encoder or model.script else _qwen3_prompt
    encode, inputs = (
        pairing(model, _checks.instance("query", query, str), instruction, truncate),
        [],
    )
    for index, document in numbered("documents", documents):
        with naming(f"document {index}, with the query,"):
            inputs.append(encode(_checks.instance(f"document {index}", document, str)))

    scores: list[float] = []

    def take(numbers: Numbers) -> None:
        scores.extend(numbers.ravel().tolist())

    if model.script:
        # A fake model has no classifier, so any one of its hidden values serves as the logit.
        def take_first(states: Numbers) -> None:
            take(settings.apply_head(states[:, 0].copy(), 1, True))

        yield from pooled(model, inputs, PoolingSpec("mean"), deadline, take_first)
    elif pooling := settings.scoring_pooling:
        yield from pooled(model, inputs, PoolingSpec(pooling, scoring=True), deadline, take)
    else:
        yield from _answer_logits(model, inputs, deadline, take)
    best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
    return [Ranked(index, scores[index]) for index in best_first[:top_n]]


def _check_reranker(model: LoadedModel) -> None:
    info, settings = model.info, model.core.sentence_settings()
    if settings.problem:
        raise ModelLoadError(settings.problem)
    if not (settings.scoring_pooling if info.is_encoder else info.architecture == "qwen3"):
        raise ValueError(
            f"this {info.architecture} model is no reranker; rerank takes a cross-encoder, such as "
            "cross-encoder/ms-marco-MiniLM-L6-v2, or Qwen3-Reranker"
        )
    if pooling := settings.scoring_pooling:
        spec = PoolingSpec(check_mode(model, pooling, "the model's own pooling"), scoring=True)
        if (labels := spec.width(model)) != 1:
            raise ValueError(f"this model gives {labels} labels, but rerank needs one score")
    # sentence-transformers writes such a model's prompt with its chat template.
    elif settings.answer_tokens and "<Instruct>" not in (
        model.tokenizer._core.chat()["template"] or "<Instruct>"
    ):
        raise ValueError("this reranker's chat template is not Qwen3-Reranker's, which rerank uses")


def _pair_of_texts(
    model: LoadedModel, query: str, instruction: str | None, truncate: bool
) -> Callable[[str], Input]:
    """Returns what tokenizes a document for a cross-encoder."""
    lowercase, limit = model.core.sentence_settings().lowercase, model.info.context_length

    def plain(text: str) -> str:
        return _checks.well_formed(lowered(text) if lowercase else text)

    first, tokenizer = plain((instruction or "") + query), model.tokenizer._core
    return lambda document: tokenizer.encode_input(
        first, plain(document), limit, truncate, native_checkpoint()
    )


def _qwen3_prompt(
    model: LoadedModel, query: str, instruction: str | None, truncate: bool
) -> Callable[[str], Input]:
    """Returns what tokenizes a document for Qwen3-Reranker. Only the frame has control tokens."""
    context = model.info.context_length
    tokenizer = model.tokenizer._for_context(context)
    opening, closing = (
        tokenizer.encode(it, special=True) for it in (_QWEN3_OPENING, _QWEN3_CLOSING)
    )
    room = context - len(opening) - len(closing)
    start = _QWEN3_QUESTION.format(instruction=instruction or _QWEN3_INSTRUCTION, query=query)
    if (taken := len(tokenizer.encode(start))) >= room:
        count = context - room + taken
        message = f"the query and its prompt have {count} tokens, which leaves a document no room"
        raise ContextLengthError(f"{message} in a context of {context}", count, context)

    def encode(document: str) -> Input:
        text = f"{start} {document}"
        if truncate:
            text = _checks.well_formed(text)
            question = tokenizer._core.encode_input(text, None, room, True, native_checkpoint())[0]
        else:
            question = tokenizer.encode(text)
        tokens = fitting_ids(model, opening + question + closing)
        return tokens, len(tokens)

    return encode


def _answer_logits(
    model: LoadedModel, inputs: list[Input], deadline: Deadline, take: Callable[[Numbers], None]
) -> Procedure[None]:
    """Scores each prompt by how much likelier the model is to answer "yes" than "no"."""
    core, settings = model.core, model.core.sentence_settings()
    yes_and_no = [model.tokenizer._core.token_id(word) for word in ("yes", "no")]
    answers = [*settings.answer_tokens] if settings.answer_tokens else yes_and_no
    tokens = [token for token in answers if token is not None and token < model.info.vocab_size]
    if tokens != answers:
        raise ValueError('this model is no reranker, as it has no tokens for "yes" and "no"')
    # With a salt of its own, a call reads its query once, and shares nothing with other calls.
    salt = os.urandom(32).hex()

    def submit(prompt: list[int]) -> _core.RequestHandle:
        return core.submit(core.logits(prompt, len(prompt) - 1, salt), deadline.left())

    def score(logits: Numbers) -> None:
        chosen = finite(logits[tokens])
        take(settings.apply_head(chosen[:1] - chosen[1:].sum(), 1, True))

    each = (partial(submit, prompt) for prompt, _ in inputs)
    return in_order(each, model.info.max_concurrency, score)
