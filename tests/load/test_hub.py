"""Hub ids, through the real client, against a stand-in for the hub on this machine."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import tiny

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        match = re.fullmatch(r"(/api/models)?/test/(\w+)(?:/(\w+)/\w+/?(.*))?", path)
        folder = match and self.server.root / match[2]
        if not (folder and folder.is_dir()):
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if match[3] == "resolve":
            self.server.fetched.add(match[4])
            return self.answer(200, (folder / match[4]).read_bytes(), {"X-Repo-Commit": COMMIT})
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
        server.root, server.fetched = root, set()

        def load(source, **variables):
            environment = os.environ | {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HUB_CACHE": str(tmp_path / "downloads"),
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
                "HF_HUB_OFFLINE": "0",
                **variables,
            }
            code = f"import rushlight; print(*rushlight.Model.load({source!r}).info.formats)"
            command = [sys.executable, "-c", code]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            return (done.stdout + done.stderr).strip()

        server.load = load
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_repository_of_safetensors_gives_what_is_needed_and_works_offline(hub):
    assert hub.load("test/plain") == "F32"
    assert "model-00002-of-00002.safetensors" in hub.fetched
    assert "consolidated.safetensors" not in hub.fetched
    assert hub.load("test/plain", HF_HUB_OFFLINE="1") == "F32"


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
