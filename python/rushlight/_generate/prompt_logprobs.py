"""Scores a prompt's own tokens, in a pass of their own through the model."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Callable

from .. import _core
from .._load.loader import LoadedModel
from .logprobs import MAX_IN_REPLY, LogprobTable, check_size
from .waiting import Procedure, finite

# Rows of logits per request, which bounds memory. The prefix cache keeps the prompt meanwhile.
_ROWS = 64


def prompt_logprobs(
    model: LoadedModel,
    tokens: list[int],
    alternatives: int,
    submit: Callable[[_core.Request], _core.RequestHandle],
) -> Procedure[LogprobTable]:
    """Returns a row for each token. Nothing predicts the first, so its row has NaN."""
    import numpy as np

    count = min(alternatives, model.info.vocab_size)
    check_size(len(tokens), 1 + count, MAX_IN_REPLY)
    packed, salt = [struct.pack("=If", tokens[0], math.nan) * (1 + count)], os.urandom(32).hex()
    for first in range(1, len(tokens), _ROWS):
        scored = tokens[first : first + _ROWS]
        request = model.core.logits(tokens[: first + len(scored) - 1], first - 1, salt)
        rows = finite((yield submit(request))).reshape(len(scored), -1)
        rows -= rows.max(-1, keepdims=True)
        rows -= np.log(np.exp(rows).sum(-1, keepdims=True))
        top = np.argpartition(-rows, max(count - 1, 0), axis=-1)[:, :count]
        order = np.lexsort((top, -np.take_along_axis(rows, top, -1)))
        entries = np.empty((len(scored), 1 + count), [("id", "=u4"), ("logprob", "=f4")])
        entries["id"] = ids = np.column_stack([scored, np.take_along_axis(top, order, -1)])
        entries["logprob"] = np.take_along_axis(rows, ids, -1)
        packed.append(entries.tobytes())
    return LogprobTable(model.core.tokenizer(), b"".join(packed), len(tokens))
