"""`fake_model`: scripted and random replies, through the real streams, limits and server."""

import asyncio
import json
from datetime import date
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from rushlight import (
    AsyncModel,
    ContextLengthError,
    Grammar,
    MismatchError,
    Model,
    OverloadedError,
    RushlightError,
    ToolCall,
)
from rushlight.server import create_app
from rushlight.testing import fake_async_model, fake_model
from scripts import run_script
from servers import serving
from tool_calls import ASK, CITY, TOOLS


class Person(BaseModel):
    name: str = Field(alias="fullName")
    born: date
    kind: Literal["a", "b"]


ADA = Person(fullName="Ada É.", born=date(1815, 12, 10), kind="a")


def test_replies_come_in_turn_and_requests_are_recorded():
    with fake_model(
        ["Hello, wörld 🦀", {"name": "Ada"}, ADA, "", OverloadedError("busy")]
    ) as model:
        chunks = list(model.stream(ASK, temperature=2, top_k=None))
        assert "".join(chunk.text for chunk in chunks) == "Hello, wörld 🦀"
        assert len(chunks) > 5
        assert model.generate("text").parsed == {"name": "Ada"}
        assert model.generate(ASK, response_format=Person).parsed == ADA
        assert model.generate(ASK).finish_reason == "stop"
        with pytest.raises(OverloadedError, match="busy"):
            model.generate(ASK)
        with pytest.raises(RushlightError, match="no reply left for request 6"):
            model.generate(ASK)
    assert isinstance(model, Model)
    assert (model.requests[0].prompt, model.requests[0].options) == (ASK, {"temperature": 2})
    assert model.requests[2].options["response_format"] is Person


def test_limits_and_stop_strings_apply():
    with fake_model(["one two three"] * 2, context_length=64) as model:
        cut = model.generate(ASK, max_tokens=5)
        assert (cut.text, cut.finish_reason) == ("one t", "length")
        assert model.generate(ASK, stop=" th").text == "one two"
        with pytest.raises(ContextLengthError):
            model.generate("a" * 5000)


@pytest.mark.parametrize(
    "scripted",
    [
        ToolCall("", "weather", '{"city": "Oslo"}'),
        {"name": "weather", "arguments": {"city": "Oslo"}},
        ["Wait.", {"function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}],
    ],
)
def test_a_reply_may_be_a_call(scripted):
    reply = fake_model([scripted]).generate(ASK, tools=TOOLS)
    assert [(it.name, it.arguments) for it in reply.tool_calls] == [("weather", '{"city": "Oslo"}')]
    assert (reply.finish_reason, reply.text) == ("tool_calls", "Wait." * isinstance(scripted, list))


@pytest.mark.parametrize(
    ("scripted", "options", "error"),
    [
        ({"name": "Ada"}, {"response_format": Person}, MismatchError),
        ("maybe", {"grammar": Grammar.choice(["yes", "no"])}, MismatchError),
        ("Hello.", {"tools": TOOLS, "tool_choice": "required"}, MismatchError),
        (ToolCall("", "weather", '{"town": "Oslo"}'), {"tools": TOOLS}, MismatchError),
        (ToolCall("", "time", "{}"), {}, ValueError),
    ],
)
def test_a_reply_that_the_request_forbids_is_an_error(scripted, options, error):
    with pytest.raises(error, match="fake model's reply"):
        fake_model([scripted]).generate(ASK, **options)


def test_random_replies_satisfy_each_request_and_follow_from_the_seed():
    def replies(seed):
        with fake_model(seed=seed) as model:
            people = [model.generate(ASK, response_format=Person, max_tokens=90) for _ in range(5)]
            turns = [model.generate(ASK, tools=TOOLS[:1]) for _ in range(12)]
            assert model.generate(ASK).text.endswith(".")
        assert all(isinstance(reply.parsed, Person) for reply in people)
        calls = [call for turn in turns for call in turn.tool_calls]
        assert {turn.finish_reason for turn in turns} == {"stop", "tool_calls"}
        for call in calls:
            jsonschema.validate(json.loads(call.arguments), CITY)
        return [reply.text for reply in people], [call.arguments for call in calls]

    assert replies(3) == replies(3) != replies(4)


def test_a_delay_lets_a_request_time_out_or_be_cancelled(eventually):
    async def scenario():
        async with fake_async_model(["a" * 10_000] * 2, delay=0.02) as model:
            assert isinstance(model, AsyncModel)
            with pytest.raises(TimeoutError):
                await model.generate(ASK, timeout=0.1)
            async with model.stream(ASK) as stream:
                assert (await anext(stream)).text == "a"
            eventually(lambda: model.stats().running == 0)
            assert model.stats().generated_tokens < 10_000

    asyncio.run(scenario())


def test_the_server_serves_it_with_a_reply_for_each_choice():
    model = fake_model(["One.", "Two."])
    with serving(create_app(model)) as http:
        answer = http.post("/v1/chat/completions", json={"messages": ASK, "n": 2}).json()
    assert [choice["message"]["content"] for choice in answer["choices"]] == ["One.", "Two."]
    assert [request.prompt for request in model.requests] == [ASK, ASK]


def test_it_needs_no_hypothesis():
    code = """
        import sys
        sys.modules["hypothesis"] = None
        from rushlight.testing import fake_model
        print(fake_model(["Hi."]).generate("a").text)
    """
    assert run_script(code) == "Hi.\n"


def test_a_fake_model_stands_in_for_a_reranker():
    documents = ["one", "two", "three", "two"]
    with fake_model() as model:
        ranked = model.rerank("query", documents)
        assert ranked == model.rerank("query", documents)
        assert model.stats().finished == 2
    scores = {each.index: each.score for each in ranked}
    assert sorted(scores) == [0, 1, 2, 3]
    assert 0 < scores[1] == scores[3] < 1
    assert len(set(scores.values())) == 3
