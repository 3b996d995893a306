"""Guidance, typical sampling and Mirostat. The sampler's own tests check their distributions."""

import json
import math
import re
from itertools import islice

import numpy as np
import pytest

import samples
import tiny
from families import EXPECTED
from resuming import assert_resumes_at_every_chunk, stored
from rushlight import ContextLengthError, Grammar, Model

TRANSFORMERS = json.loads((EXPECTED / "tools.json").read_text())
UNCUT = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": True}
GUIDED = {
    "negative_prompt": tiny.TOKENS[100:170],
    "guidance_scale": 2.5,
    "seed": 1,
    "ignore_eos": True,
}


@pytest.mark.parametrize(
    ("case", "tokens"), list(zip(samples.GUIDANCE, TRANSFORMERS["guidance"], strict=True))
)
def test_guidance_agrees_with_transformers(exact, case, tokens):
    options = dict(zip(("guidance_scale", "negative_prompt", "repeat_penalty"), case, strict=True))
    greedy = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
    assert exact.generate(samples.GUIDED_PROMPT, **options, **greedy).tokens == tokens
    assert exact.generate(samples.GUIDED_PROMPT, **greedy).tokens != tokens


def test_both_sequences_go_in_one_batch_and_logprobs_are_the_prompts(model):
    reply = model.generate(tiny.TOKENS[:9], max_tokens=20, logprobs=3, **GUIDED)
    stats, plain = model.stats(), model.generate(tiny.TOKENS[:9], max_tokens=1, logprobs=3)
    assert (stats.steps, stats.prompts, stats.generated_tokens, stats.kv_bytes) == (20, 1, 20, 0)
    assert reply.logprobs[0].top_logprobs == plain.logprobs[0].top_logprobs


def test_a_scale_of_one_is_off_and_one_of_zero_is_the_negative_prompt(model):
    greedy, chat = {"temperature": 0, "max_tokens": 12}, samples.CHATS[0]
    for scale, same in ((1, "fox"), (0, chat)):
        guided = model.generate("fox", negative_prompt=chat, guidance_scale=scale, **greedy)
        assert guided.tokens == model.generate(same, **greedy).tokens


def test_guided_streams_are_the_same_under_load_and_in_one_context_of_memory(model, model_file):
    requests = [
        {"prompt": tiny.TOKENS[n : 60 + 9 * n], "max_tokens": 40, "logprobs": 1} | GUIDED | more
        for n, more in enumerate(
            [{}, {"guidance_scale": 1}, {"grammar": Grammar.regex("[a-f]+")}, {}]
        )
    ]
    alone = [model.generate(**request) for request in requests]
    assert re.fullmatch("[a-f]+", alone[2].text)
    tight = {"context_length": 128, "kv_memory": 128 * model.info.kv_bytes_per_token}
    for options in (tight, {"max_concurrency": 1, "batch_tokens": 1}, {"threads": 3}):
        with Model.load(model_file, **options) as other:
            snapshot = other.prefill(tiny.TOKENS[:50])
            streams = [other.stream(**request, snapshot=snapshot).start() for request in requests]
            assert [stream.result() for stream in reversed(streams)] == alone[::-1]
    with Model.load(model_file, **tight) as other, pytest.raises(ValueError, match="two contexts"):
        other.generate("fox", overflow="shift", **GUIDED)


@pytest.mark.parametrize(
    "options",
    [
        GUIDED | {"grammar": Grammar.regex("[a-zé]{9}")},
        {"guidance_scale": 3, "mirostat": 2, "mirostat_eta": 1.0, "seed": 2},
        {"mirostat": 1, "mirostat_tau": 2, "mirostat_eta": 1.0, "seed": 3},
        {"typical_p": 0.3, "seed": 4},
    ],
)
def test_each_resumes_at_every_chunk(model, options):
    assert_resumes_at_every_chunk(model, tiny.TOKENS[:9], max_tokens=16, **options)


def test_a_guided_stream_shifts_both_sequences_and_resumes_elsewhere(model_file):
    options = GUIDED | {"overflow": "shift", "max_tokens": 150, "mirostat": 2}
    with Model.load(model_file, context_length=80) as model:
        whole, stream = model.generate("fox", **options), model.stream("fox", **options)
        list(islice(stream, 100))
        snapshot = stored(stream)
        assert len(model.generate("fox", **GUIDED).tokens) == 80 - 70
    with Model.load(model_file, context_length=80) as model:
        resumed = model.resume(snapshot)
        assert model.resume(stored(resumed)).result().tokens == whole.tokens[100:]


def test_closing_a_guided_stream_frees_both_sequences(model, eventually):
    with model.stream("fox", **GUIDED) as stream:
        next(stream)
        eventually(lambda: model.stats().paused == 1)
        assert (model.stats().running, model.stats().waiting) == (0, 0)
    eventually(lambda: model.stats().kv_bytes == 0)


def test_typical_sampling_keeps_the_tokens_that_transformers_does(exact):
    options = UNCUT | {"typical_p": 0.05, "max_tokens": 1}
    drawn = {exact.generate(tiny.TOKENS[:34], seed=n, **options).tokens[0] for n in range(200)}
    assert sorted(drawn) == TRANSFORMERS["typical"]


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_makes_text_as_surprising_as_it_is_told(model, version):
    def bits(tau):
        options = UNCUT | {
            "mirostat": version,
            "mirostat_tau": tau,
            "max_tokens": 300,
            "logprobs": 0,
        }
        logprobs = model.generate("fox", seed=1, **options).logprobs
        return -np.mean([entry.logprob for entry in logprobs[100:]]) / math.log(2)

    assert bits(1) + 0.3 < bits(3) < bits(5) - 0.3


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"negative_prompt": "no"}, ValueError, "needs a guidance_scale"),
        ({"negative_prompt": 5, "guidance_scale": 2}, TypeError, "negative_prompt"),
        ({"negative_prompt": [999], "guidance_scale": 2}, ValueError, "out of range"),
        ({"negative_prompt": [1] * 2048, "guidance_scale": 2}, ContextLengthError, "2048"),
        ({"guidance_scale": math.nan}, ValueError, "guidance_scale"),
        ({"guidance_scale": 3e38}, ValueError, "too large"),
        ({"typical_p": 1.5}, ValueError, "typical_p"),
        ({"mirostat": 3}, ValueError, "mirostat"),
        ({"mirostat": 2, "mirostat_eta": -1}, ValueError, "mirostat_eta"),
    ],
)
def test_a_wrong_option_is_named(model, options, error, cause):
    with pytest.raises(error, match=cause):
        model.generate("red fox", **options)
