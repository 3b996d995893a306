"""Writes a GGUF file of random weights a piece at a time, so that it may be larger than memory."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Tensor = tuple[int, ...] | NDArray[np.float32]
"""The shape of a random F16 matrix, or the values of an F32 tensor."""

# Matrices are cut from one cycle of random values, as drawing billions would take minutes. Its
# length is a prime, so that no two rows of a matrix begin at the same place in it.
POOL = 16_777_259
DEVIATION = 0.02


def write(
    path: Path, architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Whole numbers in `metadata` become 32 bits wide, as in the files of llama.cpp's converter."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    for key, value in metadata.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor_info(name, tensor, np.dtype(np.float16), 2 * math.prod(tensor))
        else:
            writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    rng = np.random.default_rng(0)
    pool = (DEVIATION * rng.standard_normal(POOL, np.float32)).astype(np.float16)
    with path.open("ab") as file:
        for tensor in tensors.values():
            file.write(bytes(-file.tell() % writer.data_alignment))
            if isinstance(tensor, tuple):
                file.writelines(_cycle(pool, int(rng.integers(POOL)), math.prod(tensor)))
            else:
                file.write(tensor.tobytes())
        file.write(bytes(-file.tell() % writer.data_alignment))


def _cycle(pool: NDArray[np.float16], start: int, count: int) -> Iterator[memoryview]:
    while count:
        piece = pool[start : start + count]
        yield piece.data
        start, count = 0, count - len(piece)


def tokenizer(vocabulary: Path, template: Path) -> dict[str, Any]:
    """The tokenizer's metadata in one of llama.cpp's vocabulary files, and a chat template."""
    fields = gguf.GGUFReader(vocabulary).fields.items()
    found = {key: field.contents() for key, field in fields if key.startswith("tokenizer.ggml.")}
    return found | {"tokenizer.chat_template": template.read_text(encoding="utf-8")}


def filled(length: int, value: float = 1.0) -> NDArray[np.float32]:
    return np.full(length, value, np.float32)
