"""OpenTelemetry spans, by the semantic conventions for generative AI."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextvars import Context
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from .. import _core
from .summary import RequestSummary

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer, TracerProvider

# Stop strings are left out, because they are the caller's text.
_REQUEST_SETTINGS = (
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
    "seed",
)


def start_span(operation: str, model: str, caller: Context) -> Span | None:
    """Starts a span under the span of `caller`, or under the current one if it has none."""
    # A program that traces has imported the API, and any other shouldn't pay for that import.
    if sys.modules.get("opentelemetry.trace") is None:
        return None
    from opentelemetry import context, trace

    parent = caller.copy().run(context.get_current)
    has_span = trace.get_current_span(parent).get_span_context().is_valid
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "rushlight",
        "gen_ai.request.model": model,
    }
    # The conventions allow the kind INTERNAL for a model in the caller's own process.
    return _tracer(trace.get_tracer_provider()).start_span(
        f"{operation} {model}", parent if has_span else None, trace.SpanKind.INTERNAL, attributes
    )


def end_span(
    span: Span, operation: str, summary: RequestSummary, more: Mapping[str, object]
) -> None:
    """Describes the request on its span, with `more` attributes of its own, and ends the span."""
    if span.is_recording():
        from opentelemetry.trace import StatusCode

        attributes = {"gen_ai.operation.name": operation, **more, **_of_summary(summary)}
        # A caller who leaves is no fault of the service.
        if summary.outcome not in ("finished", "cancelled"):
            attributes["error.type"] = summary.error_type or "_OTHER"
            span.set_status(StatusCode.ERROR)
        present: dict[str, Any] = {name: it for name, it in attributes.items() if it is not None}
        span.update_name(f"{operation} {summary.model}")
        span.set_attributes(present)
    span.end()


def request_attributes(options: Mapping[str, Any]) -> dict[str, object]:
    """Returns the attributes for a generation's resolved options."""
    attributes = {f"gen_ai.request.{name}": options[name] for name in _REQUEST_SETTINGS}
    # An attribute's integer is signed. The sampler takes a seed modulo 2**64, so it is the same.
    attributes["gen_ai.request.seed"] = (options["seed"] + 2**63) % 2**64 - 2**63
    attributes["gen_ai.output.type"] = None if options["response_format"] is None else "json"
    return attributes


def _of_summary(summary: RequestSummary) -> dict[str, object]:
    usage, timings = summary.usage, summary.timings
    attributes: dict[str, object] = {
        "gen_ai.response.id": summary.request_id,
        "gen_ai.response.model": summary.model,
        "gen_ai.response.finish_reasons": summary.finish_reason and [summary.finish_reason],
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "rushlight.outcome": summary.outcome,
        "rushlight.queued_seconds": timings.queued,
        "rushlight.prefill_seconds": timings.prefill,
    }
    if summary.operation != "generate":
        return attributes
    return attributes | {
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "rushlight.decode_seconds": timings.decode,
    }


@lru_cache(maxsize=1)
def _tracer(provider: TracerProvider) -> Tracer:
    return provider.get_tracer("rushlight", _core.VERSION)
