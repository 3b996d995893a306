"""The Messages API through Anthropic's client, with every object validated against its types."""

from contextlib import contextmanager

import anthropic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from reciting import cut, reciting
from rushlight import Model, ToolCall
from rushlight.server import create_app
from rushlight.testing import fake_model
from servers import named_events, serving
from tool_calls import ASK, CITY

WEATHER = {"name": "weather", "description": "Looks.", "input_schema": CITY}
BASE = {"model": "any", "max_tokens": 200}
EVENT = TypeAdapter(RawMessageStreamEvent)


@contextmanager
def served(model, **settings):
    with (
        model,
        serving(create_app(model, **settings)) as http,
        anthropic.Anthropic(base_url=str(http.base_url), api_key="key", max_retries=0) as client,
    ):
        yield http, client.messages


def test_a_streamed_tool_loop_finishes():
    model = fake_model([["Wait.", ToolCall("", "weather", '{"city": "Oslo"}')], "Rain."])
    ask = BASE | {"tools": [WEATHER], "system": [{"type": "text", "text": "Be brief."}]}
    with served(model, api_key="key") as (_, messages):
        with messages.stream(messages=ASK, **ask) as stream:
            first = stream.get_final_message()
        text, call = first.content
        assert (first.stop_reason, text.text, call.input) == ("tool_use", "Wait.", {"city": "Oslo"})
        result = {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": "Down.",
            "is_error": True,
        }
        chat = [*ASK, {"role": "assistant", "content": first.content}]
        chat.append({"role": "user", "content": [result, {"type": "text", "text": "So?"}]})
        with messages.stream(messages=chat, **ask) as stream:
            assert "".join(stream.text_stream) == "Rain."
            usage = stream.get_final_message().usage
        counted = messages.count_tokens(
            messages=chat, model="any", tools=[WEATHER], system="Be brief."
        )
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    assert usage.cache_read_input_tokens >= first.usage.input_tokens
    said = [(it["role"], it["content"]) for it in model.requests[1].prompt]
    assert said[2:] == [("assistant", "Wait."), ("tool", "Error: Down."), ("user", "So?")]


def test_thinking_comes_as_a_block_within_its_budget(tmp_path):
    marks = ["<think>", "</think>"]
    pieces = cut("<think>one two</think>So.", marks)
    path = reciting(tmp_path / "a.gguf", pieces, marks, off_script=5)
    with served(Model.load(path)) as (http, _):
        body = BASE | {"messages": ASK, "temperature": 0}
        events = named_events(http.post("/v1/messages", json=body | {"stream": True}))
        budget = {"thinking": {"type": "enabled", "budget_tokens": 1}}
        short = Message.model_validate(
            http.post("/v1/messages", json=body | budget).json(), strict=True
        )
    kinds = [EVENT.validate_python(event, strict=True).type for event in events]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    expected = ["message_start", *block * 2, "message_delta", "message_stop"]
    assert [it for at, it in enumerate(kinds) if kinds[at - 1] != it] == expected
    assert "".join(it.get("delta", {}).get("thinking", "") for it in events) == "one two"
    assert (short.content[0].thinking, short.content[1].text) == ("one", "So.")


def test_anthropics_client_lists_the_models():
    with served(fake_model([]), name="mine") as (http, messages):
        [card] = messages._client.models.list()
        ModelInfo.model_validate_json(http.get("/v1/models/mine").text, strict=True)
    assert (card.id, card.display_name, card.created_at.tzinfo is None) == ("mine", "mine", False)


class Verdict(BaseModel):
    guilty: bool


def test_structured_output_a_continued_message_and_each_way_to_stop():
    model = fake_model([{"guilty": True}, "ris.", "a; b. c", "abcdef"])
    with served(model) as (_, messages):
        parsed = messages.parse(messages=ASK, output_format=Verdict, **BASE).parsed_output
        assert parsed == Verdict(guilty=True)
        begun = messages.create(messages=[*ASK, {"role": "assistant", "content": "Pa"}], **BASE)
        stopped = messages.create(messages=ASK, stop_sequences=["x", ". ", "c"], **BASE)
        limited = messages.create(messages=ASK, **BASE | {"max_tokens": 2})
    assert (begun.content[0].text, begun.stop_reason) == ("ris.", "end_turn")
    assert model.requests[1].options["continue_final_message"] is True
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ". ")
    assert (limited.content[0].text, limited.stop_reason) == ("ab", "max_tokens")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"max_tokens": None}, "max_tokens is missing"),
        ({"messages": []}, "one or more"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "'web_search_20250305'"),
        ({"mcp_servers": [{}]}, "'mcp_servers' is not supported"),
        ({"system": "a" * 999}, "prompt is too long: "),
    ],
)
def test_an_error_is_in_anthropics_shape(body, cause):
    with served(fake_model([], context_length=256), api_key="key") as (http, _):
        body = BASE | {"messages": ASK} | body
        refusal = http.post("/v1/messages", json=body, headers={"x-api-key": "key"}).json()
        unknown = http.post("/v1/messages", json=body, headers={"x-api-key": "other"})
    assert (refusal["type"], refusal["error"]["type"]) == ("error", "invalid_request_error")
    assert cause in refusal["error"]["message"]
    assert (unknown.status_code, unknown.json()["error"]["type"]) == (401, "authentication_error")


def test_a_conversation_gives_the_same_tokens_and_cache_through_all_three_protocols(model):
    arguments, function = '{"city": "Oslo"}', {"name": "weather", "description": "Looks."}
    called = {"name": "weather", "arguments": arguments}
    chat = {
        "messages": [
            {"role": "system", "content": "Be brief."},
            *ASK,
            {
                "role": "assistant",
                "content": "Wait.",
                "tool_calls": [{"id": "1", "function": called}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "Rain."},
        ],
        "tools": [{"type": "function", "function": function | {"parameters": CITY}}],
        "max_tokens": 12,
    }
    responses = {
        "instructions": "Be brief.",
        "input": [
            *ASK,
            {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "1", **called},
            {"type": "function_call_output", "call_id": "1", "output": "Rain."},
        ],
        "tools": [{"type": "function", **function, "parameters": CITY}],
        "max_output_tokens": 12,
    }
    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "Rain."}
    messages = {
        "system": "Be brief.",
        "messages": [
            *ASK,
            {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, use]},
            {"role": "user", "content": [result]},
        ],
        "tools": [WEATHER],
        "max_tokens": 12,
    }
    bodies = {"chat/completions": chat, "responses": responses, "messages": messages}
    with serving(create_app(model)) as http:
        first, second, third = (
            http.post(f"/v1/{path}", json=body | {"seed": 5}).json()
            for path, body in bodies.items()
        )
    text = first["choices"][0]["message"]["content"]
    assert second["output"][0]["content"][0]["text"] == third["content"][0]["text"] == text != ""
    cached = second["usage"]["input_tokens_details"]["cached_tokens"]
    assert (
        cached == third["usage"]["cache_read_input_tokens"] == first["usage"]["prompt_tokens"] - 1
    )


def test_assistant_messages_in_a_row_are_one_turn_and_its_results_follow_it():
    uses = [{"type": "tool_use", "id": it, "name": "weather", "input": {}} for it in "12"]
    results = [{"type": "tool_result", "tool_use_id": it, "content": "Wet."} for it in "12"]
    chat = [*ASK, *({"role": "assistant", "content": [it]} for it in uses)]
    chat.append({"role": "user", "content": [{"type": "text", "text": "So?"}, *results]})
    chat += [{"role": "assistant", "content": it} for it in ("It ", "ra")]
    with served(model := fake_model(["ins."])) as (_, messages):
        messages.create(messages=chat, **BASE)
    _, turn, *outputs, question, begun = model.requests[0].prompt
    assert [it["id"] for it in turn["tool_calls"]] == [it["tool_call_id"] for it in outputs]
    assert (question["content"], begun["content"]) == ("So?", "It ra")


def test_a_missing_route_is_refused_in_anthropics_shape():
    with served(fake_model([])) as (_, messages), pytest.raises(anthropic.NotFoundError) as raised:
        messages.batches.create(requests=[])
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
        "error",
        "not_found_error",
    )


def test_a_call_with_a_number_beyond_a_float_is_answered(tmp_path):
    turn = '<tool_call>\n{"name": "scale", "arguments": {"by": 1e999}}\n</tool_call>'
    tool = {"name": "scale", "input_schema": {"properties": {"by": {"type": "number"}}}}
    with served(Model.load(reciting(tmp_path / "a.gguf", cut(turn, []), []))) as (_, messages):
        reply = messages.create(messages=ASK, tools=[tool], extra_body={"temperature": 0}, **BASE)
    assert reply.content[0].input["by"] > 1e308
