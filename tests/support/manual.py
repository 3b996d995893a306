"""The manual's pages, and the code blocks in them."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {
    path: path.read_text("utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}


def blocks(language):
    return [
        pytest.param(code, id=f"{path.stem}-{index}", marks=[pytest.mark.hub] * ("SmolLM2" in code))
        for path, text in PAGES.items()
        for index, code in enumerate(re.findall(rf"(?ms)^```{language}\n(.*?)^```", text))
    ]
