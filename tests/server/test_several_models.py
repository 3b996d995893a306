"""Several models in one app, and other engines' spellings of parameters."""

import pytest

from reciting import reciting
from rushlight import Model
from rushlight._cli.serve import _named
from rushlight.server import create_app
from rushlight.testing import fake_model
from servers import serving
from tool_calls import ASK

CHAT = "/v1/chat/completions"


def said(answer):
    return answer.json()["model"], answer.json()["choices"][0]["message"]["content"]


def test_a_request_chooses_a_model_and_each_has_its_metrics(model_file):
    models = {"chat": fake_model(["One.", "Two."]), "org/other": fake_model(["Three."])}
    with serving(create_app(models | {"file": model_file})) as http:
        assert [it["id"] for it in http.get("/v1/models").json()["data"]] == [*models, "file"]
        assert http.get("/v1/models/org/other").json()["id"] == "org/other"
        asked = (http.post(CHAT, json={"messages": ASK, "model": it}) for it in (*models, None))
        assert list(map(said, asked)) == [
            ("chat", "One."),
            ("org/other", "Three."),
            ("chat", "Two."),
        ]
        assert http.post("/v1/embeddings", json={"input": "a", "model": "file"}).status_code == 200
        absent = http.post(CHAT, json={"messages": ASK, "model": "absent"})
        metrics = http.get("/metrics").text
    assert (absent.status_code, absent.json()["error"]["code"]) == (404, "model_not_found")
    assert 'rushlight_generated_tokens_total{model="chat"} 8.0' in metrics
    assert 'rushlight_generation_seconds_count{model="org/other"} 1.0' in metrics
    assert metrics.count("# TYPE rushlight_running ") == 1


def test_the_command_takes_a_name_for_each_model():
    assert _named(["a=x.gguf", "b=https://hf.co/o/n?c=d"]) == {
        "a": "x.gguf",
        "b": "https://hf.co/o/n?c=d",
    }
    assert _named(["https://hf.co/o/n/resolve/main/x.gguf?download=true"]) == {}
    for arguments in (["a=x", "y"], ["a=x", "a=y"]):
        with pytest.raises(ValueError, match="NAME=MODEL"):
            _named(arguments)
    with pytest.raises(ValueError, match="at least one"):
        create_app({})


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": {"type": "integer", "const": 7}},
        {"regex": "7", "json": None},
        {"choice": ["7"]},
        {"grammar": 'root ::= "7"'},
        {"grammar": 'start: "7"'},
        {"abnf": "seven = %x37"},
    ],
)
def test_vllms_spellings_are_taken(constraint):
    with serving(create_app(model := fake_model(seed=0))) as http:
        body = {"messages": ASK, "structured_outputs": constraint, "repetition_penalty": 1.5}
        assert said(http.post(CHAT, json=body))[1] == "7"
        assert said(http.post(CHAT, json=body | {"response_format": {"type": "text"}}))[1] == "7"
        assert http.post(CHAT, json=body | {"json_schema": {}}).status_code == 400
    assert model.requests[0].options["repeat_penalty"] == 1.5


def test_vllms_older_spellings_and_its_defaults_are_taken():
    body = {"messages": ASK, "min_tokens": 0, "stop_token_ids": [], "skip_special_tokens": True}
    body |= {"use_beam_search": False, "length_penalty": 1.0, "echo": False, "top_k": -1}
    guided = {
        "json": {"type": "integer", "const": 7},
        "regex": "7",
        "choice": ["7"],
        "grammar": 'root ::= "7"',
    }
    with serving(create_app(model := fake_model(seed=0))) as http:
        for kind, source in guided.items():
            asked = body | {f"guided_{kind}": source, "thinking_token_budget": 5}
            assert said(http.post(CHAT, json=asked))[1] == "7"
        assert http.post(CHAT, json=asked | {"guided_regex": "7"}).status_code == 400
        assert (
            http.post(CHAT, json=body | {"min_tokens": 2}).json()["error"]["param"] == "min_tokens"
        )
    assert model.requests[0].options["reasoning_budget"] == 5


def test_a_completion_names_the_word_that_stopped_it():
    with serving(create_app(fake_model(["a, b; c"] * 2))) as http:
        stopped, whole = (
            http.post("/completion", json={"prompt": "x", "stop": it}).json()
            for it in (["c", ";"], [])
        )
    assert (stopped["content"], stopped["stopping_word"], whole["stopping_word"]) == (
        "a, b",
        ";",
        "",
    )


def test_a_completion_takes_all_of_llama_cpps_parameters_at_their_defaults():
    zero = "dynatemp_range n_indent n_keep n_cache_reuse presence_penalty frequency_penalty n_probs"
    zero += " dry_multiplier xtc_probability mirostat min_keep t_max_predict_ms"
    off = "stream ignore_eos return_tokens timings_per_token return_progress post_sampling_probs"
    body = dict.fromkeys(zero.split(), 0) | dict.fromkeys(off.split(), False)
    body |= {"stop": [], "logit_bias": [], "lora": [], "response_fields": [], "grammar": ""}
    body |= {"n_predict": -1, "seed": -1, "id_slot": -1, "n_cmpl": 1, "cache_prompt": True}
    body |= {"samplers": ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]}
    body |= {"dry_base": 1.75, "xtc_threshold": 0.1, "dynatemp_exponent": 1, "typical_p": 1}
    with serving(create_app(fake_model(["Hi."]))) as http:
        assert http.post("/completion", json=body | {"prompt": "a"}).json()["content"] == "Hi."


def test_infill_puts_the_texts_between_the_models_tokens(tmp_path):
    marks = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    with Model.load(reciting(tmp_path / "a.gguf", [b"x", b"y"], marks)) as model:
        expected = model.generate("ab", suffix="c", temperature=0)
        with serving(create_app(model)) as http:
            body = {"input_prefix": "a", "prompt": "b", "input_suffix": "c", "temperature": 0}
            answer = http.post("/infill", json=body | {"input_extra": []}).json()
    assert (answer["content"], answer["tokens_evaluated"]) == (expected.text, 6)


@pytest.mark.parametrize("schema", [None, ""])
def test_a_format_without_its_schema_never_gives_free_text(schema):
    flat = {"format": {"type": "json_schema", "schema": schema}}
    wrapped = {"type": "json_schema", "json_schema": {"schema": schema}}
    bodies = {
        CHAT: {"messages": ASK, "response_format": wrapped},
        "/v1/responses": {"input": ASK, "text": flat},
        "/v1/messages": {"messages": ASK, "max_tokens": 9, "output_config": flat},
    }
    with serving(create_app(model := fake_model(["{}"]))) as http:
        for path, body in bodies.items():
            is_missing = (path, schema) == (CHAT, None)
            cause = "needs json_schema.schema" if is_missing else "but its schema is"
            assert cause in http.post(path, json=body).json()["error"]["message"]
        any_object = {"type": "json_object", "schema": schema}
        http.post(CHAT, json={"messages": ASK, "response_format": any_object})
    assert not model.requests[0].options["grammar"].matches("Hello.")
