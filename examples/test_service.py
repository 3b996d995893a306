"""Tests examples/service.py on loopback with a fake model, so nothing is downloaded.

pip install fastapi uvicorn prometheus-client opentelemetry-sdk httpx pytest
pytest examples/test_service.py
"""

import asyncio
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import uvicorn
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import service
from rushlight import AsyncModel, ModelLoadError, OverloadedError
from rushlight.testing import fake_async_model

HELP = {"text": "Help!"}
REFUND = {"topic": "refund", "urgent": True}

exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)


@pytest.fixture
def loading(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Future[AsyncModel]:
    """The app's load, which ends when a test gives it a model."""
    future = Future[AsyncModel]()
    monkeypatch.setattr(service, "load_model", lambda: asyncio.wrap_future(future))
    monkeypatch.setenv("SNAPSHOT", str(tmp_path / "system.snapshot"))
    return future


@pytest.fixture
def client(loading: Future[AsyncModel]) -> Iterator[httpx.Client]:
    """Runs the app on a real socket, because FastAPI's `TestClient` can't disconnect."""
    exporter.clear()
    server = uvicorn.Server(uvicorn.Config(service.app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, headers = f"http://127.0.0.1:{listener.getsockname()[1]}", {"x-customer": "ada"}
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as http:
            yield http
        server.should_exit = True
        thread.join()


@contextmanager
def unfinished(client: httpx.Client, path: str, body: object) -> Iterator[None]:
    """Sends a request, and hangs up at the end of the block without reading the response."""
    text = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nhost: desk\r\nx-customer: ada\r\ncontent-length: {len(text)}"
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(f"{head}\r\ncontent-type: application/json\r\n\r\n{text}".encode())
        yield


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_chat_is_streamed_logged_traced_and_billed(
    loading: Future[AsyncModel], client: httpx.Client, caplog: pytest.LogCaptureFixture
) -> None:
    loading.set_result(model := fake_async_model(["We open at nine."]))
    history = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    response = client.post("/answer", json={"text": "When?", "history": history})
    assert response.text == "We open at nine."
    chat = [service.SYSTEM, *history, {"role": "user", "content": "When?"}]
    assert model.requests[0].prompt == chat

    assert f"request_id={response.headers['x-request-id']} " in caplog.text
    assert "When?" not in caplog.text
    spans = {span.name: span for span in exporter.get_finished_spans()}
    assert spans["chat fake"].parent == spans["answer"].context
    assert client.get("/bill").json() == {"tokens": len(model.tokenize(chat)) + len(response.text)}
    assert client.get("/bill", headers={"x-customer": "bob"}).json() == {"tokens": 0}
    counted = 'rushlight_requests_total{operation="generate",outcome="finished"} 1.0'
    assert counted in client.get("/metrics").text


@pytest.mark.parametrize("path", ["/answer", "/ticket", "/tickets"])
def test_a_client_that_leaves_stops_the_work_and_pays_for_what_was_done(
    loading: Future[AsyncModel], client: httpx.Client, path: str
) -> None:
    # The whole reply would take over ten seconds.
    loading.set_result(model := fake_async_model([REFUND], delay=0.3))
    with unfinished(client, path, [HELP] if path == "/tickets" else HELP):
        wait_until(lambda: model.stats().generated_tokens)
    wait_until(lambda: client.get("/bill").json()["tokens"] and not model.stats().running)

    assert (model.stats().cancelled, model.stats().finished) == (1, 0)
    [used] = [it.attributes for it in exporter.get_finished_spans() if it.name == "chat fake"]
    generated = client.get("/bill").json()["tokens"] - len(model.tokenize(model.requests[0].prompt))
    assert used is not None
    assert used["gen_ai.usage.output_tokens"] == generated
    assert 0 < generated < len(json.dumps(REFUND))


def test_a_chat_overtakes_a_backlog_that_is_larger_than_the_queue(
    loading: Future[AsyncModel], client: httpx.Client
) -> None:
    loading.set_result(model := fake_async_model(delay=0.005, max_concurrency=2, max_queue=1))
    with unfinished(client, "/tickets", [HELP] * 2000):
        wait_until(lambda: model.stats().finished > 3)
        assert client.post("/answer", json=HELP).text
        assert (model.stats().overloaded, model.stats().finished < 2000) == (0, True)


def test_a_backlog_is_filed_in_order_past_a_row_that_fails(
    loading: Future[AsyncModel], client: httpx.Client
) -> None:
    other = {"topic": "other", "urgent": False}
    loading.set_result(fake_async_model([REFUND, other], context_length=512))
    backlog = [HELP, {"text": "x" * 1000}, HELP]
    assert client.post("/tickets", json=backlog).json() == [REFUND, None, other]


def test_any_ticket_that_the_model_may_write_is_handled(
    loading: Future[AsyncModel], client: httpx.Client
) -> None:
    loading.set_result(fake_async_model(seed=3))
    tickets = [client.post("/ticket", json=HELP).json() for _ in range(20)]
    assert {it["topic"] for it in tickets} == {"order", "refund", "other"}


def test_errors_become_statuses(
    loading: Future[AsyncModel], client: httpx.Client, monkeypatch: pytest.MonkeyPatch
) -> None:
    replies = [OverloadedError("the queue is full"), REFUND]
    loading.set_result(fake_async_model(replies, context_length=512))
    assert client.post("/ticket", json=HELP).status_code == 429
    assert client.post("/answer", json={"text": "x" * 1000}).status_code == 400
    monkeypatch.setattr(service, "TIMEOUT", 0)
    assert client.post("/ticket", json=HELP).status_code == 504


def test_a_history_that_the_chat_template_refuses_is_the_clients_error(
    loading: Future[AsyncModel], client: httpx.Client
) -> None:
    loading.set_result(fake_async_model([ValueError("roles must alternate")]))
    response = client.post("/answer", json=HELP)
    assert (response.status_code, response.json()) == (400, {"detail": "roles must alternate"})


def test_it_is_live_while_the_model_loads_and_a_request_waits(
    loading: Future[AsyncModel], client: httpx.Client
) -> None:
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(client.post, "/ticket", json=HELP)
        statuses = [client.get(path).status_code for path in ("/live", "/health")]
        loading.set_result(fake_async_model([REFUND]))
        assert early.result().json() == REFUND
    assert statuses == [200, 503]
    assert client.get("/health").status_code == 200


def test_a_failed_load_fails_the_liveness_probe(
    loading: Future[AsyncModel], client: httpx.Client
) -> None:
    loading.set_exception(ModelLoadError("no such model"))
    assert client.post("/ticket", json=HELP).status_code == 503
    assert client.get("/live").status_code == 503
