"""Spans follow OpenTelemetry's conventions, and metrics need no server."""

import asyncio

import pytest
from opentelemetry import trace
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from rushlight.metrics import Collector
from rushlight.testing import fake_async_model, fake_model

CHAT = [{"role": "user", "content": "Hi"}]


def span_named(name):
    return trace.get_tracer_provider().get_tracer("test").start_as_current_span(name)


def parents(exporter):
    """Maps the id of each request to the name of its span's parent."""
    spans = exporter.get_finished_spans()
    names = {it.context.span_id: it.name for it in spans}
    return {
        it.attributes["gen_ai.response.id"]: it.parent and names[it.parent.span_id]
        for it in spans
        if it.attributes
    }


def test_spans_have_the_names_and_attributes_of_the_conventions(exporter):
    with fake_model([{}, "Hello."]) as model:
        options = {"max_tokens": 9, "temperature": 0.5, "seed": 2**64 - 1, "request_id": "a"}
        reply = model.generate(iter(CHAT), response_format={"type": "object"}, **options)
        list(model.stream("Hi"))
        model.embed("Hi")
        model.classify(CHAT, ["yes", "no"])
    spans = exporter.get_finished_spans()
    operations = ["chat", "text_completion", "embeddings", "classify"]
    assert [it.name for it in spans] == [f"{it} fake" for it in operations]
    assert [it.attributes["gen_ai.operation.name"] for it in spans] == operations
    assert set(operations[:3]) < {it.value for it in gen_ai_attributes.GenAiOperationNameValues}
    known = {it for it in vars(gen_ai_attributes).values() if isinstance(it, str)}
    assert {it for span in spans for it in span.attributes if "rushlight." not in it} <= known
    expected = {
        "gen_ai.provider.name": "rushlight",
        "gen_ai.request.model": "fake",
        "gen_ai.request.max_tokens": 9,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.seed": -1,
        "gen_ai.output.type": "json",
        "gen_ai.response.id": "a",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": reply.usage.prompt_tokens,
        "gen_ai.usage.output_tokens": 2,
    }
    assert {name: spans[0].attributes[name] for name in expected} == expected
    assert [it.attributes.get("gen_ai.request.stream") for it in spans[:2]] == [None, True]


def test_an_error_is_marked_on_the_span(exporter):
    with fake_model() as model, pytest.raises(ValueError, match="top_p"):
        model.generate(CHAT, top_p=7)
    [span] = exporter.get_finished_spans()
    assert (span.name, span.attributes["error.type"]) == ("chat fake", "ValueError")
    assert not span.status.is_ok


def test_a_span_is_under_its_callers_and_never_becomes_current(exporter):
    with fake_model() as model:
        early = model.stream("Hi", request_id="made outside")
        with span_named("handler") as handler:
            model.generate("Hi", request_id="generate")
            model.embed("Hi", request_id="embed")
            late = model.stream("Hi", request_id="read outside")
            assert all(trace.get_current_span() is handler for _ in early)
        with span_named("response"):
            list(late)
        model.generate("Hi", request_id="alone")
    inside = ["made outside", "generate", "embed", "read outside"]
    assert parents(exporter) == dict.fromkeys(inside, "handler") | {"alone": None}


def test_concurrent_tasks_keep_their_own_parents(exporter):
    async def handler(model, name):
        with span_named(name):
            await model.generate(CHAT, request_id=f"{name} generate")
            await model.classify(CHAT, ["yes", "no"], request_id=f"{name} classify")
            [it async for it in model.stream(CHAT, request_id=f"{name} stream")]

    async def main(model):
        await asyncio.gather(*(handler(model, name) for name in "abc"))

    with fake_async_model() as model:
        asyncio.run(main(model))
    calls = ("generate", "classify", "stream")
    assert parents(exporter) == {f"{name} {call}": name for name in "abc" for call in calls}


def test_the_collector_counts_outcomes_and_agrees_with_prometheus_own_histogram():
    registry, reference = CollectorRegistry(), CollectorRegistry()
    buckets = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
    histogram = Histogram("rushlight_generation_seconds", "", buckets=buckets, registry=reference)
    with fake_model(["a", "b" * 20, "c" * 500], delay=0.001) as model:
        registry.register(Collector(model))
        for _ in range(2):
            histogram.observe(model.generate("Hi").timings.total)
        with model.stream("Hello") as stream:
            next(stream)
    # A scrape may come after the model has been closed.
    value = registry.get_sample_value
    for name, labels, expected, *_ in next(iter(reference.collect())).samples:
        assert value(name, labels) == pytest.approx(expected, abs=600 * ("created" in name))
    cancelled = {"operation": "generate", "outcome": "cancelled"}
    assert value("rushlight_requests_total", cancelled) == 1
    assert value("rushlight_requests_total", cancelled | {"outcome": "failed"}) == 0
    assert value("rushlight_request_prompt_tokens_total", cancelled) == 5
    generated = value("rushlight_request_completion_tokens_total", cancelled)
    assert generated == stream.usage.completion_tokens > 0
    assert value("rushlight_time_to_first_token_seconds_count") == 3


def test_several_models_are_told_apart_by_a_label():
    registry = CollectorRegistry()
    with fake_model(["abc"]) as chat, fake_model() as other:
        registry.register(Collector({"chat": chat, "other": other}))
        chat.generate("Hi")
        families = text_string_to_metric_families(generate_latest(registry).decode())
    [family] = [it for it in families if it.name == "rushlight_generated_tokens"]
    assert {it.labels["model"]: it.value for it in family.samples} == {"chat": 3, "other": 0}
    with pytest.raises(TypeError, match="loaded model, not str"):
        Collector("model.gguf")
