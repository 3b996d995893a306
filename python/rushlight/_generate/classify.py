"""Scores each of some labels as a model's whole reply."""

from __future__ import annotations

import json
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, TypeVar, get_args, get_origin

from .. import _checks, _core
from .._chat import reasoning
from .._errors import RushlightError
from .._load.loader import LoadedModel
from .._load.tokenizer import Prompt
from .._monitor.record import RequestRecord
from .options import resolve_options
from .prompts import copied, fitting_ids, tokenize
from .waiting import Procedure, finite

if TYPE_CHECKING:
    from .waiting import Numbers

Label = TypeVar("Label")

MAX_LABELS = 4096
# The rows of logits in a request, and the requests in progress, which together bound memory.
_ROWS, _REQUESTS = 16, 8


@dataclass(frozen=True, slots=True)
class Classification(Generic[Label]):
    """The result of `Model.classify`: how likely the model is to answer with each label."""

    label: Label
    """The likeliest label. In a tie, it is the one that was listed first."""
    probabilities: dict[Label, float]
    """Each label's probability, scaled so that they add up to 1."""
    logprobs: dict[Label, float]
    """The log-probability of each label as the whole reply, among all possible replies."""


class ClassifyOptions(TypedDict, total=False):
    """The keyword arguments of `Model.classify`."""

    template_args: Mapping[str, Any] | None
    """Variables for the chat template."""
    cache_salt: str | None
    """A key for the prefix cache, which only calls with the same salt share."""
    timeout: float | None
    """The limit in seconds for the whole call, queueing included."""
    request_id: str | None
    """The call's id in its log record and its span. By default, a random one."""


def classify(
    model: LoadedModel,
    prompt: Prompt,
    labels: object,
    options: ClassifyOptions,
    record: RequestRecord,
) -> Procedure[Classification[Any]]:
    """Reads the prompt, and then each label after it, with the prompt from the prefix cache."""
    _checks.known_options(options, ClassifyOptions.__annotations__)
    resolved, begun = resolve_options(options, {}), time.monotonic()
    texts = label_texts(labels)
    start = _prompt_ids(model, prompt, resolved["template_args"])
    record.shared_tokens = len(start)
    replies = [model.tokenizer.encode(text) for text in texts]
    fitting_ids(model, start + max(replies, key=len))
    if not (ends := [it for it in model.tokenizer.eos if it < model.info.vocab_size]):
        raise RushlightError("this model has no end token, so no label can be its whole reply")

    def submit(tokens: list[int], first: int) -> _core.RequestHandle:
        limit = resolved["timeout"]
        left = None if limit in (None, math.inf) else limit - (time.monotonic() - begun)
        # A request for logits uses the prefix cache only if it has a salt.
        request = model.core.logits(tokens, first, resolved["cache_salt"] or "")
        return model.core.submit(request, left)

    def pieces() -> Iterator[tuple[int, int, _core.RequestHandle]]:
        for index, reply in enumerate(replies):
            for at in range(0, len(reply), _ROWS):
                yield index, at, submit(start + reply[: at + _ROWS], len(start) + at)

    def score(row: Numbers, reply: list[int], at: int) -> float:
        return _log_sum(row[reply[at : at + 1] or ends]) - _log_sum(row)

    after_prompt = finite((yield submit(start, len(start) - 1)))
    total = _log_sum(after_prompt)
    scores = [_log_sum(after_prompt[reply[:1] or ends]) - total for reply in replies]
    unsubmitted = pieces()
    running = deque(islice(unsubmitted, min(_REQUESTS, model.info.max_concurrency)))
    while running:
        index, at, request = running.popleft()
        rows = finite((yield request)).reshape(-1, model.info.vocab_size)
        scores[index] += sum(score(row, replies[index], n) for n, row in enumerate(rows, at + 1))
        running.extend(islice(unsubmitted, 1))
    best = max(scores)
    weights = [math.exp(it - best) for it in scores]
    whole, values = math.fsum(weights), list(texts.values())
    probabilities = {value: it / whole for value, it in zip(values, weights, strict=True)}
    logprobs = dict(zip(values, scores, strict=True))
    return Classification(values[scores.index(best)], probabilities, logprobs)


def label_texts(labels: Any) -> dict[str, Any]:
    """Maps the text of each label to the label. An `Enum`'s is its value if that is a string."""
    if get_origin(labels) is Literal:
        labels = get_args(labels)
    elif isinstance(labels, str | bytes) or not isinstance(labels, Iterable):
        raise TypeError(f"labels must be a list, a Literal or an Enum, not {_checks.shown(labels)}")
    texts: dict[str, Any] = {}
    for label in islice(labels, MAX_LABELS + 1):
        if not (text := _text(label)):
            raise ValueError("a label can't be empty")
        if text in texts:
            raise ValueError(f"the label {text[:80]!r} is given twice")
        texts[text] = label
    if not 0 < len(texts) <= MAX_LABELS:
        raise ValueError(f"there must be 1 to {MAX_LABELS} labels")
    if len(set(texts.values())) < len(texts):
        raise ValueError("two of the labels are equal, as 1 and True are")
    return texts


def default_instructions(labels: object) -> str:
    """Returns a question that names the labels, to put before a text."""
    return f"Classify the text. Answer with only one of these: {', '.join(label_texts(labels))}"


def _text(label: object) -> str:
    if isinstance(label, Enum):
        return label.value if isinstance(label.value, str) else label.name
    if label is None or isinstance(label, int):
        return json.dumps(label)
    return _checks.instance("each label", label, str)


def _prompt_ids(
    model: LoadedModel, prompt: Prompt, variables: Mapping[str, Any] | None
) -> list[int]:
    """Returns the ids up to the answer. Where reasoning or a header would come first, past that."""
    items = copied("a prompt", prompt)
    tokens, is_chat = tokenize(model, items, False, variables)
    if not tokens:
        raise ValueError("the prompt is empty")
    if not is_chat:
        return tokens
    core, template = model.tokenizer._core, model.tokenizer._chat.source(with_tools=False)
    marks = reasoning.for_turn(core, template, tokens, chat=True, with_calls=False, in_answer=False)
    if not (marks.inside or marks.first_headers):
        return tokens
    begun = [*items, {"role": "assistant", "content": ""}]
    return tokenize(model, begun, False, variables, continue_final_message=True)[0]


def _log_sum(logits: Numbers) -> float:
    import numpy as np

    greatest = float(logits.max())
    return greatest + math.log(np.exp(logits - greatest).sum(dtype=np.float64))
