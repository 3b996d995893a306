"""The server's own routes, its limits, and its life as a process."""

import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

import tiny
from platforms import on_posix
from rushlight import Model
from rushlight._cli import main
from rushlight.server import Limits, create_app
from servers import events, serving

CHAT, ASK = "/v1/chat/completions", [{"role": "user", "content": "Well?"}]
LIMITS = Limits(body_bytes=20_000, grammar_bytes=2000, choices=4)


@pytest.fixture(scope="module")
def model(model_file):
    with Model.load(model_file) as model:
        yield model


@pytest.fixture(scope="module")
def http(model):
    with serving(create_app(model, limits=LIMITS)) as http:
        yield http


def error_of(response):
    error = response.json()["error"]
    assert error.keys() >= {"message", "type", "param", "code"}
    return response.status_code, error["message"]


def test_llama_cpps_routes(http, model):
    reply = model.generate(
        "ab", seed=1, max_tokens=9, ignore_eos=True, top_k=0, logit_bias={7: -1e30}
    )
    body = {"prompt": "ab", "seed": 1, "n_predict": 9, "ignore_eos": True, "top_k": -1}
    body |= {"logit_bias": [[7, False]], "mirostat": 0, "grammar": "", "n_probs": 2}
    answer = http.post("/completion", json=body | {"cache_prompt": False}).json()
    assert (answer["content"], answer["stop_type"], answer["tokens_cached"]) == (
        reply.text,
        "limit",
        0,
    )
    assert [it["id"] for it in answer["completion_probabilities"]] == reply.tokens
    assert (answer["timings"]["prompt_n"], answer["timings"]["predicted_n"]) == (2, 9)
    *parts, last = events(http.post("/completion", json=body | {"stream": True}))
    assert ("".join(part["content"] for part in parts), last["stop"]) == (reply.text, True)
    schema = {"json_schema": {"const": True}}
    for constraint in ({"grammar": 'root ::= "true"'}, schema, schema | {"property_order": "any"}):
        answer = http.post("/completion", json={"prompt": [5], **constraint}).json()
        assert (answer["content"], answer["stop_type"]) == ("true", "eos")

    text = "é<|im_end|>"
    plain, special = (
        http.post("/tokenize", json={"content": text, "parse_special": on}).json()["tokens"]
        for on in (None, True)
    )
    assert (plain, special) == (model.tokenize(text), model.tokenize(text, special=True))
    assert http.post("/detokenize", json={"tokens": special}).json() == {"content": text}
    pieces = http.post("/tokenize", json={"content": "éa", "with_pieces": True}).json()["tokens"]
    assert [it["piece"] for it in pieces] == [[0xC3], [0xA9], "a"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"messages": None}, "messages is missing"),
        ({"messages": [5, 6]}, "list of one or more objects"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"temperature": "hot"}, "temperature must be a number"),
        ({"temperature": -1}, "temperature is -1"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"n": 5}, "at most 4"),
        ({"n": 2, "seed": "x"}, "seed"),
        ({"stop": list(map(str, range(65)))}, "at most 64"),
        ({"logit_bias": {"999": 1}}, "out of range"),
        ({"logit_bias": [["a", 1]]}, "logit_bias"),
        ({"top_logprobs": 3}, "needs logprobs"),
        ({"store": True}, "'store' is not supported, other than as false"),
        ({"snapshot": "/etc/passwd"}, "'snapshot' is not supported"),
        ({"stream_options": {"x": 1}}, "stream_options.x"),
        ({"grammar": "root ::= ("}, "line 1, column 10"),
        ({"grammar": "#" * 2001}, "limit of 2000"),
        ({"tools": [{"x": "y" * 2001}]}, "limit of 2000"),
        ({"json_schema": {"$ref": "http://127.0.0.1/schema"}}, r"at #/\$ref"),
        ({"json_schema": "schema.json"}, "line 1"),
        ({"json_schema": True, "grammar": 'root ::= "a"'}, "only one"),
        ({"response_format": {"type": "xml"}}, "must be one of"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ({"tool_choice": "required"}, "no tools"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_parameter_is_a_400_before_any_stream(http, change, cause):
    body = json.dumps({"messages": ASK, "stream": True} | change)
    status, message = error_of(http.post(CHAT, content=body))
    assert status == 400
    assert re.search(cause, message)


def test_a_bad_body_or_route_has_the_same_shape(http):
    for body in [b"", b"[]", b"{", b"\xff", b'{"seed": NaN}', b"[" * 9000]:
        assert error_of(http.post(CHAT, content=body))[0] == 400
    assert error_of(http.post(CHAT, content=b" " * 20_001))[0] == 413
    assert error_of(http.post(CHAT, content=(b" " * 9000 for _ in range(3))))[0] == 413
    assert (
        error_of(http.post(CHAT, content=b"{}", headers={"origin": "http://localhost"}))[0] == 415
    )
    assert [error_of(http.get(path))[0] for path in (CHAT, "/playground/../_app.py")] == [405, 404]


def test_metrics_count_answers_and_tokens(model_file):
    with serving(create_app(model_file)) as http:
        http.post(CHAT, json={"messages": ASK, "max_tokens": 5, "ignore_eos": True, "n": 2})
        http.post(CHAT, json={})
        families = text_string_to_metric_families(http.get("/metrics").text)
    samples = {(it.name, it.labels.get("status")): it.value for f in families for it in f.samples}
    assert samples["rushlight_generated_tokens_total", None] == 10
    assert samples["rushlight_time_to_first_token_seconds_count", None] == 2
    assert [samples["rushlight_http_requests_total", status] for status in ("200", "400")] == [1, 1]


def test_a_mounted_app_loads_at_its_first_request_and_wants_its_key(model_file):
    outer = FastAPI()
    outer.mount("/llm", create_app(model_file, api_key="sésame", context_length=64))
    outer.mount("/absent", create_app("./absent.gguf"))
    with serving(outer) as http:
        for key in ("", "Bearer", "Bearer sesame", "Basic sésame"):
            for path in ("/llm/v1/models", "/llm/metrics"):
                assert error_of(http.get(path, headers={"authorization": key.encode()}))[0] == 401
        cards = http.get("/llm/v1/models", headers={"authorization": "Bearer sésame".encode()})
        assert [(it["id"], it["max_model_len"]) for it in cards.json()["data"]] == [("tiny", 64)]
        assert http.get("/llm/health").json() == {"status": "ok"}
        assert "<title>Rushlight" in http.get("/llm/").text
        assert error_of(http.get("/absent/health")) == (
            503,
            "the model can't be loaded; the log has the cause",
        )
    with pytest.raises(ValueError, match="api_key is empty"):
        create_app(model_file, api_key="")


def test_each_request_starts_from_the_snapshot_that_fits_it(model, model_file, tmp_path):
    systems = [[{"role": "system", "content": word * 50}] for word in "ab"]
    snapshots = [model.prefill(system) for system in systems]
    snapshots[1].save(tmp_path / "b")
    with serving(create_app(model_file, snapshots=[snapshots[0], tmp_path / "b"])) as http:
        for system, snapshot in zip(systems, snapshots, strict=True):
            usage = http.post(CHAT, json={"messages": system + ASK, "max_tokens": 1}).json()[
                "usage"
            ]
            assert usage["prompt_tokens_details"]["cached_tokens"] == len(snapshot.tokens)


@contextmanager
def hanging(http, **more):
    """A request whose prompt takes far longer than a test waits, until its client leaves."""
    body = json.dumps({"prompt": [5] * 400_000, **more})
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        yield


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("queue", "limits"), [(0, Limits()), (9, Limits(requests=1))])
def test_a_full_server_says_429_until_a_client_leaves(
    model_file, eventually, stream, queue, limits
):
    options = {
        "context_length": 500_000,
        "batch_tokens": 16,
        "max_concurrency": 1,
        "max_queue": queue,
    }
    with (
        Model.load(model_file, **options) as model,
        serving(create_app(model, limits=limits)) as http,
    ):
        with hanging(http, stream=stream):
            eventually(lambda: model.stats().running)
            refused = http.post(CHAT, json={"messages": ASK, "stream": True})
            assert (error_of(refused)[0], refused.headers["retry-after"]) == (429, "1")
            assert http.get("/health").status_code == 200
        eventually(lambda: not model.stats().running)
        eventually(lambda: http.post(CHAT, json={"messages": ASK, "max_tokens": 1}).is_success)


@on_posix
def test_the_command_binds_to_loopback_drains_and_logs_no_prompt(model_file):
    command = [sys.executable, "-m", "rushlight", "serve", str(model_file), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = next(line for line in server.stderr if "serving" in line)
            address = re.search(r"http://127\.0\.0\.1:\d+", ready)[0]
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as http:
                assert error_of(http.get("/health", headers={"host": "rebound.example"}))[0] == 403
                body = {"prompt": "secret", "n_predict": 2000, "ignore_eos": True, "stream": True}
                with http.stream("POST", "/completion?secret", json=body) as response:
                    server.send_signal(signal.SIGTERM)
                    response.read()
            assert events(response)[-1]["tokens_predicted"] == 2000
            assert (server.wait(60), server.stderr.read()) == (0, "")
        finally:
            server.kill()


def test_the_command_names_what_keeps_it_from_starting(model_file, tmp_path, capsys):
    with Model.load(tiny.Tiny(seed=1).write_gguf(tmp_path / "other.gguf")) as other:
        other.prefill("a").save(tmp_path / "snapshot")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in [
            (["--port", taken.getsockname()[1]], "can't listen"),
            (["--port", 0, "--snapshot", tmp_path / "snapshot"], "other weights"),
            (["--port", 0, "--api-key", ""], "api_key is empty"),
            (["--max-choices", 0], "choices is 0"),
        ]:
            assert main(["serve", str(model_file), *map(str, flags)]) == 1
            assert cause in capsys.readouterr().err
