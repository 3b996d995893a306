"""What is known of a request at its end, and the log record that says so."""

import json
import re
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from .._results import Timings, Usage

Outcome: TypeAlias = Literal[
    "finished", "cancelled", "timed_out", "overloaded", "refused", "failed"
]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)

_NEEDS_NO_QUOTES = re.compile(r"[\w./:@+-]+")


@dataclass(frozen=True, slots=True)
class RequestSummary:
    """A request that has ended. It has none of the text of its prompt, reply or error."""

    request_id: str
    model: str
    operation: str
    outcome: Outcome
    finish_reason: str | None
    error_type: str | None
    """The name of the exception's class. Its message may quote the prompt, and is left out."""
    usage: Usage
    timings: Timings
    seconds: float
    """From the call to the end, which includes preparing the prompt and waiting for the reader."""


def log_request(summary: RequestSummary) -> None:
    """Logs one record, whose attributes and whose message in logfmt have the same fields."""
    import logging  # It takes a while to import.

    logger = logging.getLogger("rushlight.requests")
    if not logger.isEnabledFor(logging.INFO):
        return
    fields = {
        "request_id": summary.request_id,
        "model": summary.model,
        "operation": summary.operation,
        "outcome": summary.outcome,
        "finish_reason": summary.finish_reason,
        "error_type": summary.error_type,
        "prompt_tokens": summary.usage.prompt_tokens,
        "cached_tokens": summary.usage.cached_tokens,
        "completion_tokens": summary.usage.completion_tokens,
        "queued_seconds": summary.timings.queued,
        "prefill_seconds": summary.timings.prefill,
        "decode_seconds": summary.timings.decode,
        "total_seconds": summary.seconds,
    }
    line = " ".join(f"{name}={_spelled(it)}" for name, it in fields.items() if it is not None)
    record = logger.makeRecord(logger.name, logging.INFO, __file__, 0, "%s", (line,), None)
    # `extra=` raises if an application's record factory has already set a `request_id`.
    vars(record).update(fields)
    logger.handle(record)


def _spelled(value: object) -> str:
    text = f"{value:.4f}" if isinstance(value, float) else str(value)
    return text if _NEEDS_NO_QUOTES.fullmatch(text) else json.dumps(text)
