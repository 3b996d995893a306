import logging

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


@pytest.fixture
def logged(caplog):
    """Gives a function that returns the requests' log records so far."""
    caplog.set_level(logging.INFO, "rushlight.requests")
    return lambda: [it for it in caplog.records if it.name == "rushlight.requests"]


@pytest.fixture
def exporter(monkeypatch):
    """Collects the spans of one test. A process can set its global provider only once."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter
