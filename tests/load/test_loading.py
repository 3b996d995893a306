"""Model files: whole, split, quantized, damaged and unsupported."""

import asyncio
import json
import math
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from families import family
from platforms import NO_SUCH_FILE, on_linux
from rushlight import (
    AsyncModel,
    DeviceError,
    Model,
    ModelLoadError,
    RushlightError,
    SnapshotError,
)
from rushlight._load import system
from scripts import run_script

TOKENS = tiny.TOKENS[:20]


def logits(source, **options):
    with Model.load(source, **options) as model:
        return model.logits(TOKENS)


def patch(data, after, skip, new):
    """Overwrites the bytes that start `skip` past the end of the string `after`."""
    at = data.index(after) + len(after) + skip
    return data[:at] + new + data[at + len(new) :]


def with_alignment(data, alignment):
    key = b"general.alignment"
    entry = struct.pack("<Q", len(key)) + key + struct.pack("<II", 4, alignment)
    return data[:16] + struct.pack("<Q", data[16] + 1) + entry + data[24:]


EMBEDDING = b"token_embd.weight"
DAMAGE = {
    "general.alignment is 0": lambda d: with_alignment(d, 0),
    "token_embd.weight.*dimension is 0": lambda d: patch(d, EMBEDDING, 4, bytes(8)),
    "token_embd.weight.*impossibly large": lambda d: patch(d, EMBEDDING, 4, b"\xff" * 16),
    "token_embd.weight must have 1 to 4": lambda d: patch(d, EMBEDDING, 0, b"\x09"),
    "token_embd.weight.*unknown type 200.*Q4_K": lambda d: patch(d, EMBEDDING, 20, b"\xc8"),
    "token_embd.weight.*IQ1_S": lambda d: patch(d, EMBEDDING, 20, b"\x13"),
    "token_embd.weight.*multiple of 256": lambda d: patch(d, EMBEDDING, 20, b"\x0c"),
    "token_embd.weight has offset 1": lambda d: patch(d, EMBEDDING, 24, b"\x01"),
    f"general.architecture.*{2**50}": lambda d: patch(
        d, b"general.architecture", 4, struct.pack("<Q", 2**50)
    ),
    f"key string.*{2**50}": lambda d: d[:24] + struct.pack("<Q", 2**50) + d[32:],
    "tokenizer.ggml.tokens.*array length": lambda d: patch(d, b"ggml.tokens", 8, b"\xff" * 7),
    "block_count has unknown value type 77": lambda d: patch(d, b"block_count", 0, b"\x4d"),
    "tensor count": lambda d: d[:8] + b"\xff" * 8 + d[16:],
    "truncated: tensor output.weight": lambda d: d[:-100],
    "truncated": lambda d: d[:300],
    "version 1 ": lambda d: patch(d, b"GGUF", 0, b"\x01"),
    "big-endian": lambda d: patch(d, b"GGUF", 0, b"\0\0\0\x03"),
    "Git LFS pointer": lambda d: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "HTML page": lambda d: b"\n<!DOCTYPE html><html></html>",
    "empty": lambda d: b"",
    "not a GGUF file": lambda d: b"PK\x03\x04" + d,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_gguf_is_refused_with_the_cause(model_file, tmp_path, cause):
    path = tmp_path / "m.gguf"
    path.write_bytes(DAMAGE[cause](model_file.read_bytes()))
    with pytest.raises(ModelLoadError, match=f"m.gguf: .*{cause}"):
        Model.load(path)


@on_linux
def test_no_damaged_count_sizes_an_allocation(model_file, tmp_path):
    data = model_file.read_bytes()
    contents = [damage(data) for damage in DAMAGE.values()]
    # Unlike 2**50 bytes, these could be had.
    for field, skip in [(b"general.architecture", 4), (b"ggml.tokens", 8), (EMBEDDING, 4)]:
        contents.append(patch(data, field, skip, struct.pack("<Q", 2**31)))
    for index, content in enumerate(contents):
        (tmp_path / f"{index}.gguf").write_bytes(content)
    code = """
        import sys, rushlight
        def peak():
            return int(open("/proc/self/status").read().partition("VmPeak:")[2].split()[0]) << 10
        before, refused = peak(), 0
        for path in sys.argv[1:]:
            try:
                rushlight.Model.load(path, threads=1)
            except rushlight.ModelLoadError:
                refused += 1
        print(refused, peak() - before)
    """
    refused, growth = map(int, run_script(code, *tmp_path.glob("*.gguf")).split())
    assert refused == len(contents)
    assert growth < 2**29


@given(st.lists(st.tuples(st.integers(0, 700) | st.integers(5000, 7500), st.integers(0, 255))))
@settings(max_examples=300)
def test_no_damage_to_a_header_causes_a_panic(model_file, changes):
    data = bytearray(model_file.read_bytes())
    for at, byte in changes[:3]:
        data[at] = byte
    (path := model_file.with_name("mutated.gguf")).write_bytes(data)
    try:
        with Model.load(path, threads=1) as model:
            outcome = model.generate([1, 2], max_tokens=1).finish_reason
    except (RushlightError, ValueError) as error:
        outcome = str(error)
    assert "internal error" not in outcome


def test_version_2_and_any_path_load(model_file, tmp_path):
    path = tmp_path / "modèle 1.bin"
    path.write_bytes(patch(model_file.read_bytes(), b"GGUF", 0, b"\x02"))
    assert np.array_equal(logits(str(path)), logits(model_file))


def test_a_folder_loads_as_windows_saves_its_files(tmp_path):
    def answer(folder):
        with Model.load(str(folder)) as model:
            return model.generate([{"role": "user", "content": "é"}], seed=1, max_tokens=20)

    folder = tiny.Tiny().write_folder(tmp_path / "mon modèle", shards=2)
    (folder / "generation_config.json").write_text('{"top_k": 2}')
    clean = answer(folder)
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_text(text, "utf-8-sig", newline="\r\n")
    assert answer(folder) == clean
    (folder / "chat_template.jinja").write_text(tiny.CHATML + "\n", "utf-8-sig", newline="\r\n")
    assert answer(folder) == clean
    (folder / "config.json").write_text("{}", "utf-16")
    with pytest.raises(ModelLoadError, match=r"config\.json is not UTF-8"):
        answer(folder)


def test_a_loaded_model_no_longer_needs_its_file(tmp_path):
    path = tiny.Tiny().write_gguf(tmp_path / "m.gguf")
    expected = logits(path)
    with Model.load(path) as model:
        path.write_bytes(b"")
        assert np.array_equal(model.logits(TOKENS), expected)


def test_a_split_gguf_opens_from_any_part_and_names_a_missing_one(model_file, tmp_path):
    tiny.Tiny().write_gguf(tmp_path / "m.gguf", "Q8_0", split_max_tensors=7)
    first, second, third = sorted(tmp_path.glob("m-*.gguf"))
    assert np.array_equal(logits(first), logits(model_file))
    assert np.array_equal(logits(second), logits(model_file))
    third.unlink()
    with pytest.raises(ModelLoadError, match=r"m-00003-of-00003\.gguf is missing"):
        Model.load(first)


def test_sharded_safetensors_load_and_name_a_missing_shard(tmp_path):
    folder = tiny.Tiny().write_folder(tmp_path / "sharded", shards=3)
    assert np.array_equal(logits(folder), logits(tiny.Tiny().write_folder(tmp_path / "whole")))
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(ModelLoadError, match="model-00002-of-00003"):
        Model.load(folder)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", lambda d: d[:-9], "truncated"),
        ("model.safetensors", lambda d: b"\xff" * 8 + d[8:], "not a valid safetensors"),
        ("model.safetensors", lambda d: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("model.safetensors", lambda d: d.replace(b'"F32"', b'"I32"', 1), "stored as I32"),
        ("model.safetensors", None, "neither model.safetensors"),
        ("config.json", lambda d: d[:-9], "config.json is not a JSON object"),
        ("config.json", None, "no config.json"),
        ("tokenizer.json", lambda d: d[:-9], "tokenizer.json"),
        ("tokenizer.json", None, "tokenizer.json is missing"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(tmp_path, file, damage, cause):
    path = tiny.Tiny().write_folder(tmp_path) / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(ModelLoadError, match=cause):
        Model.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, '"mamba" is not supported.*llama'),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, '"dynamic" is not supported'),
        ({"rope_scaling": {"rope_type": "llama3"}}, "RoPE setting factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_size": 0}, "hidden_size is 0"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_key_value_heads": 3}, "shared evenly"),
        ({"intermediate_size": 97}, r"gate_proj.weight has shape \[96, 64\]"),
        ({"num_hidden_layers": 10**8}, "layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "layers.1.input_layernorm.weight has no place"),
    ],
    ids=str,
)
def test_a_setting_is_never_ignored(tmp_path, change, cause):
    source = tiny.Tiny()
    (source.write_folder(tmp_path) / "config.json").write_text(json.dumps(source.config | change))
    with pytest.raises(ModelLoadError, match=cause):
        Model.load(tmp_path)


@pytest.mark.parametrize(
    "entry",
    [
        ("llama.expert_count", 8),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.freq_base", math.nan),
        ("llama.attention.head_count_kv", [2, 2]),
    ],
    ids=str,
)
def test_a_gguf_setting_is_never_ignored(tmp_path, entry):
    with pytest.raises(ModelLoadError, match=entry[0]):
        Model.load(tiny.Tiny().write_gguf(tmp_path / "m.gguf", metadata=dict([entry])))


def test_nan_weights_raise_and_are_never_sampled_from(tmp_path):
    source = tiny.Tiny()
    source.weights["model.layers.0.mlp.up_proj.weight"][3, 3] = np.nan
    with pytest.raises(RushlightError, match="NaN"):
        Model.load(source.write_folder(tmp_path / "m")).generate("a")
    with pytest.raises(ModelLoadError, match=r"up_proj\.weight holds NaN"):
        Model.load(tmp_path / "m", quantize="q8_0")
    assert list((tmp_path / "cache").iterdir()) == []


@pytest.mark.parametrize("source", ["./absent", "absent.gguf", "/absent/model"])
def test_a_missing_path_is_not_looked_up_on_the_hub(source):
    with pytest.raises(ModelLoadError, match=rf"^\S+: {NO_SUCH_FILE}"):
        Model.load(source)


@pytest.mark.parametrize(
    ("recipe", "formats", "error"),
    [
        ("f16", {"F16"}, 0.002),
        ("Q8_0", {"Q8_0"}, 0.06),
        ("q6_k", {"Q6_K", "Q8_0"}, 0.15),
        ("q5_0", {"Q5_0", "Q6_K"}, 0.3),
        ("q4_k_m", {"Q4_K", "Q5_0", "Q6_K", "Q8_0"}, 0.45),
        ("q4_0", {"Q4_0", "Q6_K"}, 0.5),
    ],
)
def test_recipes_choose_formats_and_stay_near_the_original(tmp_path, recipe, formats, error):
    folder = tiny.Tiny({"hidden_size": 256}).write_folder(tmp_path / "m")
    expected = logits(folder)
    with Model.load(folder, quantize=recipe) as model:
        assert set(model.info.formats) == formats
        assert np.linalg.norm(model.logits(TOKENS) - expected) < error * np.linalg.norm(expected)


def test_quantized_weights_are_cached_until_the_source_changes(tmp_path, cache):
    folder = tiny.Tiny().write_folder(tmp_path / "m")
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: logits(folder, quantize="q4_0"), range(3))
    assert all(np.array_equal(first, other) for other in others)
    [file] = cache.glob("*.gguf")
    written = file.stat().st_mtime_ns
    assert np.array_equal(logits(folder, quantize="q4_0"), first)
    assert file.stat().st_mtime_ns == written

    file.write_bytes(file.read_bytes()[:-500])
    assert np.array_equal(logits(folder, quantize="q4_0"), first)
    tiny.Tiny(seed=1).write_folder(folder)
    assert not np.array_equal(logits(folder, quantize="q4_0"), first)


def test_an_unwritable_cache_is_explained(model_file, cache):
    cache.write_text("a file where the folder should be")
    with pytest.raises(ModelLoadError, match="RUSHLIGHT_CACHE"):
        Model.load(model_file, quantize="q4_0")


@pytest.mark.parametrize("progress", [True, None, False])
def test_bars_go_to_stderr_and_only_when_wanted(model_file, capfd, progress):
    asyncio.run(AsyncModel.load(model_file, quantize="q4_0", progress=progress))
    out, err = capfd.readouterr()
    assert out == ""
    assert ("quantizing" in err and "loading" in err) if progress else err == ""


@pytest.mark.parametrize(
    ("options", "error"),
    [
        *(({name: 0}, ValueError) for name in ["threads", "context_length", "max_concurrency"]),
        ({"threads": 10**6}, ValueError),
        ({"threads": 1.5}, TypeError),
        ({"max_queue": -1}, ValueError),
        ({"kv_memory": 100}, ValueError),
        ({"kv_memory": 100_000, "context_length": 2000}, ValueError),
        ({"quantize": "q3"}, ValueError),
        ({"kernels": "mmx"}, ValueError),
        ({"revision": "main"}, ValueError),
        ({"device": "abacus"}, ValueError),
        ({"device": "cuda:99"}, DeviceError),
        ({"n_ctx": 512}, TypeError),
    ],
    ids=str,
)
def test_a_bad_option_is_named(model_file, options, error):
    with pytest.raises(error, match=next(iter(options))):
        Model.load(model_file, **options)


def test_info_describes_the_model(tmp_path):
    source = tiny.Tiny({"max_position_embeddings": 131_072})
    info = Model.load(source.write_folder(tmp_path), threads=3).info
    assert info.parameters == sum(weights.size for weights in source.weights.values())
    assert (info.context_length, info.threads, info.max_concurrency) == (32_768, 3, 16)
    assert info.kv_bytes_per_token == 2 * 2 * 2 * 16 * 2


def write_cgroups(root, line, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": line, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/hidden", "memory/memory.limit_in_bytes")],
)
def test_the_memory_limit_follows_the_cgroups(tmp_path, line, file):
    write_cgroups(tmp_path, line, {file: "5000\n", "a/b/memory.max": "max\n"})
    assert system.memory_limit(tmp_path) == 5000


@pytest.mark.parametrize(
    ("line", "files", "threads"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000\n", "a/b/cpu.max": "max 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "250000\n"}, 2),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, 32),
    ],
)
def test_threads_follow_the_cgroups_quota(tmp_path, monkeypatch, line, files, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 32)
    files = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n", **files}
    write_cgroups(tmp_path, line, files)
    assert system.cpu_limit(tmp_path) == threads


@on_linux
def test_weights_that_would_crowd_memory_stay_in_their_file(
    model, model_file, tmp_path, monkeypatch
):
    (path := tmp_path / "mapped.gguf").write_bytes(model_file.read_bytes())
    monkeypatch.setattr(system, "memory_limit", lambda: model.info.weight_bytes - 1)
    with pytest.raises(ModelLoadError, match="mmap=True"):
        Model.load(path, mmap=False)
    with Model.load(path) as mapped:
        assert (mapped.info.mmap, model.info.mmap) == (True, False)
        assert mapped.logits([5, 6]).tolist() == model.logits([5, 6]).tolist()
        assert str(path) in Path("/proc/self/maps").read_text()
    assert str(path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("name", ["mistral", "qwen2", "gemma3", "deepseek-v3"])
def test_rope_overrides_are_the_same_as_those_settings(name, tmp_path):
    source = family(name)
    scaling = source.config.get("rope_scaling", {"type": "linear"}) | {"factor": 4.0}
    expected = logits(family(name, rope_theta=300.0, rope_scaling=scaling).write_folder(tmp_path))
    folder, overrides = (
        source.write_folder(tmp_path / "m"),
        {"rope_freq_base": 300, "rope_freq_scale": 0.25},
    )
    with Model.load(folder) as plain, Model.load(folder, **overrides) as model:
        assert np.array_equal(logits(folder, **overrides), expected)
        with pytest.raises(SnapshotError, match="RoPE"):
            model.generate("red fox", snapshot=plain.prefill("red"))
    with pytest.raises(ValueError, match="rope_freq_scale is 0"):
        Model.load(folder, rope_freq_scale=0)


@on_linux
@pytest.mark.parametrize("mmap", [False, True])
def test_weights_are_locked_unless_the_limit_forbids_it(model_file, mmap):
    code = """
        import ctypes, re, resource, sys, rushlight

        def locked():
            return int(re.search(r"VmLck:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

        options = {"mlock": True, "mmap": sys.argv[2] == "True"}
        with rushlight.Model.load(sys.argv[1], **options) as model:
            print(locked() >= model.info.weight_bytes)
        print(locked())
        # Without its capabilities, the limit holds for root too.
        ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, 4096))
        try:
            rushlight.Model.load(sys.argv[1], **options)
        except rushlight.ModelLoadError as error:
            print(error)
    """
    assert re.fullmatch(
        r"True\n0\ncan't lock \d+ bytes.*ulimit -l.*\n", run_script(code, model_file, mmap)
    )


def test_forms_of_settings_that_transformers_runs_too(tmp_path):
    def of(source, **changes):
        source.config |= changes
        return logits(source.write_folder(tmp_path))

    linear, saved = tiny.VARIANTS["linear"], {"rope_type": "default", "rope_theta": 1e4}
    assert np.array_equal(of(tiny.Tiny(linear), rope_parameters=saved), of(tiny.Tiny(linear)))

    tied = tiny.Tiny(tiny.VARIANTS["tied"])
    expected = of(tied)
    tied.weights["lm_head.weight"] = tied.weights.pop("model.embed_tokens.weight")
    assert np.array_equal(of(tied), expected)

    kinds, qwen = (
        ["full_attention", "sliding_attention"],
        {"model_type": "qwen2", "use_sliding_window": True},
    )
    listed = of(family("mistral-window"), layer_types=kinds)
    assert np.array_equal(listed, of(family("mistral-window"), max_window_layers=1, **qwen))
