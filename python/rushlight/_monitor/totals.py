"""Counts and latency histograms of the requests that a model has had."""

import os
import threading
import time
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from .summary import OUTCOMES, Outcome, RequestSummary

BUCKET_SECONDS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, float("inf"))


@dataclass(slots=True)
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * len(BUCKET_SECONDS))
    """The observations in each of `BUCKET_SECONDS`, without those of the buckets below it."""
    seconds: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.seconds += seconds

    def copy(self) -> "Histogram":
        return Histogram(self.counts.copy(), self.seconds)


class RequestTotals:
    """The totals of one loaded model. Each counter's key is an operation and an outcome."""

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self.process = os.getpid()
        self.created = time.time()
        # The garbage collector may end a dropped stream on a thread that holds this lock.
        self.lock = threading.RLock()
        self.requests = Counter[tuple[str, Outcome]]({("generate", it): 0 for it in OUTCOMES})
        self.prompt_tokens = self.requests.copy()
        self.completion_tokens = self.requests.copy()
        self.time_to_first_token = Histogram()
        self.generation_time = Histogram()

    def add(self, summary: RequestSummary) -> None:
        key, timings = (summary.operation, summary.outcome), summary.timings
        is_whole_reply = key == ("generate", "finished")
        with self.lock:
            self.requests[key] += 1
            self.prompt_tokens[key] += summary.usage.prompt_tokens
            self.completion_tokens[key] += summary.usage.completion_tokens
            if is_whole_reply or summary.usage.completion_tokens:
                self.time_to_first_token.observe(timings.queued + timings.prefill)
            if is_whole_reply:
                self.generation_time.observe(timings.total)

    def outcomes(self) -> dict[str, int]:
        """Returns the number of requests with each outcome, whatever their operation."""
        counts: dict[str, int] = dict.fromkeys(OUTCOMES, 0)
        for (_, outcome), count in self.requests.copy().items():
            counts[outcome] += count
        return counts
