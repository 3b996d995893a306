"""Runs code in a process of its own."""

import subprocess
import sys
import textwrap


def command(code, *arguments):
    return [sys.executable, "-W", "ignore", "-c", textwrap.dedent(code), *map(str, arguments)]


def run_script(code, *arguments):
    """Its output. It must exit with 0, and leave stderr empty."""
    done = subprocess.run(
        command(code, *arguments), capture_output=True, text=True, timeout=120, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
