"""Runs many texts through a model for one vector each, without filling its queue."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from .. import _checks, _core
from .._errors import ContextLengthError, OverloadedError
from .._load.loader import LoadedModel
from .waiting import Procedure, finite

if TYPE_CHECKING:
    from .waiting import Numbers

Input: TypeAlias = tuple[list[int], int]
"""The tokens of a text or of a pair of texts, and the index at which the second's type begins."""

# The texts in one of an encoder's requests. It bounds the work between two chances to cancel.
_TEXTS_AT_ONCE = 256
_DECODER_MODES = ("mean", "last", "cls")
_ENCODER_MODES = (*_DECODER_MODES, "max", "mean_sqrt_len_tokens", "weightedmean")


class Deadline:
    """The end of a call's `timeout`."""

    def __init__(self, timeout: float | None) -> None:
        seconds = math.inf if timeout is None else _checks.seconds("timeout", timeout)
        self._end = time.monotonic() + seconds

    def left(self) -> float:
        return self._end - time.monotonic()


@dataclass(frozen=True, slots=True)
class PoolingSpec:
    """How a text's hidden states become its vector."""

    pooling: str
    """A mode, or several joined by `+`, whose vectors are concatenated."""
    skipped: int = 0
    """The tokens at the start that aren't pooled."""
    scoring: bool = False
    """Whether the reranker's classifier follows, rather than the layers of an embedding."""

    def pooled_width(self, model: LoadedModel) -> int:
        return model.info.hidden_size * (self.pooling.count("+") + 1)

    def width(self, model: LoadedModel) -> int:
        return model.core.sentence_settings().output_width(self.pooled_width(model), self.scoring)


def check_mode(model: LoadedModel, pooling: object, whose: str) -> str:
    """Returns `pooling` if this kind of model can pool in that way."""
    known = _ENCODER_MODES if model.info.is_encoder else _DECODER_MODES
    if isinstance(pooling, str):
        modes = pooling.split("+") if model.info.is_encoder else [pooling]
        if len(set(modes)) == len(modes) and set(modes) <= set(known):
            return pooling
    choices = ", ".join(f'"{mode}"' for mode in known[:-1]) + f' or "{known[-1]}"'
    advice = "; this model is a reranker, so use rerank" if pooling == "rank" else ""
    raise ValueError(f"{whose} is {_checks.shown(pooling)}, but pooling must be {choices}{advice}")


@contextmanager
def naming(what: str) -> Iterator[None]:
    """Makes a `ContextLengthError` say which text is too long, and that it can be cut."""
    try:
        yield
    except ContextLengthError as error:
        count, limit = error.prompt_tokens, error.context_length
        raise ContextLengthError(
            f"{what} has {'at least ' * error.is_lower_bound}{count} tokens, but the model's "
            f"context has room for {limit}; split it, or pass truncate=True to cut it",
            count,
            limit,
            error.is_lower_bound,
        ) from None


def pooled(
    model: LoadedModel,
    inputs: Sequence[Input],
    spec: PoolingSpec,
    deadline: Deadline,
    take: Callable[[Numbers], None],
) -> Procedure[None]:
    """Gives `take` the vectors of `inputs` in order, some rows at a time."""
    core, settings = model.core, model.core.sentence_settings()
    pooling, skipped = spec.pooling, spec.skipped
    pooled_width, width = spec.pooled_width(model), spec.width(model)

    def encode(first: int) -> _core.RequestHandle:
        texts = inputs[first : first + _TEXTS_AT_ONCE]
        return core.encode(texts, pooling, skipped, first > 0, deadline.left())

    def decode(tokens: list[int]) -> _core.RequestHandle:
        # Attention is causal, so the first token's state doesn't depend on the others.
        tokens = tokens[: skipped + 1] if pooling == "cls" else tokens
        first = len(tokens) - 1 if pooling == "last" else skipped
        return core.submit(core.embedding(tokens, first), deadline.left())

    def finish(numbers: Numbers) -> None:
        results = settings.apply_head(finite(numbers), pooled_width, spec.scoring)
        take(finite(results).reshape(-1, width))

    if model.info.is_encoder:
        starts = range(0, len(inputs), _TEXTS_AT_ONCE)
        return in_order((partial(encode, first) for first in starts), 1, finish)
    each = (partial(decode, tokens) for tokens, _ in inputs)
    return in_order(each, model.info.max_concurrency, finish)


def in_order(
    submissions: Iterator[Callable[[], _core.RequestHandle]],
    most_at_once: int,
    take: Callable[[Numbers], None],
) -> Procedure[None]:
    """Submits requests, and gives `take` their outputs in order.

    A full queue is an error only if none of these requests is in it to wait for.
    """
    running, submit = deque[_core.RequestHandle](), next(submissions, None)
    while submit or running:
        while submit and len(running) < most_at_once:
            try:
                running.append(submit())
            except OverloadedError:
                if running:
                    break
                raise
            submit = next(submissions, None)
        take((yield running.popleft()))
