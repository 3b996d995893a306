"""What mypy says of users' programs. Each line that it must refuse ends in `# typo`."""

import logging
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from pydantic import BaseModel, TypeAdapter

from rushlight import Message, Model, Quantization, Reply
from rushlight.testing import fake_model

PROGRAM = Path(__file__).with_name("typed_program.py")


def test_mypy_refuses_the_typos_and_nothing_else():
    # The project's settings and cache are used, so that this is quick after `mypy` has run.
    command = [sys.executable, "-m", "mypy", PROGRAM]
    done = subprocess.run(
        command, cwd=PROGRAM.parents[2], capture_output=True, text=True, check=False
    )
    refused = {int(it) for it in re.findall(r"typed_program\.py:(\d+): error", done.stdout)}
    lines = enumerate(PROGRAM.read_text("utf-8").splitlines(), 1)
    assert refused == {at for at, line in lines if line.endswith("# typo")}, done


def test_the_type_of_quantize_has_every_recipe(model_file):
    with pytest.raises(ValueError, match="must be one of") as caught:
        Model.load(model_file, quantize="q3")
    recipes = str(caught.value).partition("one of: ")[2].split(", ")
    assert set(get_args(Quantization)) == {*recipes, *map(str.upper, recipes)}


def test_pydantic_keeps_every_key_of_a_message():
    chat = [{"role": "observation", "content": "Hi", "metadata": "x"}]
    assert TypeAdapter(list[Message]).validate_python(chat) == chat


def test_a_role_that_nobody_knows_is_logged_once(caplog):
    template = (
        "{% for m in messages %}{{ '>' if m.role == 'observation' else m.role }}{{ m.content }}"
        "{% endfor %}"
    )
    with caplog.at_level(logging.WARNING, "rushlight"), fake_model(chat_template=template) as model:
        for role in ("user", "developer", "observation", "usr", "usr"):
            model.generate([{"role": role, "content": "Hi"}])
        [message] = caplog.messages
        assert "'usr'" in message
        model.tokenize([{"role": f"{n}" * 500, "content": "Hi"} for n in range(100)])
    assert 1 < len(caplog.messages) <= 16
    assert max(map(len, caplog.messages)) < 200


def test_a_handler_may_return_a_reply_or_a_model_that_holds_one():
    class Person(BaseModel):
        name: str

    class Exchange(BaseModel):
        first: Reply
        others: list[Reply]

    with fake_model([{"name": "Zoë"}]) as model:
        reply, app = model.generate("Hi", response_format=Person, logprobs=1), FastAPI()

    @app.get("/reply")
    def whole() -> Reply:
        return reply

    @app.get("/exchange")
    def nested() -> Exchange:
        return Exchange(first=reply, others=[reply])

    client, data = TestClient(app), reply.to_dict()
    assert client.get("/reply").json() == data
    assert client.get("/exchange").json() == {"first": data, "others": [data]}
    assert client.get("/openapi.json").status_code == 200
