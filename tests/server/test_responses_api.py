"""The Responses API through OpenAI's client, with every object validated against its types."""

import json
from contextlib import contextmanager

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from reciting import cut, reciting
from rushlight import Model, ToolCall
from rushlight.server import Limits, create_app
from rushlight.server._chat import Blocks
from rushlight.testing import fake_model
from servers import named_events, serving
from tool_calls import CITY

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": True}
OSLO = ToolCall("", "weather", '{"city": "Oslo"}')
EVENT = TypeAdapter(ResponseStreamEvent)


@contextmanager
def served(model, key="key", **settings):
    with model, serving(create_app(model, **settings)) as http:
        url = f"{http.base_url}/v1"
        with openai.OpenAI(base_url=url, api_key=key, max_retries=0) as client:
            yield http, client.responses


def streamed(http, **body):
    """Returns a stream's event types and its last response, having checked each event."""
    events = named_events(http.post("/v1/responses", json=body | {"stream": True}))
    for number, event in enumerate(events):
        assert EVENT.validate_python(event, strict=True).sequence_number == number
    kinds = [event["type"].removeprefix("response.") for event in events]
    return [it for at, it in enumerate(kinds) if kinds[at - 1] != it], events[-1]["response"]


def test_a_streamed_tool_loop_goes_on_from_its_previous_response():
    with served(model := fake_model([["Wait.", OSLO, OSLO], "Rain."])) as (_, responses):
        ask = {"model": "any", "tools": [WEATHER]}
        with responses.stream(input="Well?", instructions="Be brief.", **ask) as stream:
            first = stream.get_final_response()
        assert [item.type for item in first.output] == ["message", *["function_call"] * 2]
        assert first.output[1].parsed_arguments == {"city": "Oslo"}
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "Wet."}
            for call in first.output[1:]
        ]
        with responses.stream(input=results, previous_response_id=first.id, **ask) as stream:
            deltas = [it.delta for it in stream if it.type == "response.output_text.delta"]
            assert "".join(deltas) == stream.get_final_response().output_text == "Rain."
    assert model.requests[0].prompt[0] == {"role": "system", "content": "Be brief."}
    user, turn, *outputs = model.requests[1].prompt
    assert (user["content"], turn["content"]) == ("Well?", "Wait.")
    assert [it["id"] for it in turn["tool_calls"]] == [it["tool_call_id"] for it in outputs]


def test_the_events_of_reasoning_text_and_a_call_come_in_order(tmp_path):
    turn = '<think>Hm.</think>So.<tool_call>\n{"name": "weather", "arguments": {"city": "a"}}\n</tool_call>'  # noqa: E501
    marks = ["<think>", "</think>"]
    with served(Model.load(reciting(tmp_path / "a.gguf", cut(turn, marks), marks))) as (http, _):
        body = {"input": "Well?", "tools": [WEATHER], "temperature": 0, "metadata": {"a": "b"}}
        kinds, response = streamed(http, **body)
        plain = Response.model_validate(http.post("/v1/responses", json=body).json(), strict=True)

    def item(text, in_part=True):
        inside = [f"{text}.delta", f"{text}.done"]
        inside = ["content_part.added", *inside, "content_part.done"] if in_part else inside
        return ["output_item.added", *inside, "output_item.done"]

    items = item("reasoning_text") + item("output_text") + item("function_call_arguments", False)
    assert kinds == ["created", "in_progress", *items, "completed"]
    assert response["output"][0]["content"][0]["text"] == plain.output[0].content[0].text == "Hm."
    assert (plain.output_text, plain.output[2].arguments) == ("So.", '{"city": "a"}')
    assert (plain.usage.output_tokens_details.reasoning_tokens, plain.metadata) == (3, {"a": "b"})


class Verdict(BaseModel):
    guilty: bool


def test_a_structured_answer_parses_and_a_cut_one_is_incomplete():
    with served(fake_model(seed=1)) as (http, responses):
        parsed = responses.parse(model="any", input="Well?", text_format=Verdict).output_parsed
        assert isinstance(parsed, Verdict)
        kinds, response = streamed(http, input="Well?", max_output_tokens=2)
    assert (kinds[-1], response["output"][0]["status"]) == ("incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


@pytest.mark.parametrize(
    ("syntax", "definition"), [("regex", r"\d+ \+ \d+"), ("lark", 'start: N " + " N\nN: /[0-9]+/')]
)
def test_a_custom_tools_input_is_held_to_its_grammar(syntax, definition):
    form = {"type": "grammar", "syntax": syntax, "definition": definition}
    tools = [{"type": "custom", "name": "sum", "format": form}]
    calls = [ToolCall("", "sum", json.dumps({"input": it})) for it in ("1 + 2", "one and two")]
    with served(model := fake_model([*calls, "3 + 4", "Seven."])) as (http, responses):
        kinds, good = streamed(http, input="Add.", tools=tools)
        _, mended = streamed(http, input="Add.", tools=tools)
        [call] = mended["output"]
        output = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "7"}
        responses.create(model="any", input=[call, output], tools=tools)
    assert "custom_tool_call_input.done" in kinds
    assert (good["output"][0]["input"], call["input"]) == ("1 + 2", "3 + 4")
    assert (
        model.requests[3].prompt[0]["tool_calls"][0]["function"]["arguments"]
        == '{"input": "3 + 4"}'
    )


def test_the_store_is_bounded_and_each_key_has_its_own():
    settings = {"api_key": "key\nother", "limits": Limits(store_bytes=5000)}
    with served(fake_model(seed=0), **settings) as (http, responses):
        first = responses.create(model="any", input="a")
        assert responses.retrieve(first.id) == first
        theirs = {"authorization": "Bearer other"}
        assert http.get(f"/v1/responses/{first.id}", headers=theirs).status_code == 404
        unstored = responses.create(model="any", input="a", store=False)
        *_, last = [responses.create(model="any", input="a") for _ in range(5)]
        responses.delete(last.id)
        for gone in (first, unstored, last):
            with pytest.raises(openai.NotFoundError, match="no response has the id"):
                responses.create(model="any", input="b", previous_response_id=gone.id)


def test_stored_items_may_be_sent_back_as_references():
    model = fake_model([["Wait.", OSLO], *["Rain."] * 3])
    with served(model, api_key="key\nother") as (http, responses):
        ask = {"model": "any", "tools": [WEATHER]}
        first = responses.create(input="Well?", **ask)
        question = {"role": "user", "content": "Well?"}
        result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "1"}
        references = [{"type": "item_reference", "id": item.id} for item in first.output]
        for items in (first.output, references, [{"id": item.id} for item in first.output]):
            responses.create(input=[question, *items, result], **ask)
        with pytest.raises(openai.BadRequestError, match="referenced twice"):
            responses.create(input=references * 2, **ask)
        theirs = http.post(
            "/v1/responses", json={"input": references}, headers={"x-api-key": "other"}
        )
    assert (model.requests[1].prompt, theirs.status_code) == (model.requests[2].prompt, 404)
    assert model.requests[3].prompt == model.requests[2].prompt


def test_a_failure_during_a_stream_is_its_last_event(monkeypatch):
    async def fail(blocks):
        raise TimeoutError("too slow")

    monkeypatch.setattr(Blocks, "reply", fail)
    with served(fake_model(["abc"])) as (http, _):
        kinds, response = streamed(http, input="Well?")
    assert (kinds[-1], response["error"]["code"]) == ("failed", "server_error")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": None}, "input is missing"),
        ({"input": []}, "input is empty"),
        ({"input": [1]}, "list of objects"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference'"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image'"),
        ({"tools": [{"type": "web_search"}]}, "hosted tool 'web_search'"),
        ({"tools": [{"type": "custom", "name": "a", "format": {}}]}, "format of tools[0]"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search'"),
        ({"background": True}, "'background' is not supported"),
        ({"conversation": "a"}, "'conversation' is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"max_tokens": 1, "max_output_tokens": 2}, "given twice"),
        ({"input": "a" * 999}, "maximum context length is 256 tokens, so the prompt is too long"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(body, cause):
    with served(fake_model([], context_length=256)) as (http, _):
        refusal = http.post("/v1/responses", json={"input": "Well?"} | body)
    assert (refusal.status_code, cause in refusal.json()["error"]["message"]) == (400, True)


def test_text_and_reasoning_among_calls_stay_in_their_turn():
    calls = [
        {"type": "function_call", "call_id": it, "name": "weather", "arguments": "{}"}
        for it in "12"
    ]
    results = [{"type": "function_call_output", "call_id": it, "output": "Wet."} for it in "12"]
    first, second = ({"role": "assistant", "content": it} for it in ("One. ", "Two."))
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    items = [first, calls[0], thought, second, calls[1], *results]
    with served(model := fake_model(["Rain."])) as (_, responses):
        responses.create(model="any", input=items, tools=[WEATHER])
    turn, *outputs = model.requests[0].prompt
    assert (turn["content"], turn["reasoning_content"]) == ("One. Two.", "Hm.")
    assert [it["id"] for it in turn["tool_calls"]] == [it["tool_call_id"] for it in outputs]


def test_a_continued_message_is_stored_whole():
    chat = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Pa"}]
    with served(model := fake_model(["ris.", "Yes."])) as (_, responses):
        first = responses.create(
            model="any", input=chat, extra_body={"continue_final_message": True}
        )
        responses.create(model="any", input="Sure?", previous_response_id=first.id)
    assert [it["content"] for it in model.requests[1].prompt] == ["Where?", "Paris.", "Sure?"]


def test_a_call_that_a_stop_string_cuts_is_incomplete():
    with served(fake_model([OSLO, OSLO])) as (http, _):
        for stop, status in (("slo", "incomplete"), ("Bergen", "completed")):
            _, response = streamed(http, input="Well?", tools=[WEATHER], stop=[stop])
            assert response["output"][0]["status"] == status


def test_no_effort_stops_a_model_whose_template_has_no_switch_from_reasoning(tmp_path):
    marks = ["<think>", "</think>"]
    path = reciting(tmp_path / "a.gguf", cut("<think>Hm.</think>So.", marks), marks, off_script=5)
    with served(Model.load(path)) as (http, _):
        body = {"input": "Well?", "temperature": 0, "reasoning": {"effort": "none"}}
        for more, kinds in (({}, ["message"]), ({"reasoning_budget": 9}, ["reasoning", "message"])):
            assert [it["type"] for it in streamed(http, **body, **more)[1]["output"]] == kinds


def test_each_custom_call_is_written_again_from_its_own_attempt():
    form = {"type": "grammar", "syntax": "regex", "definition": r"\d"}
    calls = [ToolCall("", "pick", json.dumps({"input": it})) for it in ("seven", "eight")]
    with served(model := fake_model([calls, "7", "8"])) as (http, _):
        streamed(http, input="Pick.", tools=[{"type": "custom", "name": "pick", "format": form}])
    first, second = (it.prompt[-1]["content"] for it in model.requests[1:])
    assert ("seven" in first, "eight" in second) == (True, True)


def test_a_stored_response_is_not_streamed_again():
    with served(fake_model(["Hi."])) as (_, responses):
        first = responses.create(model="any", input="Well?")
        assert responses.retrieve(first.id, stream=False) == first
        with pytest.raises(openai.BadRequestError, match="events of a stored response"):
            responses.retrieve(first.id, stream=True)
