"""Generation under a grammar or a response format, and thinking before it."""

import asyncio
import enum
import json
from dataclasses import dataclass
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

import samples
import tiny
from rushlight import AsyncModel, Grammar, GrammarError, MismatchError, Model, OutputError

CHAT = [{"role": "user", "content": "Well?"}]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    colour: Colour


class Person(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(max_length=8)]
    age: Annotated[int, pydantic.Field(ge=0, lt=120)]
    pets: Annotated[list[Pet], pydantic.Field(max_length=2)]


@dataclass
class Point:
    x: bool
    y: None = None


def ids(*pieces):
    return [tiny.byte_level()[piece] for piece in pieces]


@pytest.mark.parametrize("name", ["json", "sql", "japanese", "emoji"])
def test_text_is_a_sentence_or_the_start_of_one_wherever_it_is_cut(model, name):
    grammar, reasons = Grammar.builtin(name), set()
    for seed in range(30):
        options = {"seed": seed, "top_k": 0, "logit_bias": {2: 3}, "max_tokens": 1 + 2 * seed}
        stream = model.stream(CHAT, grammar=grammar, **options)
        text, reply = "".join(chunk.text for chunk in stream), stream.result()
        assert text == reply.text
        assert "\ufffd" not in text
        reasons.add(reply.finish_reason)
        try:
            grammar.check(text)
        except MismatchError as error:
            assert (error.offset, reply.finish_reason) == (len(text), "length")  # noqa: PT017
    assert "length" in reasons


@pytest.mark.parametrize("kind", [Person, Point, tuple[bool, Colour], Literal[1, "a"]])
def test_parsed_has_the_type_that_was_asked_for(model, kind):
    for seed in range(10):
        reply = model.generate(CHAT, response_format=kind, seed=seed, max_tokens=1500)
        assert reply.finish_reason == "stop"
        assert reply.parsed == pydantic.TypeAdapter(kind).validate_json(reply.text, strict=True)


def test_a_type_leaves_no_room_for_properties_that_it_would_drop():
    class Open(pydantic.BaseModel, extra="allow"):
        x: bool

    assert not Grammar.json_schema(Point).matches('{"x": true, "z": 1}')
    assert Grammar.json_schema(Open).matches('{"x": true, "z": 1}')


def test_the_forms_of_a_response_format_agree(model):
    schema = {"type": "array", "items": {"enum": [1, "a"]}, "maxItems": 3}
    forms = [
        json.dumps(schema),
        Grammar.json_schema(schema),
        {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}},
    ]
    reply = model.generate(CHAT, response_format=schema, seed=1)
    jsonschema.validate(reply.parsed, schema)
    assert all(model.generate(CHAT, response_format=form, seed=1) == reply for form in forms)
    assert model.generate(CHAT, response_format={"type": "json_object"}, max_tokens=1).text == "{"
    null = {"schema": None}
    any_object = {"type": "json_object"} | null
    assert model.generate(CHAT, response_format=any_object, max_tokens=1).text == "{"
    with pytest.raises(ValueError, match=r"needs json_schema\.schema"):
        model.generate(CHAT, response_format={"type": "json_schema", "json_schema": null})
    ordered = Grammar.json_schema(Person, property_order=["pets"], max_whitespace=0)
    reply = model.generate(CHAT, response_format=ordered, seed=1)
    assert reply.text.startswith('{"pets":[')
    assert isinstance(reply.parsed, Person)


def test_a_grammar_adds_nothing_to_the_prompt_and_changes_no_allowed_choice(model):
    options = {"temperature": 0, "max_tokens": 20, "ignore_eos": True, "logprobs": 1, "seed": 0}
    options["logit_bias"] = dict.fromkeys([0, 1, 2, *range(3 + 0x80, 3 + 0x100)], float("-inf"))
    free = model.generate(CHAT, **options)
    assert model.generate(CHAT, grammar=Grammar.gbnf("root ::= .*"), **options) == free


def test_no_control_token_is_chosen_inside_a_string(model):
    bias = {2: 100, 1: 90, 0: 90}
    schema = {"type": "string", "minLength": 5, "maxLength": 20}
    reply = model.generate(CHAT, response_format=schema, logit_bias=bias, seed=0)
    assert not {0, 1, 2} & set(reply.tokens)
    assert 5 <= len(reply.parsed) <= 20


def test_a_model_that_prefers_whitespace_still_finishes(model):
    bias = dict.fromkeys(ids(b" ", b"\n", b"\t", b"\r"), 100)
    reply = model.generate(CHAT, response_format=Pet, logit_bias=bias, max_tokens=2000)
    assert len(reply.tokens) < 300
    assert isinstance(reply.parsed, Pet)


def test_a_finished_grammar_ends_the_reply_without_another_step(model):
    for options in ({}, {"max_tokens": 3}, {"ignore_eos": True}):
        before = model.stats().decode_tokens
        reply = model.generate("?", grammar=Grammar.choice(["€"]), **options)
        assert (reply.text, reply.finish_reason) == ("€", "stop")
        assert model.stats().decode_tokens == before + 2
    assert model.generate("?", grammar=Grammar.choice([""])).text == ""
    options = {"grammar": Grammar.regex("a{1,5}"), "logit_bias": {2: 100}}
    assert model.generate("?", **options).text == "a"
    assert model.generate("?", **options, ignore_eos=True).text == "aaaaa"


def test_parsed_refuses_what_was_cut_short_or_is_invalid(model):
    def odd(number):
        raise ValueError("it must be odd")

    twelve = {"const": 12}
    for options, cause in [
        ({"response_format": twelve, "max_tokens": 1}, "cut short by max_tokens"),
        ({"response_format": twelve, "stop": "2"}, "cut short by a stop string"),
        ({"response_format": Annotated[Literal[12], pydantic.AfterValidator(odd)]}, "must be odd"),
        ({"grammar": Grammar.choice(["no"])}, "can't be parsed"),
    ]:
        reply = model.generate(CHAT, **options)
        with pytest.raises(OutputError, match=cause):
            _ = reply.parsed


def test_a_bad_constraint_fails_before_any_work(model):
    for options, error, cause in [
        ({"response_format": {"pattern": "^(ab$"}}, GrammarError, "/pattern"),
        ({"response_format": {"items": {"$ref": "#/gone"}}}, GrammarError, r"/items/\$ref"),
        ({"response_format": {"not": {"$ref": "urn:elsewhere"}}}, GrammarError, r"/not/\$ref"),
        ({"response_format": {"const": float("nan")}}, GrammarError, "not JSON"),
        ({"response_format": Model}, TypeError, "Pydantic can't"),
        ({"grammar": Grammar.gbnf("root ::= <absent>")}, GrammarError, "absent"),
        ({"grammar": 'root ::= "a"'}, TypeError, "must be a Grammar"),
        ({"grammar": Grammar.regex("a"), "response_format": int}, ValueError, "not both"),
    ]:
        with pytest.raises(error, match=cause):
            model.stream(CHAT, **options).start()
    assert model.stats().steps == 0


def test_banning_all_that_the_grammar_allows_is_an_error(model):
    with pytest.raises(ValueError, match="grammar allows"):
        model.generate("?", grammar=Grammar.regex("a"), logit_bias={ids(b"a")[0]: float("-inf")})


def test_constrained_requests_in_a_batch_equal_their_solo_runs(model_file):
    async def run():
        async with await AsyncModel.load(model_file) as model:
            asks = [
                {"response_format": Person, "seed": seed} if seed % 3 else {"seed": seed}
                for seed in range(9)
            ]
            batch = await asyncio.gather(*(model.generate(CHAT, max_tokens=99, **a) for a in asks))
            assert batch == [await model.generate(CHAT, max_tokens=99, **ask) for ask in asks]

    asyncio.run(run())


@pytest.mark.parametrize("pattern", ["[a-f]{30}", "(yes|no|[0-9]+ )+", ".{30}"])
def test_computing_only_the_logits_that_a_grammar_allows_changes_no_token(model_file, pattern):
    """Asking for `logprobs` makes every logit needed."""
    with Model.load(model_file, drafting=False) as model:
        for seed in range(5):
            ask = {"grammar": Grammar.regex(pattern), "seed": seed, "max_tokens": 30}
            ask |= {"repeat_penalty": 1.3, "temperature": 2.0}
            assert (
                model.generate("a", **ask).tokens == model.generate("a", logprobs=0, **ask).tokens
            )


def test_a_slow_grammar_stalls_and_fails_its_own_request_only(tmp_path):
    # The first mask has to read the long token, in more ways than the limits allow.
    vocabulary = tiny.byte_level(b"a" * 5000)
    slow = Grammar.gbnf('root ::= root root root | root root | "a"')
    with Model.load(tiny.Tiny(vocabulary=vocabulary).write_folder(tmp_path)) as model:
        stream = model.stream("?", grammar=slow).start()
        assert model.generate("?", grammar=Grammar.regex("b{3}")).text == "bbb"
        assert model.stats().waiting == 1
        with pytest.raises(GrammarError, match="limit"):
            stream.result()
        assert model.generate("?", grammar=Grammar.regex("c")).text == "c"


def test_a_slow_mask_that_another_thread_began_wakes_the_engine(tmp_path):
    """The requests of a batch sample on different threads. A lost wakeup would end in a timeout."""
    source = tiny.Tiny(vocabulary=tiny.byte_level(b"a" * 5000)).write_folder(tmp_path)
    with Model.load(source, threads=4, drafting=False) as model:
        for turn in range(4):
            slow = Grammar.gbnf(f'root ::= "b{turn}" x\nx ::= x x x | x x | "a"')
            streams = [model.stream("?", grammar=slow, timeout=120).start() for _ in range(3)]
            for stream in streams:
                with pytest.raises(GrammarError, match="limit"):
                    stream.result()


@pytest.fixture
def thinker(tmp_path):
    """Loads a model that goes on from the last token of its template with these pieces."""

    def load(opening, *pieces):
        vocabulary = tiny.byte_level(*sorted({p for p in pieces if len(p) > 1}))
        vocabulary.template = "{{ messages[0].content }}{{ " + repr(opening) + " }}"
        source = tiny.scripted(vocabulary, [opening[-1].encode(), *pieces])
        return Model.load(source.write_folder(tmp_path))

    return load


@pytest.mark.parametrize(
    ("opening", "pieces", "reasoning"),
    [
        ("<think>\n", [b"hm", b"</think>", b"\n\n", b"true"], "hm"),
        ("<think>\n", [b"h<m", b"</", b"think", b">\n", b"true"], "h<m"),
        (":", [b"<think>", b"\xe2\x82", b"\xac", b"</think>", b"true"], "€"),
        (":", [b"true", b"<think>"], None),
    ],
)
def test_a_model_may_think_before_its_answer(thinker, opening, pieces, reasoning):
    model = thinker(opening, *pieces)
    stream = model.stream(CHAT, response_format=bool, temperature=0)
    chunks, reply = list(stream), stream.result()
    assert (reply.reasoning, reply.text, reply.parsed) == (reasoning, "true", True)
    assert "".join(chunk.reasoning for chunk in chunks) == (reasoning or "")
    assert "".join(chunk.text for chunk in chunks) == "true"
    assert reply.message == {"role": "assistant", "content": "true"}
    if reasoning:
        assert model.generate(CHAT, temperature=0, seed=reply.seed) == reply


def test_thinking_cannot_end_the_reply_or_run_into_the_answer(thinker):
    model = thinker("<think>\n", b"hm", b"</think>no", b"</think>", b"maybe")
    options = {"temperature": 0, "max_tokens": 40}
    assert model.generate(CHAT, **options).text == "no</think>maybe"
    closing = len(model.vocabulary) - 4
    assert model.vocabulary[closing] == b"</think>"
    reply = model.generate(CHAT, response_format=bool, logit_bias={2: 99, closing: 1}, **options)
    assert (reply.reasoning, reply.finish_reason) == ("hm", "stop")
    assert reply.text in ("true", "false")


def test_a_template_or_a_grammar_can_rule_out_thinking(thinker):
    model = thinker("<think></think>\n", b"<think>", b"hm", b"</think>", b"true")
    assert model.generate(CHAT, response_format=bool).reasoning is None
    own = Grammar.gbnf('root ::= <think> !</think>* </think> "true"')
    for options in ({}, {"grammar": own}):
        reply = model.generate("?\n", temperature=0, **options)
        assert (reply.reasoning, reply.text) == (None, "<think>hm</think>true")


@pytest.mark.hub
def test_smollm2_fills_a_model_and_answers_in_emoji():
    with Model.load(samples.SMOLLM, quantize="q8_0") as model:
        ask = [{"role": "user", "content": "Describe Ann, 31, who has a red cat, as JSON."}]
        for seed in range(3):
            reply = model.generate(ask, response_format=Person, seed=seed, max_tokens=200)
            assert isinstance(reply.parsed, Person)
            reply = model.generate(ask, grammar=Grammar.builtin("emoji"), seed=seed)
            assert Grammar.builtin("emoji").matches(reply.text)
