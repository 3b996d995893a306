"""The CUDA executor against the CPU executor, with `==`.

test_simulated.py runs this file on the simulated GPU. On a machine with a real one, name it:
`pytest tests/cuda/on_gpu.py`.
"""

import logging
from itertools import islice

import numpy as np
import pytest
import safetensors

import adapters
import simulated_gpu
import tiny
from families import VARIANTS, family
from grid_models import write_mixed
from query_scale import ministral
from rushlight import Grammar, Model, Snapshot
from rushlight._cli import main
from rushlight._cli.doctor import cuda as doctor
from rushlight._cli.random_families import Sizes, llama

PAGE_BYTES = 256 * 32
only_simulated = pytest.mark.skipif(
    not simulated_gpu.is_active(), reason="reads the simulated driver's counters"
)


@pytest.fixture(autouse=True)
def compiled_kernels(cache, tmp_path_factory):
    """Each test has a cache of its own, but all share the kernels."""
    shared = simulated_gpu.build() / "cache" if simulated_gpu.is_active() else None
    kernels = (shared or tmp_path_factory.getbasetemp()) / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    cache.mkdir()
    (cache / "kernels").symlink_to(kernels)


def on_both(source, scenario, **options):
    """Runs a scenario on each executor, demands equal results, and returns them."""
    with Model.load(source, **options) as cpu:
        expected = scenario(cpu)
    with Model.load(source, device="cuda", **options) as model:
        assert (model.info.device, model.info.kernels) == ("cuda", "cuda")
        assert scenario(model) == expected
    return expected


def observed(reply):
    """All that a reply says about its logits and its use of the cache."""
    usage = reply.usage
    return reply.tokens, reply.logprobs, usage.cached_tokens, usage.shifted_tokens


def together(streams):
    return [observed(stream.result()) for stream in [stream.start() for stream in streams]]


def every_logprob(count, seed):
    return {"max_tokens": count, "seed": seed, "ignore_eos": True, "logprobs": 999}


def tensors(snapshot):
    """The bytes of each, but for the checksums: one is of the header, which names the device."""
    stored = safetensors.deserialize(bytes(snapshot.to_bytes()))
    return {name: tensor["data"] for name, tensor in stored if name != "checksums"}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_family_through_batches_cache_hits_and_snapshots(name, tmp_path):
    def scenario(model):
        snapshot = model.prefill(tiny.TOKENS[:258], cache_salt="kept")
        restored = Snapshot.from_buffer(snapshot.to_bytes())
        streams = [
            model.stream(tiny.TOKENS[:263], cache_salt="kept", **every_logprob(4, 1)),
            model.stream(tiny.TOKENS[:270], snapshot=restored, **every_logprob(4, 2)),
            model.stream(tiny.TOKENS[9:12], **every_logprob(4, 3)),
        ]
        replies = together(streams)
        assert [cached for _, _, cached, _ in replies] == [258, 258, 0]
        return replies, tensors(snapshot), model.logits(tiny.TOKENS[:40]).tolist()

    # Odd sizes can't be quantized, and go through the F32 kernels.
    quantize = None if "odd" in name else "q8_0"
    source = family(name).write_folder(tmp_path / "model")
    on_both(source, scenario, quantize=quantize, context_length=512, batch_tokens=150)


@pytest.mark.parametrize("name", tiny.VARIANTS)
def test_every_kind_of_llama(name, tmp_path):
    path = tiny.Tiny(tiny.VARIANTS[name]).write_gguf(tmp_path / "model.gguf")
    on_both(path, lambda model: observed(model.generate(tiny.TOKENS[:80], **every_logprob(3, 0))))


@pytest.mark.parametrize("recipe", ["f16", "q4_0", "q4_k_m", "q5_k_m"])
def test_files_that_mix_formats_and_have_many_segments(recipe, tmp_path):
    """13 segments are more than a block has warps for."""
    sizes = {"hidden_size": 256, "intermediate_size": 13 * 1024 - 256, "num_hidden_layers": 1}
    source = tiny.Tiny(sizes).write_folder(tmp_path / "model")

    def scenario(model):
        return [model.logits(tiny.TOKENS[:count]).tolist() for count in (1, 10)]

    on_both(source, scenario, quantize=recipe)


def test_a_file_with_every_vector_quantized_format(tmp_path):
    def scenario(model):
        return [model.logits(tiny.TOKENS[:count]).tolist() for count in (1, 10)]

    on_both(write_mixed(tmp_path / "model.gguf"), scenario)


def test_queries_that_grow_with_their_position(tmp_path):
    source = ministral().write_folder(tmp_path / "model")
    on_both(
        source, lambda model: observed(model.generate(tiny.TOKENS[:126], **every_logprob(5, 0)))
    )


def test_a_row_that_is_wider_than_the_norm_stages(tmp_path):
    sizes = {"hidden_size": 4200, "head_dim": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    source = tiny.Tiny(sizes).write_folder(tmp_path / "model")
    on_both(source, lambda model: model.logits(tiny.TOKENS[:3]).tolist())


@pytest.mark.parametrize("name", ["all", "deepseek", "qwen35", "gemma4-e"])
def test_adapters(name, tmp_path):
    adapter = adapters.VARIANTS[name]()
    source = adapter.base.write_folder(tmp_path / "model")
    options = {"lora": adapter.write_folder(tmp_path / "adapter"), "quantize": "q8_0"}
    on_both(source, lambda model: model.logits(tiny.TOKENS[:40]).tolist(), **options)


@pytest.mark.parametrize("name", ["qwen3", "qwen35", "gemma4-e"])
def test_embeddings(name, tmp_path):
    texts = [tiny.TOKENS[:50], tiny.TOKENS[5:6], tiny.TOKENS[20:43]]

    def scenario(model):
        return [model.embed(texts, pooling=pooling).tolist() for pooling in ("mean", "last")]

    on_both(family(name).write_folder(tmp_path / "model"), scenario, batch_tokens=37)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("name", ["qwen3", "gemma4-dense", "deepseek-v2-lite"])
def test_context_shifts_in_either_type_of_cache(name, kv_type, tmp_path):
    def scenario(model):
        options = {"overflow": "shift", "keep_tokens": 7, **every_logprob(12, 0)}
        return observed(model.generate(tiny.TOKENS[:94], **options))

    source = family(name).write_folder(tmp_path / "model")
    *_, shifted = on_both(source, scenario, context_length=100, kv_type=kv_type)
    assert shifted > 0


@pytest.mark.parametrize("name", ["qwen3", "qwen35-moe", "lfm3"])
def test_drafts_that_are_accepted_and_rejected(name, tmp_path):
    schema = {"type": "array", "items": {"enum": ["a long text", "a long word"]}, "minItems": 4}

    def scenario(model):
        options = {"response_format": schema | {"maxItems": 4}, "logprobs": 999}
        replies = together([model.stream([5, seed], seed=seed, **options) for seed in (1, 2)])
        assert model.stats().accepted_tokens > 0
        return [reply[:2] for reply in replies]

    on_both(family(name).write_folder(tmp_path / "model"), scenario)


@pytest.mark.parametrize(
    "limits", [{"max_concurrency": 2}, {"kv_memory": 5 * PAGE_BYTES}, {"batch_tokens": 11}], ids=str
)
def test_streams_that_wait_or_are_preempted_equal_their_solo_runs(model_file, limits):
    prompts = [tiny.TOKENS[start:end] for start, end in [(0, 90), (0, 40), (7, 8), (9, 45)]]
    with Model.load(model_file) as cpu:
        alone = [cpu.generate(it, **every_logprob(30, n)) for n, it in enumerate(prompts)]
    with Model.load(model_file, device="cuda", **limits) as model:
        replies = together(
            [model.stream(it, **every_logprob(30, n)) for n, it in enumerate(prompts)]
        )
    assert [reply[:2] for reply in replies] == [observed(reply)[:2] for reply in alone]


@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")], ids=" to ".join)
@pytest.mark.parametrize("name", ["gemma3", "qwen35", "lfm3"])
def test_a_stream_goes_on_from_its_snapshot_on_the_other_executor(name, devices, tmp_path):
    source = family(name).write_folder(tmp_path / "model")
    maker, taker = (Model.load(source, device=device) for device in devices)
    with maker, taker:
        stream = maker.stream(tiny.TOKENS[:60], **every_logprob(12, 0))
        list(islice(stream, 5))
        snapshot = Snapshot.from_buffer(stream.snapshot().to_bytes())
        assert taker.resume(snapshot).result().logprobs == stream.result().logprobs[5:]
        assert taker.stats().prefill_tokens == 1


@pytest.mark.parametrize("offset", [0, 1024], ids=["in a key", "in a value"])
def test_a_nan_in_a_forged_snapshot_is_an_error_and_reaches_nobody_else(model_file, offset):
    with Model.load(model_file, device="cuda", kv_memory=3 * PAGE_BYTES) as model:
        expected = observed(model.generate([5], **every_logprob(70, 0)))
        snapshot = model.prefill(tiny.TOKENS[:64], cache_salt="maker")
        data = bytearray(snapshot.to_bytes())
        start = 8 + int.from_bytes(data[:8], "little") + offset
        data[start : start + 2] = b"\x00\x7e"
        forged = Snapshot.from_buffer(data, verify=False)
        with pytest.raises(Exception, match="NaN"):
            model.generate(tiny.TOKENS[:70], snapshot=forged)
        assert observed(model.generate([5], **every_logprob(70, 0))) == expected


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model with 20,000 tokens, each of which is some text."""
    pieces = [b"%05d" % number for number in range(20_000 - 263)]
    source = tiny.Tiny({"num_hidden_layers": 1}, tiny.byte_level(*pieces))
    return source.write_gguf(tmp_path_factory.mktemp("wide") / "wide.gguf", "Q8_0")


SELECTED = {
    "greedy": {"temperature": 0},
    "top-k": {"temperature": 3.0, "top_k": 60, "top_p": 1.0, "min_p": 0.0},
    "penalties": {"temperature": 0, "repeat_penalty": 1.5, "presence_penalty": 9.0},
    "grammar": {"temperature": 3.0, "grammar": Grammar.regex("(1[0-9]{3}7)+")},
}
WHOLE = {
    "no top-k": {"top_k": 0},
    "a raised token": {"temperature": 0, "logit_bias": {19_000: 4.0}},
    "logprobs": {"logprobs": 3},
}


@pytest.mark.parametrize("options", (SELECTED | WHOLE).values(), ids=SELECTED | WHOLE)
def test_sampling_from_candidates_changes_no_token(wide, options):
    def scenario(model):
        common = {"max_tokens": 4, "ignore_eos": True}
        streams = [model.stream([9, seed], seed=seed, **common, **options) for seed in range(3)]
        return [
            reply[:2]
            for reply in together([*streams, model.stream([3], top_k=0, seed=0, **common)])
        ]

    on_both(wide, scenario)


def test_a_row_whose_logits_all_tie_is_downloaded_whole(tmp_path):
    source = tiny.Tiny(vocabulary=tiny.byte_level(*(b"%04d" % number for number in range(900))))
    source.weights["lm_head.weight"][:] = 0

    def scenario(model):
        return model.generate([4], max_tokens=5, seed=1, ignore_eos=True).tokens

    assert len(set(on_both(source.write_folder(tmp_path / "model"), scenario))) > 1


@only_simulated
@pytest.mark.parametrize("name", SELECTED)
def test_a_decoding_step_is_one_upload_one_graph_and_a_few_candidates(wide, name):
    counters = simulated_gpu.counters()
    with Model.load(wide, device="cuda", drafting=False) as model:

        def generate(salt):
            options = {"max_tokens": 8, "ignore_eos": True, "seed": 1, **SELECTED[name]}
            model.generate([9], cache_salt=salt, **options)

        # The second use of a layout makes its graph. A state's first mask is slow, and a pass that
        # overtakes it has another layout; with one seed, only the first request meets new states.
        generate("first"), generate("second")
        before = simulated_gpu.Counters.from_buffer_copy(counters)
        generate("third")
        assert counters.launches == before.launches
        assert counters.graph_launches - before.graph_launches == 8
        assert counters.uploads - before.uploads == 8
        assert counters.downloaded_bytes - before.downloaded_bytes < 8 * 5000


@only_simulated
def test_weights_go_up_in_pieces_and_all_memory_comes_back(tmp_path):
    counters = simulated_gpu.counters()
    path = llama(Sizes(layers=1, hidden=1024, vocabulary=30_000)).write(tmp_path / "model.gguf")
    before, counters.largest_upload = counters.allocated_bytes, 0
    with Model.load(path, device="cuda") as model:
        allocated = counters.allocated_bytes - before
        snapshot = model.prefill([1, 2, 3])
    assert counters.largest_upload < 9 << 20 < 60 << 20 < allocated
    assert counters.allocated_bytes == before
    assert snapshot.tokens


def test_a_mask_that_is_computed_during_the_pass_gives_the_same_text(tmp_path):
    slow = 'root ::= x{20}\nx ::= [a-m] y? y? | [e-z] y "c"?\ny ::= [a-z] | [a-h] [a-z] y?'
    words = [bytes([a, b, c]) for a in b"abefgh" for b in b"abcdefgxyz" for c in b"acegikmoqs"]
    source = tiny.Tiny(vocabulary=tiny.byte_level(*words)).write_folder(tmp_path / "model")

    def scenario(model):
        # Each grammar is new, so that no mask is known from the other executor's run.
        grammar = Grammar.gbnf(f"{slow}\n# {model.info.device}")
        streams = [model.stream([n], grammar=grammar, max_tokens=15, seed=n) for n in range(3)]
        return together(streams)

    on_both(source, scenario)


def test_auto_takes_the_gpu_unless_the_model_does_not_fit(model_file, caplog):
    with caplog.at_level(logging.INFO, "rushlight"):
        with Model.load(model_file, device="auto") as model:
            assert model.info.device == "cuda"
        assert "compute capability" in caplog.text
        with Model.load(model_file, device="auto", kv_memory=1 << 40) as model:
            assert model.info.device == "cpu"
            assert np.isfinite(model.logits([1, 2])).all()
    assert "the CPU after all: cuda has" in caplog.text


def test_the_doctor_passes_it_and_times_it(monkeypatch, capsys):
    small = llama(Sizes())
    monkeypatch.setattr("rushlight._cli.doctor._large_sizes", lambda layers: Sizes(layers=layers))
    monkeypatch.setattr(doctor, "timed_models", lambda layers: {"Small": small})
    monkeypatch.setattr(doctor, "BENCH_FLAGS", ["-p", "4", "-n", "3", "-r", "1"])
    assert main(["doctor", "--device", "cuda", "--speed", "--layers", "1"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    checks = ["product of IQ4_XS", "attention of 512", "a tiny Qwen3.5", "a large model"]
    assert {f"{check} ok" for check in checks} < set(lines)
    start = lines.index("Small, 32 at a time")
    assert [line.split()[0] for line in lines[start + 2 :]] == ["prefill", "decode", "limit"]
