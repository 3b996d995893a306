"""Request ids, the access log, and how `rushlight serve` starts and stops."""

import json
import logging
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager

import httpx
import pytest

from platforms import on_posix
from rushlight.server import create_app
from rushlight.testing import fake_model
from servers import events, named_events, serving
from tool_calls import ASK

CHAT = "/v1/chat/completions"
ROUTES = {
    CHAT: {"messages": ASK},
    "/v1/completions": {"prompt": "a"},
    "/completion": {"prompt": "a"},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": ASK, "max_tokens": 90_000},
}
# The command, with a load that waits for a line on stdin, as it might for a download.
GATED = """
import sys
from rushlight import _cli, _model
load = _model.load
_model.load = lambda *arguments: sys.stdin.readline() and load(*arguments)
sys.exit(_cli.main())
"""
UVICORN = """
import socket, sys, uvicorn
from rushlight.server import create_app
listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr)
app = create_app(sys.argv[1], context_length=100_000)
config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=0)
uvicorn.Server(config).run([listener])
"""


def test_the_clients_id_names_the_generation_on_every_route():
    with serving(create_app(model := fake_model(["Hi."] * len(ROUTES)))) as http:
        for path, body in ROUTES.items():
            answer = http.post(path, json=body, headers={"x-request-id": f"mine{path}"})
            assert answer.headers["x-request-id"] == model.requests[-1].options["request_id"]
            assert answer.headers["x-request-id"] == f"mine{path}"
    assert answer.headers["request-id"] == "mine/v1/messages"


def test_errors_have_an_id_and_the_access_log_has_no_text(caplog):
    caplog.set_level(logging.INFO, "rushlight.access")
    with serving(create_app(fake_model(["Hi."]), api_key="key")) as http:
        answers = [http.post(CHAT, json={}, headers={"x-request-id": "a b"})]
        http.headers["x-api-key"] = "key"
        assert [http.get(path).status_code for path in ("/health", "/live")] == [200, 200]
        answers += [
            http.post(f"{CHAT}?secret", json={"messages": ASK, "stream": True}),
            http.post(CHAT, json={"secret": 1}, headers={"x-request-id": "x" * 129}),
            http.get("/v1/responses/secret", headers={"x-request-id": "é".encode()}),
            http.get("/secret", headers={"x-request-id": ""}),
        ]
    ids = [answer.headers["x-request-id"] for answer in answers]
    assert len({it for it in ids if re.fullmatch("req_[0-9a-f]{24}", it)}) == 5
    records = [it for it in caplog.records if it.name == "rushlight.access"]
    assert [it.request_id for it in records] == ids
    assert [(it.route, it.status) for it in records] == [
        *((CHAT, status) for status in (401, 200, 400)),
        ("/v1/responses/{id}", 404),
        ("-", 404),
    ]
    assert not any("secret" in str(vars(it)) for it in records)


@contextmanager
def running(*arguments):
    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stderr=pipe, text=True) as process:
        try:
            while not (address := re.search(r"http://[\d.:]+", line := process.stderr.readline())):
                assert line, "the server ended"
            with httpx.Client(base_url=address[0], timeout=60, trust_env=False) as http:
                yield process, http
        finally:
            process.kill()


@contextmanager
def loading(source, *flags):
    """Gives a server that is held in its load, and the answer to a request that waits for it."""
    with (
        running("-c", GATED, "serve", source, "--port", 0, "--max-requests", 1, *flags) as both,
        ThreadPoolExecutor() as pool,
    ):
        http = both[1]

        def ask():
            return http.post(CHAT, json={"messages": ASK, "max_tokens": 1})

        # One of the two takes the only place and waits, so the other's refusal shows that it does.
        asked = [pool.submit(ask) for _ in range(2)]
        refused = next(as_completed(asked))
        assert refused.result().status_code == 429
        asked.remove(refused)
        yield *both, asked[0]


def test_the_port_answers_during_the_load_and_a_request_waits_for_it(model_file):
    flags = ["--log-level", "info", "--log-format", "json"]
    with loading(model_file, *flags) as (process, http, waiting):
        assert [http.get(path).status_code for path in ("/live", "/health")] == [200, 503]
        print(file=process.stdin, flush=True)
        assert (waiting.result().status_code, http.get("/health").status_code) == (200, 200)
        process.kill()
        lines = [json.loads(line) for line in process.stderr]
    own = [it for it in lines if it.get("request_id") == waiting.result().headers["x-request-id"]]
    assert (own[-1]["logger"], own[-1]["route"], own[-1]["status"]) == (
        "rushlight.access",
        CHAT,
        200,
    )
    assert any(it.get("ready") for it in lines)


def test_a_failed_load_ends_the_process_with_its_message(tmp_path):
    with loading(tmp_path / "absent.gguf") as (process, _, waiting):
        print(file=process.stdin, flush=True)
        assert (waiting.result().status_code, process.wait(60)) == (503, 1)
        last = (log := process.stderr.read()).splitlines()[-1]
    assert re.match("rushlight: error: .*absent.gguf", last)
    assert "Traceback" not in log


@on_posix
def test_a_load_that_is_stuck_does_not_hold_up_a_stop(model_file):
    with loading(model_file) as (process, _, waiting):
        process.terminate()
        assert waiting.result().json()["error"]["code"] == "server_shutdown"
        assert (process.wait(60), process.stderr.read()) == (0, "")


@on_posix
@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("how", ["a drain", "Ctrl-C twice", "uvicorn's drain"])
def test_streams_get_their_error_event_when_the_server_stops(model_file, how, eventually):
    serve = ["-m", "rushlight", "serve", model_file, "--port", 0, "-c", 100_000, "--drain-seconds"]
    commands = {"a drain": [*serve, 0], "Ctrl-C twice": [*serve, 600]}
    endless = {"ignore_eos": True, "max_tokens": 90_000}
    with (
        running(*commands.get(how, ["-c", UVICORN, model_file])) as (process, http),
        ThreadPoolExecutor(len(ROUTES) + 1) as pool,
    ):
        streams = [
            pool.submit(http.post, path, json=body | endless | {"stream": True})
            for path, body in ROUTES.items()
        ]
        whole = pool.submit(http.post, CHAT, json=ROUTES[CHAT] | endless)
        eventually(lambda: "rushlight_running 6.0" in http.get("/metrics").text)
        process.terminate()
        if how == "Ctrl-C twice":
            eventually(lambda: is_closed(http))
            process.send_signal(signal.SIGINT)
        *plain, responses, messages = (it.result() for it in streams)
        assert [events(it)[-1]["error"]["code"] for it in plain] == ["server_shutdown"] * 3
        assert named_events(responses)[-1]["type"] == "response.failed"
        assert named_events(messages)[-1]["error"]["type"] == "api_error"
        assert whole.result().status_code == 503
        assert process.wait(60) == {"a drain": 0, "Ctrl-C twice": 130}.get(how, -signal.SIGTERM)
        assert "Traceback" not in process.stderr.read()


def is_closed(http):
    try:
        return not http.get("/live")
    except httpx.TransportError:
        return True
