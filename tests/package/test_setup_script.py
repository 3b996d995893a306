"""scripts/setup shows its progress and its failures. Stand-ins take the place of pip and Cargo."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from platforms import on_posix

# It builds until its stdin is closed, and then ends with the status that it read there.
PIP = """#!/bin/sh
case "$*" in *--editable*)
    echo "     Compiling first v1.0.0"; echo "     Compiling rushlight-kernels v0.1.0 (/a/b)"
    read status; echo "the compiler's last words" >&2; exit "$status"
esac
"""


@on_posix
@pytest.mark.parametrize("status", [0, 1])
def test_the_build_says_how_far_it_has_come_and_why_it_failed(tmp_path, status):
    (tools := tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("pip", "cargo"):
        (tools / name).write_text(PIP)
        (tools / name).chmod(0o755)
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(Path(__file__).parents[2] / "scripts/setup", tmp_path / "scripts")
    variables = {"PATH": f"{tools}:{os.environ['PATH']}", "PYTHON": sys.executable}
    variables["RUSHLIGHT_PROGRESS_SECONDS"] = "0.05"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([script], env=os.environ | variables, text=True, **pipes) as build:
        assert any("2 crates begun; Compiling rushlight-kernels\n" in it for it in build.stderr)
        out, err = build.communicate(f"{status}\n")
    assert (build.returncode, out, "last words" in err) == (status, "", bool(status))
