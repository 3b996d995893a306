"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
import shutil

import pytest

import samples
from manual import PAGES, blocks
from rushlight import _cli


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


# Ray may only be started as test_ray.py does, which runs its examples.
@pytest.mark.parametrize(
    "code", [it for it in blocks("python") if "rushlight.ray" not in it.values[0]]
)
def test_an_example_runs(code, model_file, shared_cache, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RUSHLIGHT_CACHE", str(shared_cache))
    monkeypatch.chdir(tmp_path)
    shutil.copy(model_file, "model.gguf")
    names = {"__name__": "example"}
    exec(code.replace(samples.SMOLLM.replace("135", "360"), samples.SMOLLM), names)
    for name in [name for name in names if name.startswith("test_")]:
        names[name]()
    assert bool(capsys.readouterr().out) == ("print(" in code)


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
