"""examples/service.py, on a real socket."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from platforms import on_posix
from rushlight import Snapshot


@pytest.fixture
def service(model_file, tmp_path):
    @contextmanager
    def run():
        settings = {"MODEL": str(model_file), "SNAPSHOT": str(tmp_path / "system.snapshot")}
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "uvicorn",
                    "service:app",
                    f"--fd={fd}",
                    "--log-level=warning",
                ],
                cwd=Path(__file__).parents[2] / "examples",
                env=os.environ | settings,
                pass_fds=[fd],
                stderr=subprocess.PIPE,
            )
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            process.terminate()
            errors = process.communicate()[1]
        lines = errors.decode().splitlines()
        assert [line for line in lines if " INFO " not in line] == []
        assert any(" rushlight.requests request_id=" in line for line in lines)

    return run


@on_posix
def test_it_streams_gives_typed_replies_and_starts_warm(service, tmp_path, eventually):
    question = {"text": "Where is my book?", "seed": 1, "max_tokens": 30}
    (tmp_path / "system.snapshot").write_text("stale")
    with service() as client:
        system = client.get("/stats").json()["prefill_tokens"]
        assert len(Snapshot.load(tmp_path / "system.snapshot").tokens) == system
        answer = client.post("/answer", json=question).text
        assert client.post("/ticket", json=question).json().keys() == {"topic", "urgent"}
        refused = client.post("/answer", json={"text": "x" * 3000})
        assert (refused.status_code, "context" in refused.json()["detail"]) == (400, True)
        with client.stream("POST", "/answer", json=question | {"max_tokens": 1000}) as response:
            next(response.iter_bytes())
        eventually(lambda: client.get("/stats").json()["kv_bytes"] == 0)

    with service() as client:
        assert client.get("/stats").json()["prefill_tokens"] == 0
        assert client.post("/answer", json=question).text == answer != ""
        assert client.get("/stats").json()["cached_tokens"] == 2 * system


def test_the_example_tests_pass_with_a_fake_model():
    example = Path(__file__).parents[2] / "examples/test_service.py"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", example]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "11 passed" in done.stdout, done.stdout + done.stderr
