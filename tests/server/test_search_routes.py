"""Embedding and reranking over HTTP and on the command line, beside a chat model."""

import json

import pytest

import encoders
from rushlight import Model
from rushlight._cli import main
from rushlight.server import Limits, create_app
from servers import serving
from tool_calls import ASK

DOCUMENTS, LONG = ["the red fox", "a text", "fox", "the fox and the fox"], "the fox " * 300
RANK = {"model": "rerank", "query": "the fox", "documents": DOCUMENTS}


@pytest.fixture(scope="module")
def sources(model_file, tmp_path_factory):
    made = {
        "embed": encoders.TinyEncoder("bert", files=encoders.prompts()),
        "rerank": encoders.RERANKERS["bert reranker"](),
    }
    folders = {name: it.write_folder(tmp_path_factory.mktemp(name)) for name, it in made.items()}
    return {"chat": model_file, "embed": folders["embed"], "rerank": str(folders["rerank"])}


@pytest.fixture(scope="module")
def http(sources):
    # An encoder could take neither of these options.
    options = {"context_length": 4096, "draft_model": sources["chat"]}
    with serving(create_app(sources, limits=Limits(body_bytes=20_000), **options)) as http:
        yield http


@pytest.fixture(scope="module")
def reranker(sources):
    with Model.load(sources["rerank"]) as model:
        yield model


def scores(answer):
    return [(it["index"], it["relevance_score"]) for it in answer.json()["results"]]


def test_a_decoders_options_apply_to_it_alone(http):
    cards = http.get("/v1/models").json()["data"]
    assert [it["max_model_len"] for it in cards] == [4096, 400, 400]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_documents_come_back_best_first(http, reranker, path):
    before = reranker.stats().prompt_tokens
    expected = [(it.index, it.score) for it in reranker.rerank("the fox", DOCUMENTS)]
    answer = http.post(path, json=RANK)
    assert scores(answer) == expected
    assert answer.json()["usage"]["total_tokens"] == reranker.stats().prompt_tokens - before > 0
    assert all(
        it["document"] == {"text": DOCUMENTS[it["index"]]} for it in answer.json()["results"]
    )
    objects = {
        "documents": [{"text": it} for it in DOCUMENTS],
        "top_n": 2,
        "return_documents": False,
    }
    answer = http.post(path, json=RANK | objects)
    assert (scores(answer), "document" in answer.json()["results"][0]) == (expected[:2], False)


@pytest.mark.parametrize(
    "cut", [{"truncate": True}, {"truncation": True}, {"truncate_prompt_tokens": -1}]
)
def test_a_long_document_is_cut_on_request(http, reranker, cut):
    [expected] = reranker.rerank("the fox", [LONG], truncate=True, instruction="a ")
    body = RANK | {"documents": [LONG], "instruction": "a "} | cut
    assert scores(http.post("/v1/rerank", json=body)) == [(0, expected.score)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"query": None}, "query is missing"),
        ({"documents": "a"}, "documents must be"),
        ({"documents": []}, "from 1 to 2048"),
        ({"documents": ["a", {"image": "b"}]}, "documents[1]"),
        ({"documents": ["a", LONG]}, "document 1"),
        ({"documents": ["a"] * 99, "query": "b" * 300}, "limit of 20000"),
        ({"top_n": 0}, "top_n"),
        ({"max_tokens_per_doc": 5}, "'max_tokens_per_doc' is not supported"),
        ({"rank_fields": ["title"]}, "rank_fields"),
        ({"model": "embed"}, "is no reranker"),
        ({"model": "chat"}, "is no reranker"),
    ],
)
def test_a_bad_request_to_rerank_is_refused(http, change, cause):
    answer = http.post("/v1/rerank", json=RANK | change)
    assert (answer.status_code, cause in answer.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    "options", [{"prompt_name": "query"}, {"prompt": "a "}, {"truncate": True}]
)
def test_embedding_takes_prompts_and_truncation(http, sources, options, capsys):
    text = LONG if "truncate" in options else "fox"
    with Model.load(sources["embed"]) as model:
        expected = model.embed(text, normalize=True, **options).tolist()
    answer = http.post("/v1/embeddings", json={"model": "embed", "input": text} | options)
    assert answer.json()["data"][0]["embedding"] == expected
    [(name, value)] = options.items()
    flags = [f"--{name.replace('_', '-')}", *[value] * (value is not True)]
    assert main(["embed", str(sources["embed"]), text, *flags]) == 0
    assert json.loads(capsys.readouterr().out) == expected


def test_the_command_prints_the_best_texts(sources, reranker, capsys):
    assert main(["rerank", sources["rerank"], "the fox", *DOCUMENTS, "--top-n", "2"]) == 0
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == [
        {"index": it.index, "score": it.score, "text": DOCUMENTS[it.index]}
        for it in reranker.rerank("the fox", DOCUMENTS, top_n=2)
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_an_encoder_says_that_it_cannot_generate(http, stream):
    for path, body in {
        "/v1/chat/completions": {"messages": ASK},
        "/v1/responses": {"input": "a"},
        "/v1/messages": {"messages": ASK, "max_tokens": 1},
        "/v1/completions": {"prompt": "a", "echo": True, "logprobs": 1},
        "/completion": {"prompt": "a", "grammar": 'root ::= "a"'},
    }.items():
        answer = http.post(path, json=body | {"model": "embed", "stream": stream})
        assert (answer.status_code, "is an encoder" in answer.text) == (400, True), answer.text


def test_an_encoder_tokenizes_and_has_metrics(http):
    tokens = http.post("/tokenize", json={"model": "embed", "content": "the fox"}).json()
    assert http.post("/detokenize", json={"model": "embed"} | tokens).json() == {
        "content": "the fox"
    }
    assert 'rushlight_running{model="rerank"} 0.0' in http.get("/metrics").text
