"""Hub ids, through the real client, against a stand-in for the hub on this machine."""

import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import tiny
from platforms import on_posix
from rushlight import Model, ModelLoadError
from rushlight._load.hub.files import choose
from rushlight._load.references import HubReference, parse

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        match = re.fullmatch(r"(/api/models)?/test/(\w+)(?:/(\w+)/\w+/?(.*))?", path)
        folder = match and self.server.root / match[2]
        if not (folder and folder.is_dir()):
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if match[3] == "resolve":
            data, headers = (folder / match[4]).read_bytes(), {"X-Repo-Commit": COMMIT}
            if self.server.takes_ranges and "Range" in self.headers:
                start = data[: int(self.headers["Range"].removeprefix("bytes=0-")) + 1]
                headers["Content-Range"] = f"bytes 0-{len(start) - 1}/{len(data)}"
                return self.answer(206, start, headers)
            self.server.fetched.add(match[4])
            return self.answer(200, data, headers)
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*")}
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        info = {"id": match[2], "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
        return self.answer(200, json.dumps(tree if match[3] == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        headers |= {"Content-Length": len(body), "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    root = tmp_path / "hub"
    tiny.Tiny().write_folder(root / "plain", shards=2)
    (root / "plain/consolidated.safetensors").write_text("unwanted")
    (root / "gguf/big").mkdir(parents=True)
    (root / "gguf/mmproj-F16.gguf").write_text("unwanted")
    for kind in ("F16", "BF16", "Q4_0"):
        tiny.Tiny().write_gguf(root / f"gguf/Tiny-{kind}.gguf", kind)
    tiny.Tiny().write_gguf(root / "gguf/big/tiny.q8_0.gguf", "Q8_0", split_max_tensors=12)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched, server.takes_ranges = root, set(), True

        def run(*arguments, **variables):
            environment = os.environ | {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HUB_CACHE": str(tmp_path / "downloads"),
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
                "HF_HUB_OFFLINE": "0",
                **variables,
            }
            command = [sys.executable, *arguments]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            return (done.stdout + done.stderr).strip()

        def load(source, **variables):
            code = f"import rushlight; print(*rushlight.Model.load({source!r}).info.formats)"
            return run("-c", code, **variables)

        server.load, server.run = load, run
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_repository_of_safetensors_gives_what_is_needed_and_works_offline(hub):
    assert hub.load("test/plain") == "F32"
    assert "model-00002-of-00002.safetensors" in hub.fetched
    assert "consolidated.safetensors" not in hub.fetched
    assert hub.load("test/plain", HF_HUB_OFFLINE="1") == "F32"


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_cached_model_loads_if_the_hub_refuses_connections_or_never_answers(hub, is_silent):
    assert hub.load("test/plain") == "F32"
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if is_silent:
            dead.listen()
        said = hub.load("test/plain", HF_ENDPOINT=f"http://127.0.0.1:{dead.getsockname()[1]}")
    assert re.fullmatch("(?s)F32\\s+using the cached copy of test/plain, because .*", said)


def test_the_index_names_the_shards(hub):
    folder, name = hub.root / "plain", "model-00002-of-00002.safetensors"
    (folder / name).rename(folder / "part_2.safetensors")
    (folder / name).write_text("left over")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(name, "part_2.safetensors"))
    assert hub.load("test/plain") == "F32"
    assert name not in hub.fetched
    assert hub.load("test/plain", HF_HUB_OFFLINE="1") == "F32"


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("f16", {"Tiny-F16.gguf"}),
        ("Q8_0", {f"big/tiny.q8_0-0000{part}-of-00002.gguf" for part in (1, 2)}),
    ],
)
def test_a_tag_picks_one_gguf_with_all_its_parts(hub, tag, files):
    assert hub.load(f"test/gguf:{tag}") == tag.upper()
    assert hub.fetched == files
    assert hub.load(f"test/gguf:{tag}", HF_HUB_OFFLINE="1") == tag.upper()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("test/gguf:Q4_K_M", "no GGUF file for Q4_K_M.*Tiny-Q4_0"),
        ("test/gguf", "several GGUF files.*Tiny-Q4_0"),
        ("test/plain:Q8_0", "no GGUF files.*quantize="),
        ("test/absent", "test/absent is not a local path"),
    ],
)
def test_a_wrong_id_or_tag_says_what_there_is(hub, source, cause):
    assert re.search(f"ModelLoadError: .*{cause}", hub.load(source))
    assert not hub.fetched


def test_a_files_url_loads_it_from_a_mirror_that_ignores_ranges(hub):
    hub.takes_ranges = False
    assert hub.load("https://hf.co/test/gguf/blob/main/Tiny-Q4_0.gguf?download=true") == "Q4_0"
    assert hub.fetched == {"Tiny-Q4_0.gguf"}


def test_an_unsupported_architecture_is_refused_from_its_config(hub):
    config = hub.root / "plain/config.json"
    config.write_text(config.read_text().replace('"llama"', '"rwkv7"'))
    hub.takes_ranges = False
    assert re.search(
        'ModelLoadError: test/plain .* "rwkv7" is not supported', hub.load("test/plain")
    )
    assert not [file for file in hub.fetched if file.endswith(".safetensors")]


@on_posix
def test_a_gguf_file_that_cannot_run_is_refused_from_its_header(hub):
    tiny.Tiny().write_gguf(hub.root / "gguf/Odd-Q5_0.gguf", metadata={"llama.block_count": 9})
    assert re.search("not downloaded: test/gguf/Odd.*is missing", hub.load("test/gguf:Q5_0"))
    assert not hub.fetched


@on_posix
@pytest.mark.parametrize("source", ["test/plain", "hf.co/test/gguf:Q8_0"])
def test_inspect_needs_no_weights(hub, source):
    shown = json.loads(hub.run("-m", "rushlight", "inspect", source, "--json", "-c", "640"))
    assert not [file for file in hub.fetched if file.endswith((".safetensors", ".gguf"))]
    local = hub.root / ("plain" if "plain" in source else "gguf/big/tiny.q8_0-00001-of-00002.gguf")
    with Model.load(local, context_length=640) as model:
        memory = {"weights": model.info.weight_bytes, "kv": model.info.cache_groups[0].bytes}
        assert shown["memory"] == memory | {"context_length": 640}
        assert (shown["supported"], shown["chat_format"]) == (True, model.info.chat_format)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a/b:latest", HubReference("a/b")),
        ("hf.co/a/b:Q4_K_M", HubReference("a/b", "Q4_K_M")),
        ("huggingface.co/a/b/", HubReference("a/b")),
        ("https://huggingface.co/a/b/tree/v1/Q8_0", HubReference("a/b", "", "v1", "Q8_0")),
        (
            "https://HF.co/a/b/resolve/refs%2Fpr%2F1/c/d%20e.gguf?download=true",
            HubReference("a/b", "", "refs/pr/1", "c/d e.gguf"),
        ),
        ("hf://a/b@v1/c.gguf", HubReference("a/b", "", "v1", "c.gguf")),
    ],
)
def test_a_model_may_be_named_as_other_tools_name_it(source, expected):
    assert parse(source, None) == expected


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        ("https://example.invalid/a.gguf?key=1", ModelLoadError, "a.gguf is not on the Hugging"),
        ("hf.co/a", ModelLoadError, "names no repository"),
        ("hf.co/a/b/tree/v2", ValueError, "the URL names the revision v2"),
    ],
)
def test_a_url_that_names_no_model_is_refused(source, error, cause):
    with pytest.raises(error, match=cause):
        parse(source, "v1")


def parts(stem, count):
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


LISTING = [
    *(f"M-{it}.gguf" for it in ("Q4_K_M", "UD-Q4_K_M", "Q8_0", "draft-Q8_0", "imatrix-IQ4_XS")),
    *(
        "imatrix.gguf",
        "M.imatrix.gguf",
        "imatrix_unsloth.gguf",
        "mmproj-F16.gguf",
        "mtp-M-F16.gguf",
    ),
    *parts("M-Q4_K_M", 2),
    *parts("Q8_0/M-Q8_0", 2),
    *parts("F16/M-F16", 3),
    parts("F16/M-F16", 2)[0],
    *("small/S-Q5_0.gguf", "large/S-Q5_0.gguf"),
]


@pytest.mark.parametrize(
    ("named", "files"),
    [
        ({}, ["M-Q4_K_M.gguf"]),
        ({"tag": "q4_k_m"}, ["M-Q4_K_M.gguf"]),
        ({"tag": "UD-Q4_K_M"}, ["M-UD-Q4_K_M.gguf"]),
        ({"tag": "Q8_0"}, ["M-Q8_0.gguf"]),
        ({"tag": "draft-Q8_0"}, ["M-draft-Q8_0.gguf"]),
        ({"tag": "IQ4_XS"}, ["M-imatrix-IQ4_XS.gguf"]),
        ({"tag": "F16"}, parts("F16/M-F16", 3)),
        ({"file": "Q8_0"}, parts("Q8_0/M-Q8_0", 2)),
        ({"file": parts("M-Q4_K_M", 2)[1]}, parts("M-Q4_K_M", 2)),
    ],
)
def test_one_model_is_chosen_among_copies_drafts_and_other_files(named, files):
    assert choose(HubReference("a/b", **named), LISTING, "model").weights == files


def test_different_models_are_not_chosen_between():
    with pytest.raises(ModelLoadError, match=r"several GGUF files for Q5_0.*large/S-Q5_0, small/S"):
        choose(HubReference("a/b", "Q5_0"), LISTING, "model")
    only_one = ["imatrix.gguf", "mmproj-F16.gguf", "M-Q8_0.gguf", "M-draft-Q4_0.gguf"]
    assert choose(HubReference("a/b"), only_one, "model").target == "M-Q8_0.gguf"
