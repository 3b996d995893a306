"""What test_ray.py runs, given a model file."""

import io
import json
import os
import shutil
import socket
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path

import httpx
import psutil
import ray
from pydantic import BaseModel
from ray import serve

from encoders import RERANKERS
from manual import blocks
from rushlight import ContextLengthError, Model
from rushlight.ray import classify, deployment, extract
from rushlight.ray._routing import prefix, prefix_of_body
from servers import events
from tool_calls import ASK

SYSTEM = {"role": "system", "content": "Be brief. " * 9}
SEEDED = {"seed": 4, "max_tokens": 12}
CHATS = [[{"role": "user", "content": f"{n} Well?"}] for n in range(24)]


class Verdict(BaseModel):
    guilty: bool
    model_config = {"extra": "forbid"}


def keep_to_loopback():
    """Each Serve replica opens a gRPC port on every interface, and no setting changes that."""
    from ray._common import tls_utils

    def add_port(server, address):
        return server.add_insecure_port(address.replace("[::]", "127.0.0.1"))

    for module in (tls_utils, sys.modules.get("ray.serve._private.replica", tls_utils)):
        module.add_port_to_grpc_server = add_port


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)


def check_prefixes():
    first = {"role": "user", "content": "a" * 300}
    parts = {"role": "user", "content": [{"type": "text", "text": "a" * 299}]}
    assert prefix([first]) == prefix([first, first]) == prefix([parts]) == prefix(["a" * 256])
    assert prefix([[1] * 64]) == prefix([1] * 99) != prefix([2] * 99)
    assert [prefix_of_body(body) for body in (b'{"prompt": "a"}', b"{", b"7")] == ["a", None, None]
    billing = {"text": "x-anthropic-billing-header: 1"}
    for body in (
        {"system": [billing, {"text": "a" * 256}], "messages": ASK},
        {"system": [billing], "messages": [first]},
        {"system": "", "messages": [first]},
        {"instructions": "", "input": [first]},
        {"input_prefix": "a" * 256, "prompt": ""},
    ):
        assert prefix_of_body(json.dumps(body).encode()) == prefix([first])


def check_listeners():
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            for it in process.net_connections():
                assert it.status != "LISTEN" or it.laddr.ip.endswith("127.0.0.1"), (process, it)


def run_example(call):
    """What the manual's example with this call prints."""
    [code] = [it.values[0] for it in blocks("python") if f"{call}(" in it.values[0]]
    with redirect_stdout(io.StringIO()) as printed:
        exec(code, {})
    return printed.getvalue()


def check_serving(path, model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    (snapshot := model.prefill([SYSTEM])).save("system.snapshot")
    greeting = model.generate([{"role": "user", "content": "Hello"}], seed=1).text
    assert run_example("deployment").startswith(greeting + "\n")
    serve.delete("default")

    handle = serve.run(deployment(path, replicas=2, snapshot=snapshot, context_length=500_000))
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    check_listeners()
    ask = {"input": "Hello", "max_output_tokens": 2}
    response = http.post("/v1/responses", json=ask).json()
    refusal = http.post("/v1/responses", json=ask | {"previous_response_id": response["id"]}).json()
    assert (response["store"], refusal["error"]["param"]) == (False, "previous_response_id")
    message = http.post("/v1/messages", json={"messages": ASK, "max_tokens": 2}).json()
    assert message["type"] == "message"
    named = http.post("/v1/messages", json={}, headers={"x-request-id": "mine"}).headers
    assert (named["x-request-id"], named["request-id"]) == ("mine", "mine")
    assert http.get("/live").headers["x-request-id"]

    def answer_all():
        replies = [handle.generate.remote(chat, **SEEDED).result() for chat in CHATS]
        assert replies == [model.generate(chat, **SEEDED) for chat in CHATS]
        return [reply.usage.prompt_tokens - reply.usage.cached_tokens for reply in replies]

    # Both replicas answer, and a prompt goes back to the one that has it.
    assert min(answer_all()) > 1
    assert all(0 < handle.stats.remote(chat).result().prompts - 1 < len(CHATS) for chat in CHATS)
    assert set(answer_all()) == {1}

    chat, reply = [SYSTEM, *CHATS[0]], model.generate([SYSTEM, *CHATS[0]], **SEEDED)
    body = {"messages": chat, "stream": True, "stream_options": {"include_usage": True}, **SEEDED}
    *chunks, usage, _ = events(http.post("/v1/chat/completions", json=body))
    assert "".join(it["choices"][0]["delta"].get("content", "") for it in chunks) == reply.text
    assert usage["usage"]["prompt_tokens_details"]["cached_tokens"] == len(snapshot.tokens)
    assert isinstance(
        handle.generate.remote(chat, response_format=Verdict).result().parsed, Verdict
    )
    assert http.get("/health").json() == {"status": "ok"}
    streaming = handle.options(stream=True).stream
    assert "".join(chunk.text for chunk in streaming.remote(chat, **SEEDED)) == reply.text
    assert http.post("/v1/chat/completions", json={}).json()["error"]["param"] == "messages"
    try:
        handle.generate.remote([5] * 500_000).result()
    except ContextLengthError:
        pass
    else:
        raise AssertionError("the prompt was too long")

    endless = [5] * 400_000

    def running():
        return handle.stats.remote(endless).result().running

    answers = streaming.remote(endless)
    eventually(running)
    answers.cancel()
    eventually(lambda: not running())
    with http.stream("POST", "/v1/completions", json={"prompt": endless, "stream": True}):
        eventually(running)
    eventually(lambda: not running())

    names = ray.util.list_named_actors(all_namespaces=True)
    ray.kill(ray.get_actor(**next(it for it in names if "#Replica#" in it["name"])))
    answer_all()
    check_listeners()
    serve.delete("default")
    check_reranking(http)
    serve.shutdown()


def check_reranking(http):
    folder, documents = (
        RERANKERS["bert reranker"]().write_folder(Path("reranker").resolve()),
        ["a", "the fox"],
    )
    serve.run(deployment(folder))
    results = http.post("/v1/rerank", json={"query": "fox", "documents": documents}).json()[
        "results"
    ]
    with Model.load(folder) as model:
        expected = [(it.index, it.score) for it in model.rerank("fox", documents)]
    assert [(it["index"], it["relevance_score"]) for it in results] == expected


def check_extraction(path, model):
    texts = ["one", None, "x" * 3000, "two"]
    dataset = ray.data.from_items(
        [{"n": n, "text": t} for n, t in enumerate(texts)], override_num_blocks=1
    )
    dataset = extract(dataset, path, response_format=Verdict, instructions="Hm.")
    rows = classify(dataset, path, labels=["a", "b"], instructions="Hm.").take_all()
    rows.sort(key=lambda row: row["n"])
    for row in (rows[0], rows[3]):
        ask = [{"role": "user", "content": f"Hm.\n\n{row['text']}"}]
        expected = model.generate(ask, response_format=Verdict, temperature=0).parsed
        assert (Verdict.model_validate_json(row["extracted"]), row["extracted_error"]) == (
            expected,
            None,
        )
        answer = model.classify(ask, ["a", "b"])
        assert (row["label"], row["label_probabilities"]) == (answer.label, answer.probabilities)
    assert (rows[2]["label"], "context" in rows[2]["label_error"]) == (None, True)
    assert (rows[1]["extracted"], rows[2]["extracted"]) == (None, None)
    assert "must be a str" in rows[1]["extracted_error"]
    assert "context" in rows[2]["extracted_error"]
    assert run_example("extract").count('"stars"') == 2


if __name__ == "__main__":
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    check_prefixes()
    shutil.copy(sys.argv[1], "model.gguf")
    ray.init(
        "local",
        num_cpus=3,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=200 << 20,
        runtime_env={"worker_process_setup_hook": keep_to_loopback},
    )
    with Model.load(sys.argv[1]) as local:
        check_serving(sys.argv[1], local)
        check_extraction(sys.argv[1], local)
    ray.shutdown()
