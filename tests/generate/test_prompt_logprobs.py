"""A prompt's own logprobs, against `logits`, in the API and as OpenAI's `echo`."""

import asyncio

import numpy as np
import pytest

import tiny
from rushlight import AsyncModel
from rushlight.server import create_app
from servers import events, serving

TOKENS = tiny.TOKENS[:150]


@pytest.fixture
def rows(model):
    logits = model.logits(TOKENS).astype(np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def test_each_token_but_the_first_has_its_logprob_and_alternatives(model, rows):
    options = {"prompt_logprobs": True, "logprobs": 3, "max_tokens": 2, "seed": 0}
    reply = model.generate(TOKENS, **options)
    first, *entries = reply.prompt_logprobs
    assert (first, [entry.id for entry in entries]) == (None, TOKENS[1:])
    assert [it.logprob for it in entries] == pytest.approx(rows[range(149), TOKENS[1:]], abs=1e-4)
    tops = [[it.id for it in entry.top_logprobs] for entry in entries]
    assert tops == np.argsort(-rows[:-1])[:, :3].tolist()
    assert asyncio.run(AsyncModel(model._loaded).generate(TOKENS, **options)) == reply
    assert model.generate(TOKENS, max_tokens=1).prompt_logprobs is None
    assert model.generate([5], prompt_logprobs=True, max_tokens=0).prompt_logprobs == [None]


@pytest.mark.parametrize("more", [0, 1])
def test_echo_puts_them_before_the_replys(model, rows, more):
    body = {"prompt": [TOKENS, TOKENS[:9]], "echo": True, "logprobs": 1, "max_tokens": more}
    with serving(create_app(model)) as http:
        choices = http.post("/v1/completions", json=body | {"ignore_eos": True}).json()["choices"]
    long, short = (choice["logprobs"] for choice in choices)
    assert [len(it["tokens"]) for it in (long, short)] == [150 + more, 9 + more]
    assert (long["token_logprobs"][0], long["top_logprobs"][0], long["text_offset"][0]) == (
        None,
        None,
        0,
    )
    assert long["token_logprobs"][1:150] == pytest.approx(rows[range(149), TOKENS[1:]], abs=1e-4)
    best = [max(it.values()) for it in long["top_logprobs"][1:]]
    assert best == pytest.approx(rows.max(-1)[: 149 + more], abs=1e-4)


@pytest.mark.parametrize("more", [0, 3])
def test_a_stream_echoes_the_same_logprobs_before_its_first_token(model, more):
    body = {"prompt": [TOKENS, TOKENS[:9]], "echo": True, "logprobs": 20, "max_tokens": more}
    body |= {"n": 2, "seed": 1, "ignore_eos": True}
    with serving(create_app(model)) as http:
        choices = http.post("/v1/completions", json=body).json()["choices"]
        *sent, _ = events(http.post("/v1/completions", json=body | {"stream": True}))
    for whole in choices:
        *parts, _ = (
            it for event in sent for it in event["choices"] if it["index"] == whole["index"]
        )
        assert "".join(it["text"] for it in parts) == whole["text"]
        for key, values in whole["logprobs"].items():
            assert [value for it in parts for value in it["logprobs"][key]] == values


def test_scoring_gets_its_one_token_even_if_that_is_the_end_token(model):
    """lm-evaluation-harness drops the last logprob, which therefore mustn't be the prompt's."""
    body = {"prompt": TOKENS[:9], "echo": True, "logprobs": 1, "max_tokens": 1}
    with serving(create_app(model)) as http:
        [choice] = http.post("/v1/completions", json=body | {"logit_bias": {2: 100}}).json()[
            "choices"
        ]
    assert model.generate(TOKENS[:9], logit_bias={2: 100}).tokens == []
    assert len(choice["logprobs"]["token_logprobs"]) == 10
    assert choice["text"] == model.detokenize(TOKENS[:9])
