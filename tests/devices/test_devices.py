"""The candle executor, on its CPU device and on Metal if that is here, against the CPU executor.

A grammar fixes the tokens of each request, so that whole distributions can be compared.
"""

import logging
import re
from itertools import islice

import gguf
import numpy as np
import pytest

import samples
import tiny
from families import POSITIONS, VARIANTS, can_shift, family, kl
from platforms import on_posix
from recorded import BOUND, LOGITS
from rushlight import DeviceError, Grammar, Model, Snapshot, _core
from rushlight._cli import main
from scripts import run_script

# For weights in single precision. Near ties between experts can fall either way.
NEAR, NEAR_WITH_EXPERTS = 1e-5, 2e-3
# Each executor rounds the input of a quantized matmul in its own way.
QUANTIZED = 5e-3
PAGE_BYTES = 256 * 32
PROSE = (
    "The ferry left the island twice a day, at seven and at four, unless the wind was in the east. "
    "On those days the harbour master chalked a cross on the door of his hut, and the people who "
    "had come down with their bags went home again. Nobody complained. The baker made fewer "
    "loaves, the teacher set the children to drawing maps, and the doctor, who lived on the "
    "mainland, gave his advice by telephone. When the wind turned, the harbour master wiped the "
    "cross from the door, and the ferry brought three days of letters at once."
)


def is_here(name):
    try:
        return bool(_core.Device(name))
    except DeviceError:
        return False


GPUS = ["metal"] * is_here("metal")
pytestmark = pytest.mark.parametrize("device", ["candle-cpu", *GPUS])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.Tiny().write_gguf(tmp_path_factory.mktemp("devices") / "tiny.gguf")


def fixed(count, start=0):
    """Options that make a stream write certain tokens, and report every token's logprob."""
    tokens = [3 + 32 + token % 95 for token in tiny.TOKENS[start : start + count]]  # In ASCII.
    grammar = Grammar.gbnf("root ::= " + " ".join(f"<[{token}]>" for token in tokens))
    return {"grammar": grammar, "logprobs": 999}


def rows(*replies):
    entries = [entry.top_logprobs for reply in replies for entry in reply.logprobs]
    return np.array([[it.logprob for it in sorted(top, key=lambda it: it.id)] for top in entries])


def assert_near(expected, found, bound=NEAR):
    assert [reply.tokens for reply in found] == [reply.tokens for reply in expected]
    for ours, theirs in zip(found, expected, strict=True):
        each = sorted(map(kl, rows(theirs), rows(ours)))
        # One token that goes to another expert would outweigh all the rest of a short reply.
        assert np.mean(each[:-1] if bound == NEAR_WITH_EXPERTS else each) < bound


def on_both(path, device, scenario, bound=NEAR, **options):
    """Runs a scenario on the CPU executor and on the device, and returns the device's replies."""
    with Model.load(path, **options) as cpu, Model.load(path, device=device, **options) as model:
        expected, found = scenario(cpu), scenario(model)
    assert_near(expected, found, bound)
    return found


@pytest.mark.parametrize("name", VARIANTS)
def test_every_architecture_matches_transformers_and_the_cpu(device, name, tmp_path):
    path = family(name).write_folder(tmp_path)
    bound = NEAR_WITH_EXPERTS if "moe" in name or "deepseek" in name else NEAR
    with Model.load(path, device=device, context_length=512, batch_tokens=37) as model:
        assert (model.info.device, model.info.kernels) == (device, "candle")
        assert kl(LOGITS[name], model.logits(tiny.TOKENS)[POSITIONS]) < BOUND
        snapshot = Snapshot.from_buffer(model.prefill(tiny.TOKENS[:70]).to_bytes())

    overflow, last, shifted = ("shift", 95, 48) if can_shift(name) else ("stop", 85, 0)

    def scenario(model):
        streams = [
            model.stream(tiny.TOKENS[:end], snapshot=snapshot, overflow=overflow, **fixed(12, end))
            for end in (1, 45, 75, last)
        ]
        return [stream.result() for stream in [stream.start() for stream in streams]]

    replies = on_both(path, device, scenario, bound, context_length=100)
    assert replies[-1].usage.shifted_tokens == shifted
    assert replies[2].usage.cached_tokens >= 70


@pytest.mark.parametrize("name", tiny.VARIANTS)
def test_every_kind_of_llama_matches_the_cpu(device, name, tmp_path):
    path = tiny.Tiny(tiny.VARIANTS[name]).write_gguf(tmp_path / "model.gguf")
    on_both(path, device, lambda model: [model.generate(tiny.TOKENS, **fixed(5))])


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q5_1", "MXFP4"])
def test_weights_keep_their_format_unless_candle_lacks_it(device, kind, tmp_path, caplog):
    path = tiny.Tiny().write_gguf(tmp_path / "model.gguf", kind)
    assert gguf.GGUFReader(path).tensors[0].tensor_type.name == kind
    with caplog.at_level(logging.INFO, "rushlight"):
        on_both(path, device, lambda model: [model.generate(tiny.TOKENS, **fixed(20))], QUANTIZED)
    assert ("no MXFP4, so those weights became Q8_0" in caplog.text) == (kind == "MXFP4")
    assert "switched off" not in caplog.text


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-v2-lite"])
def test_quantized_experts_and_heads_match_the_cpu(device, name, tmp_path):
    path = family(name).write_folder(tmp_path)
    with Model.load(path, quantize="q8_0") as cpu:
        expected = cpu.logits(tiny.TOKENS)
    with Model.load(path, quantize="q8_0", device=device) as model:
        assert kl(expected, model.logits(tiny.TOKENS)) < 2 * QUANTIZED


@pytest.mark.parametrize(
    "limits",
    [{}, {"max_concurrency": 2}, {"kv_memory": 12 * PAGE_BYTES}, {"batch_tokens": 11}],
    ids=str,
)
def test_batched_streams_are_near_their_solo_runs(device, path, limits):
    prompts = [
        tiny.TOKENS[start:end] for start, end in [(0, 290), (0, 40), (7, 8), (9, 45), (0, 99)]
    ]
    with Model.load(path) as cpu:
        alone = [cpu.generate(prompt, **fixed(70, n)) for n, prompt in enumerate(prompts)]
    with Model.load(path, device=device, **limits) as model:
        streams = [model.stream(prompt, **fixed(70, n)).start() for n, prompt in enumerate(prompts)]
        assert_near(alone, [stream.result() for stream in streams])
        assert model.stats().kv_bytes == 0


def test_a_cached_prefix_is_shared_to_the_token_and_left_as_it_was(device, path):
    def scenario(model):
        prompts = [tiny.TOKENS[:100], [*tiny.TOKENS[:45], 1, 1], tiny.TOKENS[:100]]
        return [model.generate(prompt, **fixed(6)) for prompt in prompts]

    assert [reply.usage.cached_tokens for reply in on_both(path, device, scenario)] == [0, 45, 99]


def test_constrained_and_drafted_text_is_valid_and_has_the_cpus_distributions(device, path):
    schema = {"properties": {"a long name": {"type": "boolean"}}, "required": ["a long name"]}
    schema |= {"type": "object", "additionalProperties": False}
    with Model.load(path) as cpu, Model.load(path, device=device) as model:
        reply = model.generate([5, 6], response_format=schema, seed=1, logprobs=999)
        assert reply.parsed in ({"a long name": True}, {"a long name": False})
        assert model.stats().accepted_tokens > 0
        assert kl(cpu.logits([5, 6, *reply.tokens])[1:-1], rows(reply)) < NEAR


@pytest.mark.parametrize("read", [0, 9, 31, 60])
@pytest.mark.parametrize("way", [1, -1], ids=["to it", "from it"])
def test_a_stream_goes_on_from_its_snapshot_on_another_device(device, path, way, read):
    options = {"context_length": 70, "kv_memory": 3 * PAGE_BYTES}
    maker, taker = (Model.load(path, device=name, **options) for name in ["cpu", device][::way])
    with maker, taker:
        stream = maker.stream(tiny.TOKENS[:40], overflow="shift", **fixed(80))
        list(islice(stream, read))
        snapshot = Snapshot.from_buffer(stream.snapshot().to_bytes())
        assert kl(rows(stream.result())[read:], rows(taker.resume(snapshot).result())) < NEAR
        assert taker.stats().prefill_tokens == 1
        before = maker.stats().prefill_tokens
        assert len(stream.snapshot().tokens) == 120
        assert maker.stats().prefill_tokens == before


def test_a_snapshot_outlives_its_model_and_comes_back_as_it_went(device, path):
    with Model.load(path, device=device, kv_memory=4 * PAGE_BYTES) as model:
        snapshots = [model.prefill(tiny.TOKENS[start : start + 100]) for start in range(5)]
        longer = model.prefill(tiny.TOKENS[:128], snapshot=snapshots[0], cache_salt="new")
    first, second = (it.to_bytes() for it in (snapshots[0], longer))
    first, second = (data[8 + int.from_bytes(data[:8], "little") :] for data in (first, second))
    assert first[: 3 * PAGE_BYTES] == second[: 3 * PAGE_BYTES]


def test_requests_share_one_upload_of_a_snapshot(device, path, eventually):
    with Model.load(path, device=device) as model:
        snapshot = model.prefill(tiny.TOKENS[:256], cache_salt="maker")
        options = {"snapshot": snapshot, "ignore_eos": True}
        streams = [model.stream([*snapshot.tokens, n], **options).start() for n in range(4)]
        eventually(lambda: model.stats().paused == len(streams))
        assert model.stats().kv_bytes == (8 + 4 * 2) * PAGE_BYTES


def test_what_a_forged_snapshot_leaves_in_a_frame_reaches_nobody(device, path):
    with Model.load(path, device=device, kv_memory=3 * PAGE_BYTES) as model:
        data = bytearray(model.prefill(tiny.TOKENS[:64], cache_salt="maker").to_bytes())
        start = 8 + int.from_bytes(data[:8], "little")
        data[start : start + 2 * PAGE_BYTES] = b"\xff" * 2 * PAGE_BYTES
        with pytest.raises(Exception, match="NaN"):
            model.generate(tiny.TOKENS[:70], snapshot=Snapshot.from_buffer(data, verify=False))
        assert len(model.generate([5], **fixed(90)).tokens) == 90


def test_what_a_device_cannot_do_is_named(device, path):
    for options, fix in [
        ({"kv_memory": 1 << 50}, "bytes free.*lower kv_memory"),
        ({"mmap": True}, 'mmap=True.*device="cpu"'),
        ({"kv_type": "q8_0"}, 'kv_type.*device="cpu"'),
    ]:
        with pytest.raises(DeviceError, match=fix):
            Model.load(path, device=device, **options)


@on_posix
def test_a_forked_child_is_refused_the_device_and_has_the_cpu(device, path):
    code = """
        import os, sys
        from rushlight import DeviceError, Model
        Model.load(sys.argv[1], device=sys.argv[2]).logits([1])
        if os.fork() == 0:
            try:
                Model.load(sys.argv[1], device=sys.argv[2])
            except DeviceError as error:
                print(error, Model.load(sys.argv[1], device="auto").info.device, flush=True)
            os._exit(0)
        os.wait()
    """
    assert re.search("after the fork.* cpu$", run_script(code, path, device))


def test_the_doctor_passes_it_and_times_it(device, capsys):
    assert main(["doctor", "--device", device, "--speed", "--layers", "1"]) == 0
    report = capsys.readouterr().out
    for line in ["kernels", "product of Q4_K .* ok", "the fused norm .* ok", "KL of a large .* ok"]:
        assert re.search(line, report)
    assert re.search(r"decode +\d.*\nlimit +\d", report)


@pytest.mark.hub
def test_a_trained_model_is_near_the_cpu(device):
    def logits(quantize, **options):
        with Model.load(samples.SMOLLM, quantize=quantize, context_length=512, **options) as model:
            return model.logits(model.tokenize(PROSE))

    # Unquantized, no executor rounds its activations, so the bound is tight on any machine.
    exact = logits("f32")
    assert kl(exact, logits("f32", device=device)) < NEAR
    # How candle rounds activations for Q8_0 depends on the CPU: with VNNI, 256 of them share one
    # scale instead of 32. So the bound is a multiple of what Q8_0 costs the CPU executor.
    bound = 3 * kl(exact, logits("q8_0"))
    assert kl(exact, logits("q8_0", device=device)) < bound
    # Even that bound catches a wrong operation. The model's own base is 100,000.
    assert kl(exact, logits("q8_0", device=device, rope_freq_base=10_000)) > 3 * bound
