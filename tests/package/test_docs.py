"""The manual's examples run, its commands parse, and its links lead somewhere."""

import json
import logging
import re
import runpy
import shlex
import shutil
import sys

import pytest
from fastapi.testclient import TestClient

import samples
from manual import PAGES, RECOMMENDED, ROOT, blocks, page_with, saved_files
from platforms import on_posix
from rushlight import Model, _cli


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def with_the_smallest_model(code):
    """The examples then share one download, and one file of quantized weights."""
    for larger in (samples.SMOLLM.replace("135", "360"), RECOMMENDED):
        code = code.replace(larger, samples.SMOLLM)
    return code.replace('quantize="q4_k_m"', 'quantize="q8_0"')


# Ray may only be started as test_ray.py does, which runs its examples.
@pytest.mark.parametrize(
    "code", [it for it in blocks("python") if "rushlight.ray" not in it.values[0]]
)
def test_an_example_runs(code, model_file, shared_cache, tmp_path, monkeypatch, capsys, request):
    monkeypatch.setenv("RUSHLIGHT_CACHE", str(shared_cache))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # An example may call `gc.freeze()`, which would last for the rest of the tests.
    monkeypatch.setattr("gc.freeze", lambda: None)
    # So would the level that an example gives to this logger.
    request.addfinalizer(lambda: logging.getLogger("rushlight.requests").setLevel(logging.NOTSET))
    shutil.copy(model_file, "model.gguf")
    page = page_with(code)
    for name, text in saved_files(page).items():
        (tmp_path / name).write_text(with_the_smallest_model(text), "utf-8")
        request.addfinalizer(lambda name=name: sys.modules.pop(name.removesuffix(".py"), None))

    names = {"__name__": "example"}
    exec(with_the_smallest_model(code), names)
    for name in [name for name in names if name.startswith("test_")]:
        names[name]()
    if "lifespan" in names:
        check_curl_commands(names["app"], page)
    assert bool(capsys.readouterr().out) == ("print(" in code)


def check_curl_commands(app, page):
    """Starts an example's app, and sends it the requests that its page shows."""
    with TestClient(app) as client:
        for path, body in re.findall(r"(?m)^curl .*localhost:8000(\S+) --json '(.*)'$", page):
            response = client.post(path, json=json.loads(body))
            assert response.status_code == 200, response.text
            assert response.text


def test_each_command_has_the_flags_that_are_shown(monkeypatch):
    lines = [line for block in blocks("sh") for line in block.values[0].splitlines()]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("rushlight ")
    ]
    parsed = []
    for module in _cli._COMMANDS.values():
        monkeypatch.setattr(module, "execute", parsed.append)
    assert [_cli.main(command) for command in commands] == [0] * len(parsed) != []


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_each_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", PAGES[page])
    for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", prose):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", PAGES[target.resolve()]) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings]


@on_posix  # The script's files are sparse, which those on Windows aren't.
@pytest.mark.hub
def test_the_memory_table_agrees_with_its_script_and_a_real_load(
    shared_cache, tmp_path, monkeypatch
):
    monkeypatch.setenv("RUSHLIGHT_CACHE", str(shared_cache))
    monkeypatch.syspath_prepend(ROOT / "benches")
    script = runpy.run_path(str(ROOT / "benches/memory_table.py"))
    shape = script["MODELS"][samples.SMOLLM]
    with Model.load(samples.SMOLLM, quantize="q8_0") as model:
        assert script["weight_bytes"](shape, "q8_0", tmp_path) == model.info.weight_bytes
        kv = script["gibibytes"](model.info.kv_bytes(4096))
    assert f"| {kv} | too long |" in script["row"](samples.SMOLLM, tmp_path)
    for name in (samples.SMOLLM, RECOMMENDED):
        assert script["row"](name, tmp_path) in PAGES[ROOT / "docs/memory.md"]
