"""The base of the tiny models whose GGUF metadata is recorded from llama.cpp's converter."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import tiny

RECORDS = Path(__file__).parents[1] / "expected/converter.json"


@dataclass
class FamilyBase(tiny.Tiny):
    """A subclass sets `architecture`, GGUF's name for it, and gives the shapes and GGUF tensors."""

    name: str = ""
    lost: dict | None = field(default_factory=dict)
    """Metadata that the converter drops, or `None` if GGUF has no way to say what it drops."""

    def write_gguf(self, path, kind="F32", metadata=None):
        converted = json.loads(RECORDS.read_text())[self.name]["metadata"]
        metadata = converted | self.lost | (metadata or {})
        return super().write_gguf(path, kind, metadata, self.architecture)

    def _model_metadata(self):
        return {}


def renamed(name, table):
    """GGUF's name for a tensor. The table's keys have neither `.weight` nor a layer's prefix."""
    layer, stem, ending = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+?)(\.weight)?", name).groups(
        ""
    )
    return (layer and f"blk.{layer}.") + table[stem] + ending
