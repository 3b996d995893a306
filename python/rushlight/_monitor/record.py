"""Follows a request to its end, and then reports it once: to the totals, the log and its span.

A call that is one `Procedure` needs only this, and `request_id` among its options:

    with RequestRecord(model.totals, "embed", options) as record:
        return run(embed(model, texts, options), record)
"""

from __future__ import annotations

import atexit
import contextvars
import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Self
from weakref import WeakValueDictionary

from .. import _checks, _core
from .._errors import ContextLengthError, GrammarError, OverloadedError, SnapshotError
from .._results import Timings, Usage
from . import spans
from .summary import Outcome, RequestSummary, log_request
from .totals import RequestTotals

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_REFUSALS = (ValueError, TypeError, ContextLengthError, GrammarError, SnapshotError)
_SPAN_OPERATIONS = {"embed": "embeddings"}

_open_records: WeakValueDictionary[int, RequestRecord] = WeakValueDictionary()


class RequestRecord:
    """One call of a model, which may be several requests in the engine.

    It reports nothing unless it has been opened. Dropping an open one ends it as cancelled.
    """

    _is_open = False

    def __init__(
        self, totals: RequestTotals, operation: str, options: Mapping[str, object]
    ) -> None:
        self._totals, self._operation = totals, operation
        self._given_id = options.get("request_id")
        self.request_id = f"req_{os.urandom(12).hex()}"
        # The call refuses a bad id, and that refusal is logged under the drawn one.
        with suppress(TypeError, ValueError):
            self.request_id = _checks.request_id("request_id", self._given_id)
        self.span_operation = _SPAN_OPERATIONS.get(operation, operation)
        self.span_attributes: dict[str, object] = {}
        self.dropped_messages = 0
        self.shared_tokens = 0
        """The length of a prefix that all its engine requests have, which is counted once."""
        # A stream may end in another task or in the garbage collector. Its span's parent, and what
        # logging's filters read from context variables, should still be its caller's.
        self._caller = contextvars.copy_context()
        self._lock = threading.RLock()
        self._span: Span | None = None
        self._opened_at = self._first_submitted_at = 0.0
        self._request: _core.RequestHandle | None = None
        self._earlier_usage = Usage(0, 0, 0)
        self._first_queued: float | None = None
        """The wait of its first engine request, once there is a second."""

    def open(self) -> None:
        """Starts the clock and the span, unless they are running. It may follow an `end`."""
        if self._is_in_forked_child():
            return
        with self._lock:
            if not self._is_open:
                self._opened_at, model = time.monotonic(), self._totals.model_name
                self._span = spans.start_span(self.span_operation, model, self._caller)
                self._is_open, _open_records[id(self)] = True, self

    def track(self, request: _core.RequestHandle) -> None:
        """Counts an engine request as part of the call. Any earlier one must have ended."""
        if self._request is None:
            self._first_submitted_at = time.monotonic()
        else:
            self._earlier_usage, timings = self.measure()
            self._first_queued = timings.queued
        self._request = request

    def measure(self) -> tuple[Usage, Timings]:
        """Returns the usage and the timings so far. All are 0 until the engine has a request."""
        if self._request is None:
            return Usage(0, 0, 0), Timings(0.0, 0.0, 0.0)
        now = self._request.progress()
        prompt, cached = now["prompt_tokens"], now["cached_tokens"]
        if (queued := self._first_queued) is None:
            counts = now["generated_tokens"], now["shifted_tokens"], self.dropped_messages
            timings = Timings(now["queued_seconds"], now["prefill_seconds"], now["decode_seconds"])
            return Usage(prompt, cached, *counts), timings
        prompt = self._earlier_usage.prompt_tokens + max(prompt - self.shared_tokens, 0)
        cached = self._earlier_usage.cached_tokens + max(cached - self.shared_tokens, 0)
        elapsed = time.monotonic() - self._first_submitted_at
        return Usage(prompt, cached, 0), Timings(queued, max(elapsed - queued, 0.0), 0.0)

    def finish(self, finish_reason: str | None = None) -> None:
        """Ends it as having given its whole result."""
        self._end("finished", finish_reason=finish_reason)

    def fail(self, error: BaseException) -> None:
        """Ends it with the outcome that an exception stands for."""
        if not isinstance(error, Exception):
            self._end("cancelled")
            return
        outcome: Outcome = "failed"
        if isinstance(error, TimeoutError):
            outcome = "timed_out"
        elif isinstance(error, OverloadedError):
            outcome = "overloaded"
        elif isinstance(error, _REFUSALS) and self._request is None:
            outcome = "refused"
        self._end(outcome, error_type=type(error).__name__)

    def abandon(self) -> None:
        """Ends it as cancelled, unless it had timed out or failed without its caller's noticing."""
        if not self._is_open or self._is_in_forked_child():
            return
        match self._request and self._request.progress()["reason"]:
            case "timed out":
                self._end("timed_out", error_type="TimeoutError")
            case "failed":
                self._end("failed")
            case _:
                self._end("cancelled")

    def _end(
        self, outcome: Outcome, *, finish_reason: str | None = None, error_type: str | None = None
    ) -> None:
        if self._is_in_forked_child():
            return
        with self._lock:
            if not self._is_open:
                return
            span, self._span, self._is_open = self._span, None, False
            _open_records.pop(id(self), None)
        summary = RequestSummary(
            self.request_id,
            self._totals.model_name,
            self._operation,
            outcome,
            finish_reason,
            error_type,
            *self.measure(),
            time.monotonic() - self._opened_at,
        )
        self._totals.add(summary)
        if span is not None:
            spans.end_span(span, self.span_operation, summary, self.span_attributes)
        self._caller.copy().run(log_request, summary)

    def _is_in_forked_child(self) -> bool:
        """A child's copies of requests are its parent's to report, and its locks may be held."""
        return os.getpid() != self._totals.process

    def __enter__(self) -> Self:
        self.open()
        try:
            if self._given_id is not None:
                _checks.request_id("request_id", self._given_id)
        except (TypeError, ValueError) as error:
            self.fail(error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.finish()
        else:
            self.fail(error)

    def __del__(self) -> None:
        self.abandon()


@atexit.register
def _abandon_open_records() -> None:
    """Reports the streams that a program leaves open, while logging still works."""
    for reference in _open_records.valuerefs():
        if record := reference():
            record.abandon()
