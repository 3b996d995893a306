"""Texts to vectors. Each text is a request of its own, and the engine batches them."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from .. import _checks, _core
from .._errors import OverloadedError
from .._load.loader import LoadedModel
from .._work.job import checkpoint
from .prompts import fitting_ids
from .waiting import Procedure, finite

if TYPE_CHECKING:
    from .waiting import Numbers

Texts: TypeAlias = str | Iterable[str | Sequence[int]]
"""Texts or lists of token ids, or one text."""

# The most texts from an iterable that has no length, and so may have no end.
_MOST_ITERATED_TEXTS = 2**20


class EmbedOptions(TypedDict, total=False):
    """The keyword arguments of `Model.embed`."""

    pooling: Literal["mean", "last", "cls"] | None
    """How hidden states are pooled: by default as the model was trained, or else the mean."""
    dimensions: int | None
    """Truncates each vector to this many values, for models that were trained to allow that."""
    normalize: bool
    """Whether each vector has a length of 1, which is the default."""
    timeout: float | None
    """The limit in seconds for all the texts, queueing included."""
    request_id: str | None
    """The call's id in its log record and its span. By default, a random one."""


def tokenize(model: LoadedModel, texts: Texts) -> list[list[int]]:
    """Returns each text's ids, with the special tokens that the model wants around a text.

    A text that is given as ids stays as it is.
    """
    if isinstance(texts, bytes | Mapping) or not isinstance(texts, Iterable):
        raise TypeError(f"texts must be a string or a list, not {type(texts).__name__}")
    tokenizer = model.tokenizer._for_context(model.info.context_length)
    closing = [] if (last := tokenizer._core.closing()) is None else [last]

    def ids(index: int, text: Any) -> list[int]:
        checkpoint()
        if index == _MOST_ITERATED_TEXTS and not isinstance(texts, Sized):
            raise ValueError(
                f"the texts go beyond the limit of {_MOST_ITERATED_TEXTS} for an iterable without "
                "a length; pass a list"
            )
        if isinstance(text, str):
            text = tokenizer.encode(text, add_bos=True) + closing
        elif isinstance(text, Mapping) or not isinstance(text, Iterable):
            raise TypeError(
                f"text {index} must be a string or token ids, not {type(text).__name__}"
            )
        if not (found := fitting_ids(model, text)):
            raise ValueError(f"text {index} is empty, so there is nothing to embed")
        return found

    return [ids(*each) for each in enumerate([texts] if isinstance(texts, str) else texts)]


def embed(model: LoadedModel, texts: Texts, options: EmbedOptions) -> Procedure[Numbers]:
    import numpy as np

    _checks.known_options(options, EmbedOptions.__annotations__)
    pooling, width = options.get("pooling") or model.info.pooling, model.info.hidden_size
    if pooling not in ("mean", "last", "cls"):
        whose = "pooling" if options.get("pooling") else "the model's own pooling"
        raise ValueError(
            f'{whose} is {_checks.shown(pooling)}, but pooling must be "mean", "last" or "cls"'
        )
    if (dimensions := options.get("dimensions")) is not None:
        width = _checks.integer("dimensions", dimensions, 1, width)
    normalize = _checks.instance("normalize", options.get("normalize", True), bool)
    timeout = options.get("timeout")
    deadline = time.monotonic() + (
        math.inf if timeout is None else _checks.seconds("timeout", timeout)
    )

    # A text that is too long is found here, before any work is done.
    waiting = deque(tokenize(model, texts))
    vectors, running = np.empty((len(waiting), width), np.float32), deque[_core.RequestHandle]()
    for vector in vectors:
        # At most `max_concurrency` texts are in the engine, so that they never fill its queue.
        while waiting and len(running) < model.info.max_concurrency:
            # Attention is causal, so the first token's state doesn't depend on the others.
            tokens = waiting[0][:1] if pooling == "cls" else waiting[0]
            prepared = model.core.embedding(tokens, pooling == "last")
            try:
                running.append(model.core.submit(prepared, deadline - time.monotonic()))
            except OverloadedError:
                if running:
                    break
                raise
            waiting.popleft()
        vector[:] = finite((yield running.popleft()))[:width]
        if normalize and (length := math.hypot(*vector.tolist())):
            vector /= length
    return vectors[0] if isinstance(texts, str) else vectors
