"""`CancelOnDisconnect` in a FastAPI app, with clients that really leave."""

import asyncio
import hashlib
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from fastapi import BackgroundTasks, FastAPI, Request
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

from rushlight.asgi import CancelOnDisconnect
from rushlight.testing import fake_async_model
from servers import serving


async def passing(request, call_next):
    return await call_next(request)


@pytest.fixture(params=["alone", "inside other middleware", "outside of it"])
def service(request, caplog):
    app, seen = FastAPI(), []
    model = fake_async_model(["word " * 400] * 2, delay=0.1)
    app.state.has_left = False

    @app.post("/answer")
    async def answer(question: dict):
        try:
            return (await model.generate(question["text"])).text
        except asyncio.CancelledError:
            seen.append("cancelled")
            raise

    @app.post("/digest")
    async def digest(request: Request):
        seen.append("reading")
        try:
            return hashlib.sha256(await request.body()).hexdigest()
        finally:
            seen.append("done")

    @app.post("/stream")
    async def stream():
        chunks = (chunk.text async for chunk in model.stream("Hi"))
        return StreamingResponse(chunks, background=BackgroundTask(seen.append, "billed"))

    @app.post("/later")
    async def later(tasks: BackgroundTasks):
        async def work():
            while not app.state.has_left:  # noqa: ASYNC110
                await asyncio.sleep(0.002)
            seen.append("worked")

        tasks.add_task(work)

    @app.post("/late")
    async def late():
        raise TimeoutError("the handler's own")

    app.add_exception_handler(TimeoutError, lambda *_: StreamingResponse([], 504))
    if request.param == "outside of it":
        app.middleware("http")(passing)
    app.add_middleware(CancelOnDisconnect)
    if request.param == "inside other middleware":
        app.middleware("http")(passing)
    with model_closed(model), serving(app) as client:
        yield app, client, model, seen
    assert [it.getMessage() for it in caplog.get_records("call") if it.levelname == "ERROR"] == []


@contextmanager
def model_closed(model):
    yield
    asyncio.run(model.aclose())


def posting(client, path, body=b"", length=None):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    connection.sendall(f"{head}content-length: {length or len(body)}\r\n\r\n".encode() + body)
    return connection


def test_a_handler_and_its_generation_stop(service, eventually):
    _, client, model, seen = service
    with posting(client, "/answer", b'{"text": "Hi"}'):
        eventually(lambda: model.stats().running == 1)
    eventually(lambda: seen == ["cancelled"] and model.stats().running == 0)
    assert model.stats().generated_tokens < 400


def test_bodies_errors_and_background_tasks_work_as_before(service, eventually):
    app, client, model, seen = service
    body = bytes(range(256)) * 20_000
    assert client.post("/digest", content=body).json() == hashlib.sha256(body).hexdigest()
    assert client.post("/late").status_code == 504
    seen.clear()
    assert client.post("/later", headers={"connection": "close"}).status_code == 200
    with posting(client, "/digest", b"half", length=8):
        eventually(lambda: seen == ["reading"])
    eventually(lambda: seen == ["reading", "done"])
    app.state.has_left = True
    eventually(lambda: "worked" in seen)
    with posting(client, "/stream") as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: model.stats().running == 1)
    eventually(lambda: "billed" in seen and model.stats().running == 0)


def test_a_plain_app_is_cancelled_in_its_response_and_no_body_is_read_far_ahead():
    async def main():
        started, reads, sent = asyncio.Event(), [], []

        async def streaming(scope, receive, send):
            await send({"type": "http.response.start", "status": 200})
            started.set()
            await asyncio.Event().wait()

        async def leaving():
            await started.wait()
            return {"type": "http.disconnect"}

        async def idle(scope, receive, send):
            for _ in range(100):
                await asyncio.sleep(0)

        async def endless():
            reads.append(1)
            return {"type": "http.request", "body": bytes(1 << 18), "more_body": True}

        async def send(message):
            sent.append(message["status"])

        await CancelOnDisconnect(streaming)({"type": "http"}, leaving, send)
        await CancelOnDisconnect(idle)({"type": "http"}, endless, send)
        expecting = {"type": "http", "headers": [(b"expect", b"100-continue")]}
        await CancelOnDisconnect(idle)(expecting, endless, send)
        return sent, len(reads)

    assert asyncio.run(main()) == ([200], 4)


def test_it_needs_no_extra():
    code = "import sys; sys.modules['starlette'] = None; import rushlight.asgi"
    subprocess.run([sys.executable, "-c", code], check=True)
