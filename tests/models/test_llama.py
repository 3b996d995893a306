"""The forward pass against transformers, and against itself however the work is divided."""

import numpy as np
import pytest

import samples
import tiny
from families import EXPECTED
from rushlight import Model, _core

LOGITS = dict(np.load(EXPECTED / "logits.npz"))


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=-1, keepdims=True)


@pytest.mark.parametrize("container", ["safetensors", "gguf"])
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logits_match_transformers(variant, container, tmp_path):
    source = tiny.Tiny(tiny.VARIANTS[variant])
    write = source.write_gguf if container == "gguf" else source.write_folder
    with Model.load(write(tmp_path / "model")) as model:
        logits = model.logits(tiny.TOKENS)
    assert (logits.dtype, logits.shape) == (np.float32, (300, model.info.vocab_size))
    # The cache holds keys and values in half precision.
    np.testing.assert_allclose(logits[tiny.POSITIONS], LOGITS[variant], atol=0.01)


@pytest.fixture(scope="module", params=["f16", "q8_0", "q4_k_m"])
def load(request, tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 288}
    folder = tiny.Tiny(sizes).write_folder(tmp_path_factory.mktemp("wide"))
    return lambda **options: Model.load(folder, quantize=request.param, **options)


def test_logits_are_identical_across_threads_chunks_and_kernels(load):
    with load(threads=1, batch_tokens=512) as model:
        expected = model.logits(tiny.TOKENS)
    settings = [
        {"threads": 2, "batch_tokens": 1},
        {"threads": 3, "batch_tokens": 7},
        {"threads": 8, "batch_tokens": 100, "max_concurrency": 100},
        *({"kernels": kernels} for kernels in _core.available_kernels()),
    ]
    for options in settings:
        with load(**options) as model:
            assert np.array_equal(model.logits(tiny.TOKENS), expected), options


def test_logits_are_identical_among_any_neighbours(load):
    with load(batch_tokens=48) as model:
        expected = model.logits(tiny.TOKENS)
        options = {"max_tokens": 40, "ignore_eos": True, "seed": 1, "logprobs": 3}
        prompts = [tiny.TOKENS[:length] for length in (290, 1, 130, 33, 250)]
        alone = [model.generate(prompt, **options) for prompt in prompts]
        steps_alone = model.stats().steps

        streams = [model.stream(prompt, **options).start() for prompt in prompts]
        assert np.array_equal(model.logits(tiny.TOKENS), expected)
        assert [stream.result() for stream in streams] == alone
        assert model.stats().steps - steps_alone < steps_alone, "the requests must share batches"


def test_logprobs_while_decoding_are_those_of_the_logits(model):
    reply = model.generate([5, 6], max_tokens=300, temperature=2, ignore_eos=True, logprobs=4)
    expected = log_softmax(model.logits([5, 6, *reply.tokens])[1:-1])
    for entry, token, row in zip(reply.logprobs, reply.tokens, expected, strict=True):
        assert (entry.id, entry.logprob) == (token, pytest.approx(row[token], abs=1e-5))
        assert [top.id for top in entry.top_logprobs] == np.argsort(-row, stable=True)[:4].tolist()


@pytest.mark.hub
@pytest.mark.parametrize(("quantize", "tolerance"), [("f16", 0.005), (None, 0.03), ("q8_0", 0.2)])
def test_a_trained_model_matches_transformers(expected, quantize, tolerance):
    """Its own BF16 weights are multiplied by activations that are rounded to BF16 too."""
    record = expected["smollm"]
    with Model.load(samples.SMOLLM, quantize=quantize) as model:
        assert model.info.kernels == _core.available_kernels()[0]
        reply = model.generate(samples.CHATS[0], temperature=0, max_tokens=7)
        logprobs = log_softmax(model.logits(record["chats"][0]))
    assert (reply.text, reply.tokens) == ("The capital of France is Paris.", record["greedy"][:7])
    top = np.take_along_axis(logprobs, np.array(record["top_ids"]), axis=1)
    assert np.abs(top - record["top_logprobs"]).mean() < tolerance
