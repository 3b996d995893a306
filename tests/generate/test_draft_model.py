"""`draft_model=`: it changes no answer, and is used only while it pays."""

import random
from contextlib import ExitStack

import numpy as np
import pytest

import tiny
from families import family
from rushlight import DeviceError, Grammar, Model, ModelLoadError, convert

EXACT = {"max_tokens": 100, "ignore_eos": True, "logprobs": 1}
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 259), k=count)


@pytest.fixture
def pair(tmp_path):
    """Loads a model without and with a draft model, which by default is its own quantized copy."""
    with ExitStack() as stack:

        def load(name, draft=None, **options):
            folder = family(name).write_folder(tmp_path / "model")
            if draft is None:
                convert(folder, draft := tmp_path / "draft.gguf", quantize="q8_0")
            options = {"context_length": 1024} | options
            plain = stack.enter_context(Model.load(folder, context_length=1024, drafting=False))
            return plain, stack.enter_context(Model.load(folder, draft_model=draft, **options))

        yield load


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "qwen35", "gemma4-e", "lfm2"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_good_draft_model_saves_steps_and_changes_nothing(pair, name, temperature):
    plain, drafted = pair(name)
    for seed in range(3):
        ask = EXACT | {"seed": seed, "temperature": temperature}
        assert drafted.generate(tokens(20, seed), **ask) == plain.generate(tokens(20, seed), **ask)
    # A random model's likeliest tokens nearly tie, so its copy often samples another.
    assert drafted.stats().steps < (1 if temperature else 0.9) * plain.stats().steps
    assert drafted.stats().kv_bytes == 0


def test_streams_with_every_option_equal_their_solo_runs_in_the_least_memory(pair):
    context = {"context_length": 256}
    plain, roomy = pair("gemma3", **context)
    least = 2 * sum(group.bytes for group in roomy.info.cache_groups)
    with pytest.raises(ValueError, match=f"needs {least}"):
        pair("gemma3", kv_memory=least - 1, **context)
    tight = pair("gemma3", kv_memory=least, **context)[1]
    shortened = pair("gemma3", kv_memory=least, context_length=None)[1]
    assert shortened.info.context_length == 256
    asks = [{}, {"grammar": Grammar.regex("[a-c]{40}")}, {"guidance_scale": 2}, {"mirostat": 2}]
    asks = [EXACT | {"seed": 1} | ask for ask in [*asks, {"repeat_penalty": 1.5}]]
    streams = [tight.stream(tokens(30, n), **ask).start() for n, ask in enumerate(asks)]
    for n, (stream, ask) in enumerate(zip(streams, asks, strict=True)):
        assert stream.result() == plain.generate(tokens(30, n), **ask)
    stats = tight.stats()
    assert 0 < stats.cache_bytes <= tight.info.kv_memory == least


def test_it_backs_off_from_a_draft_model_that_is_always_wrong(pair, tmp_path):
    other = family("qwen3")
    rng = np.random.default_rng(1)
    other.weights = {name: rng.permutation(values) for name, values in other.weights.items()}
    convert(
        other.write_folder(tmp_path / "other"), draft := tmp_path / "other.gguf", quantize="q8_0"
    )
    plain, drafted = pair("qwen3", draft)
    ask = EXACT | {"max_tokens": 600, "seed": 0, "temperature": 2, "min_p": 0, "top_k": 0}
    assert drafted.generate(tokens(9), **ask) == plain.generate(tokens(9), **ask)
    assert 0 < drafted.stats().drafted_tokens < 60


def test_a_short_reply_to_a_long_prompt_never_runs_the_draft_model(pair):
    plain, drafted = pair("qwen3")
    for model in (plain, drafted):
        model.generate(tokens(900), **EXACT | {"max_tokens": 10, "seed": 0})
    assert drafted.stats().cache_bytes == plain.stats().cache_bytes
    drafted.generate(tokens(9, 1), **EXACT | {"max_tokens": 10, "seed": 0})
    assert drafted.stats().accepted_tokens > 0


def test_what_it_cannot_work_with_is_refused_by_name(pair, model_file, tmp_path):
    other = tiny.Tiny(vocabulary=tiny.sentence_piece()).write_folder(tmp_path / "other")
    with pytest.raises(ModelLoadError, match=r"draft_model has another vocabulary: token \d+ is"):
        Model.load(model_file, draft_model=other)
    with pytest.raises(ValueError, match="drafting=False"):
        pair("qwen3", drafting=False)
    with pytest.raises(DeviceError, match="can't do draft_model"):
        pair("qwen3", device="candle-cpu")
    with pytest.raises(ModelLoadError, match="absent"):
        pair("qwen3", "./absent.gguf")


@pytest.mark.hub
def test_a_trained_draft_model_gives_the_same_tokens(tmp_path):
    convert(SMALL, draft := tmp_path / "draft.gguf", quantize="q4_0")
    # On a CPU without byte dot products, catching up on a longer prompt wouldn't pay for this pair.
    ask = "The sky is blue because"
    with (
        Model.load(SMALL, drafting=False) as plain,
        Model.load(SMALL, draft_model=draft) as drafted,
    ):
        for options in ({"temperature": 0}, {}):
            options |= {"seed": 1, "max_tokens": 40}
            assert drafted.generate(ask, **options) == plain.generate(ask, **options)
        assert drafted.stats().accepted_tokens > 10
