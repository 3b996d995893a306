"""A Llama with random weights, as a GGUF file, for checks that need no download."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .. import _core

_ALIGNMENT = 32
_BLOCK = 32
_TYPE_NUMBERS = {"F32": 0, "Q4_0": 2, "Q8_0": 8}
# Matrices are drawn from a pool of this many blocks: quantizing a billion weights takes minutes.
_POOL = 1 << 14


@dataclass(frozen=True, slots=True)
class RandomLlama:
    format: str
    layers: int
    hidden: int
    vocabulary: int

    def write(self, path: Path) -> Path:
        rng, shapes = np.random.default_rng(0), self._shapes()
        noise = rng.standard_normal(_POOL * _BLOCK, np.float32) / np.float32(math.sqrt(self.hidden))
        pool = np.frombuffer(_core.quantize(self.format, noise), np.uint8).reshape(_POOL, -1)
        entries = self._metadata()
        header = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(entries))
        header += b"".join(_string(key) + _value(value) for key, value in entries.items())
        offset = 0
        for name, shape in shapes.items():
            kind = _TYPE_NUMBERS["F32" if len(shape) == 1 else self.format]
            header += _string(f"{name}.weight")
            header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)
            offset += math.prod(shape) // _BLOCK * (4 * _BLOCK if kind == 0 else pool.shape[1])
        with path.open("wb") as file:
            file.write(header + bytes(-len(header) % _ALIGNMENT))
            for shape in shapes.values():
                blocks = rng.integers(_POOL, size=math.prod(shape) // _BLOCK)
                file.write((np.ones(shape, "<f4") if len(shape) == 1 else pool[blocks]).tobytes())
        return path

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        hidden = self.hidden
        layer = {
            **dict.fromkeys(["attn_norm", "ffn_norm"], (hidden,)),
            **dict.fromkeys(["attn_q", "attn_output"], (hidden, hidden)),
            **dict.fromkeys(["attn_k", "attn_v"], (hidden // 4, hidden)),
            **dict.fromkeys(["ffn_gate", "ffn_up"], (4 * hidden, hidden)),
            "ffn_down": (hidden, 4 * hidden),
        }
        inner = {f"blk.{n}.{name}": layer[name] for n in range(self.layers) for name in layer}
        outer = dict.fromkeys(["token_embd", "output"], (self.vocabulary, hidden))
        return {**outer, "output_norm": (hidden,), **inner}

    def _metadata(self) -> dict[str, int | str | list[str]]:
        return {
            "general.architecture": "llama",
            "llama.block_count": self.layers,
            "llama.context_length": 2048,
            "llama.embedding_length": self.hidden,
            "llama.feed_forward_length": 4 * self.hidden,
            "llama.attention.head_count": self.hidden // 64,
            "llama.attention.head_count_kv": self.hidden // 256,
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": [f"<0x{byte:02X}>" for byte in range(256)],
        }


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value: int | str | list[str]) -> bytes:
    """Encodes a metadata value, after GGUF's number for its type."""
    if isinstance(value, int):
        return struct.pack("<II", 4, value)
    if isinstance(value, str):
        return struct.pack("<I", 8) + _string(value)
    return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(_string, value))
