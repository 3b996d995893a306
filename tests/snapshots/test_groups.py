"""Snapshots of models with several cache groups, in format 2 and from format 1."""

import json
import random
import zlib
from itertools import islice

import numpy as np
import pytest
import safetensors.numpy

from families import EXPECTED, family
from resuming import assert_resumes_at_every_chunk, stored
from rushlight import Model, Snapshot, SnapshotError

EXACT = {"max_tokens": 6, "ignore_eos": True, "seed": 3, "logprobs": 3}
TOKENS = random.Random(0).choices(range(3, 259), k=200)
# The models that made the stored files, which may never be made anew.
STORED_GEMMA = {"num_hidden_layers": 3, "sliding_window_pattern": 2, "num_key_value_heads": 1}
STORED_QWEN = {"num_hidden_layers": 2, "full_attention_interval": 2, "num_key_value_heads": 1}
STORED_QWEN |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8}
SHIFTING = {"ignore_eos": True, "seed": 1, "overflow": "shift", "keep_tokens": 3, "max_tokens": 130}
each_family = pytest.mark.parametrize("name", ["mistral-window", "gemma4-e", "qwen35", "lfm3"])


def groups_of(data):
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return json.loads(header["__metadata__"]["groups"])


@each_family
@pytest.mark.parametrize("length", [1, 32, 135, 136])
def test_a_snapshot_serves_its_own_prompt_and_longer_ones(name, length, tmp_path):
    with Model.load(family(name).write_folder(tmp_path)) as model:
        taken = model.prefill(TOKENS[:length])
        for salt, snapshot in enumerate([taken, Snapshot.from_buffer(taken.to_bytes())]):
            for end, cached in [(length, length - 1), (length + 9, length)]:
                reply = model.generate(
                    TOKENS[:end], snapshot=snapshot, cache_salt=f"{salt} {end}", **EXACT
                )
                assert reply.usage.cached_tokens == cached
                assert reply == model.generate(TOKENS[:end], cache_salt="cold", **EXACT)
        shorter = model.generate(TOKENS[: length // 4 + 1], snapshot=taken, cache_salt="b", **EXACT)
        assert shorter == model.generate(TOKENS[: length // 4 + 1], cache_salt="c", **EXACT)
        assert model.prefill(TOKENS[:length]).to_bytes() == taken.to_bytes()


@each_family
def test_a_stream_resumes_at_every_chunk(name, tmp_path):
    with Model.load(family(name).write_folder(tmp_path), threads=1) as model:
        assert_resumes_at_every_chunk(model, TOKENS[:60], **EXACT | {"max_tokens": 14})


def test_a_shifted_stream_with_a_window_is_saved_without_computing_it_again(tmp_path, eventually):
    with Model.load(family("gemma4-e").write_folder(tmp_path), context_length=256) as model:
        stream = model.stream(TOKENS, **SHIFTING | {"max_tokens": 180, "logprobs": 1})
        list(islice(stream, 70))
        eventually(lambda: model.stats().paused)
        before, snapshot = model.stats().prefill_tokens, stored(stream)
        assert model.stats().prefill_tokens == before
        assert model.resume(snapshot).result().logprobs == stream.result().logprobs[70:]


def test_the_file_has_a_section_for_each_group_and_only_a_windows_last_pages(tmp_path):
    with Model.load(family("gemma3").write_folder(tmp_path / "gemma")) as model:
        data = model.prefill(TOKENS).to_bytes()
    assert [(it["kind"], it["first_page"]) for it in groups_of(data)] == [
        ("window", 5),
        ("full", 0),
    ]
    tensors = safetensors.numpy.load(data)
    assert (tensors["pages.0"].shape[:2], tensors["pages.1"].shape[:2]) == ((1, 6), (6, 1))

    with Model.load(family("qwen35").write_folder(tmp_path / "qwen")) as model:
        data, shorter = (model.prefill(TOKENS[:end]).to_bytes() for end in (70, 69))
    assert groups_of(data)[0]["positions"] == [69, 70]
    tensors = safetensors.numpy.load(data)
    assert np.array_equal(tensors["states.0"][0], safetensors.numpy.load(shorter)["states.0"][1])
    parts = [*tensors["pages.1"], *tensors["states.0"], tensors["tail.1"], tensors["tokens"]]
    assert tensors["checksums"][1:].tolist() == list(map(zlib.crc32, parts))


def test_damage_to_a_state_is_noticed_and_a_state_is_read_in_place(tmp_path):
    with Model.load(family("qwen35").write_folder(tmp_path)) as model:
        clean, buffer = (
            model.generate(TOKENS[:30], **EXACT),
            bytearray(model.prefill(TOKENS[:20]).to_bytes()),
        )
        snapshot = Snapshot.from_buffer(buffer)
        assert model.generate(TOKENS[:30], snapshot=snapshot, cache_salt="a", **EXACT) == clean
        start = len(buffer) * 5 // 8
        buffer[start : start + 9000] = bytes(9000)
        assert model.generate(TOKENS[:30], snapshot=snapshot, cache_salt="b", **EXACT) != clean
        with pytest.raises(SnapshotError, match="checksum"):
            Snapshot.from_buffer(buffer)


@each_family
def test_a_snapshot_moves_between_the_cpu_and_a_device(name, tmp_path):
    path = family(name).write_folder(tmp_path)
    with Model.load(path) as cpu, Model.load(path, device="candle-cpu") as device:
        ask = EXACT | {"temperature": 0}
        expected = [it.logprob for it in cpu.generate(TOKENS, cache_salt="cold", **ask).logprobs]
        for maker, user in [(cpu, device), (device, cpu)]:
            snapshot = Snapshot.from_buffer(maker.prefill(TOKENS[:195], cache_salt="a").to_bytes())
            reply = user.generate(TOKENS, snapshot=snapshot, **ask)
            assert reply.usage.cached_tokens == 195
            assert [it.logprob for it in reply.logprobs] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("device", ["cpu", "candle-cpu"])
@pytest.mark.parametrize("version", [1, 2])
def test_stored_files_of_a_model_with_windows_still_work(version, device, tmp_path):
    path = family("gemma3", **STORED_GEMMA).write_folder(tmp_path)
    with Model.load(path, context_length=100, device=device) as model:
        prompt = Snapshot.load(EXPECTED / f"gemma3-prompt-v{version}.snapshot")
        # Format 1 has every position in every layer, and so serves any start of its prompt.
        for end, cached in [(90, 80), (80, 79), (20, 19 if version == 1 else 0)]:
            reply = model.generate(TOKENS[:end], snapshot=prompt, cache_salt=f"{end}", **EXACT)
            assert reply.usage.cached_tokens == cached
            assert reply.tokens == model.generate(TOKENS[:end], cache_salt="cold", **EXACT).tokens
        stream = Snapshot.load(EXPECTED / f"gemma3-stream-v{version}.snapshot")
        whole, resumed = model.generate(TOKENS[:80], **SHIFTING), model.resume(stream).result()
        assert stream.tokens + resumed.tokens == TOKENS[:80] + whole.tokens
        assert resumed.usage.cached_tokens == len(stream.tokens) - 1


def test_a_file_of_format_1_is_attended_to_in_place_and_extended_in_format_2(tmp_path):
    buffer = bytearray((EXPECTED / "gemma3-prompt-v1.snapshot").read_bytes())
    with Model.load(family("gemma3", **STORED_GEMMA).write_folder(tmp_path)) as model:
        snapshot, clean = Snapshot.from_buffer(buffer), model.generate(TOKENS[:90], **EXACT)
        extended = model.prefill(TOKENS[:85], snapshot=snapshot, cache_salt="a").to_bytes()
        reply = model.generate(
            TOKENS[:90], snapshot=Snapshot.from_buffer(extended), cache_salt="b", **EXACT
        )
        assert (reply.tokens, reply.usage.cached_tokens) == (clean.tokens, 85)
        buffer[2000:20_000] = bytes(18_000)
        assert model.generate(TOKENS[:90], snapshot=snapshot, cache_salt="c", **EXACT) != reply


def test_a_stored_file_with_a_recurrent_state_still_works(tmp_path):
    with Model.load(family("qwen35", **STORED_QWEN).write_folder(tmp_path)) as model:
        snapshot = Snapshot.load(EXPECTED / "qwen35-prompt-v2.snapshot")
        reply = model.generate(TOKENS[:50], snapshot=snapshot, **EXACT)
        assert reply.usage.cached_tokens == 40
        assert reply.tokens == model.generate(TOKENS[:50], cache_salt="cold", **EXACT).tokens
