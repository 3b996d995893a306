"""The manual's pages, and the code blocks in them."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {
    path: path.read_text("utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
RECOMMENDED = "Qwen/Qwen3.5-4B"
_HUB_IDS = ("SmolLM2", RECOMMENDED, "sentence-transformers/", "cross-encoder/", "intfloat/")


def blocks(language):
    return [
        pytest.param(
            code,
            id=f"{path.stem}-{index}",
            marks=[pytest.mark.hub] * any(it in code for it in _HUB_IDS),
        )
        for path, text in PAGES.items()
        for index, code in enumerate(
            re.findall(rf"(?ms)^```{language}(?: [^\n]*)?\n(.*?)^```", text)
        )
    ]


def page_with(code):
    return next(text for text in PAGES.values() if code in text)


def saved_files(page):
    """The blocks of a page that have a file name as their title, by that name."""
    return dict(re.findall(r'(?ms)^```\w+ title="(.+?)"\n(.*?)^```', page))
