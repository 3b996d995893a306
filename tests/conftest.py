import json
import signal
import time
from pathlib import Path

import pytest
from hypothesis import settings

import tiny
from rushlight import Model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--data", type=Path, help="a folder of public test files: see docs/testing.md")


@pytest.fixture(scope="session")
def data(request):
    return request.config.getoption("--data") or pytest.skip("needs --data")


@pytest.fixture(scope="session")
def expected():
    return json.loads((Path(__file__).parent / "expected/transformers.json").read_text())


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUSHLIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    return tiny.Tiny().write_gguf(tmp_path_factory.mktemp("tiny") / "tiny.gguf", "Q8_0")


@pytest.fixture
def model(model_file):
    with Model.load(model_file) as model:
        yield model


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    """The same model with no rounding of its weights."""
    with Model.load(tiny.Tiny().write_folder(tmp_path_factory.mktemp("exact"))) as model:
        yield model


@pytest.fixture
def interruptible():
    """A shell's background job ignores SIGINT, and so would the processes that a test starts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def eventually():
    """Waits for the engine thread to bring about a condition. The limit only keeps off a hang."""

    def wait(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(0.002)

    return wait
