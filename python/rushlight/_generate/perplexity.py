"""How well a model predicts a text, and how far its predictions are from another model's."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, TypedDict

from .. import _checks
from .._load.loader import LoadedModel
from .._load.tokenizer import Prompt
from .._progress import Progress
from .._results import Divergence
from .prompts import copied, tokenize
from .waiting import Procedure, finite

if TYPE_CHECKING:
    from .waiting import Numbers

# Rows of logits per request, which bounds memory. The prefix cache keeps the window meanwhile.
_ROWS = 128


class PerplexityOptions(TypedDict, total=False):
    """The keyword arguments of `Model.perplexity` and `Model.divergence`."""

    window: int | None
    """How many tokens the model sees at once: by default, its whole context."""
    stride: int | None
    """How many tokens lie between the starts of two windows: by default, `window`. With fewer,
    windows overlap, and each token is scored with more context."""
    progress: bool | None
    """Whether to show a progress bar: by default, only on a terminal."""


def perplexity(model: LoadedModel, text: Prompt, options: PerplexityOptions) -> Procedure[float]:
    return (yield from divergence(model, None, text, options)).perplexity


def divergence(
    model: LoadedModel, reference: LoadedModel | None, text: Prompt, options: PerplexityOptions
) -> Procedure[Divergence]:
    """Scores a text under both models. Without a `reference`, the model is compared with itself."""
    import numpy as np

    _checks.known_options(options, PerplexityOptions.__annotations__)
    models = [model] if reference is None else [model, reference]
    text = copied("a prompt", text)
    tokens, *others = (
        tokenize(it, text, add_generation_prompt=False, any_length=True)[0] for it in models
    )
    if others and others != [tokens]:
        raise ValueError("the two models tokenize the text differently, so they can't be compared")
    if len(tokens) < 2:
        raise ValueError(f"the text has {len(tokens)} tokens, but needs at least 2")
    context, width = (
        min(it.info.context_length for it in models),
        min(it.info.vocab_size for it in models),
    )
    window = _optional("window", options.get("window"), 2, context)
    stride = _optional("stride", options.get("stride"), 1, window)

    salt, columns = os.urandom(32).hex(), []
    with closing(Progress(options.get("progress"), unit="token")) as progress:
        done = 0
        for piece, first in _pieces(tokens, model.tokenizer.bos, window, stride):
            requests = [
                it.core.submit(it.core.logits(piece[:-1], first - 1, salt), None) for it in models
            ]
            rows = []
            for request in requests:
                rows.append(finite((yield request)).reshape(len(piece) - first, -1)[:, :width])
            columns.append(_compare(rows, piece[first:]))
            done += len(piece) - first
            progress.report("scoring", done, len(tokens) - 1)
    own, other, kl, same = np.concatenate(columns, axis=1, dtype=np.float64)
    perplexities = (
        math.exp(loss) if loss < 700 else math.inf for loss in (own.mean(), other.mean())
    )
    return Divergence(
        done, *perplexities, *map(float, (kl.mean(), np.quantile(kl, 0.99), same.mean()))
    )


def _optional(name: str, value: object, low: int, high: int) -> int:
    return high if value is None else _checks.integer(name, value, low, high)


def _pieces(
    tokens: list[int], bos: int | None, window: int, stride: int
) -> Iterator[tuple[list[int], int]]:
    """Yields the tokens of each request, and the index in them of the first token to score.

    Each request is a prefix of a window. Every window starts with the text's BOS token, if it has
    one, and no token is scored twice.
    """
    head = tokens[:1] if tokens[0] == bos else []
    body, body_per_window, seen = tokens[len(head) :], window - len(head), 0
    for start in range(0, len(body), min(stride, body_per_window)):
        whole = head + body[start : start + body_per_window]
        for first in range(max(len(head) + seen - start, 1), len(whole), _ROWS):
            yield whole[: first + _ROWS], first
        seen = start + body_per_window


def _compare(logits: Sequence[Numbers], following: list[int]) -> Numbers:
    """Returns four rows, with a column for each token.

    They are the model's loss, the reference's loss, their KL divergence, and whether their
    likeliest tokens agree. `logits` has the model's and any reference's, and is overwritten.
    """
    import numpy as np

    for rows in logits:
        rows -= rows.max(-1, keepdims=True)
        rows -= np.log(np.exp(rows).sum(-1, keepdims=True))
    own, other = logits[0], logits[-1]
    losses = [-rows[range(len(following)), following] for rows in (own, other)]
    kl = (np.exp(other) * (other - own)).sum(-1) if len(logits) > 1 else np.zeros(len(own))
    return np.stack([*losses, kl, own.argmax(-1) == other.argmax(-1)], dtype=np.float32)
