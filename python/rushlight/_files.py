"""Reads text files however an editor saved them."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

# UTF-32's little-endian byte-order mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ESCAPED_BYTE = re.compile(r"[\udc80-\udcff]")


def read_text(path: str | os.PathLike[str]) -> str:
    return decode_text(Path(path).read_bytes(), os.fspath(path))


def decode_text(data: bytes, name: str) -> str:
    """Decodes UTF-8, or what a byte-order mark names, and makes every line ending `\\n`."""
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding)
        line, kind = _unify_line_ends(before).count("\n") + 1, encoding.removesuffix("-sig").upper()
        raise ValueError(f"{name} is not valid {kind} at line {line}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{name} holds NUL bytes, as UTF-16 does; save it as UTF-8")
    return _unify_line_ends(text)


def decode_lines(file: io.BufferedReader, name: str) -> Iterator[str]:
    """Like `decode_text`, but line by line, for a file that may be too large for memory."""
    with io.TextIOWrapper(file, _encoding(file.peek(4)), errors="surrogateescape") as text:
        for number, line in enumerate(text, 1):
            if "\0" in line:
                raise ValueError(f"{name} holds NUL bytes, as UTF-16 does; save it as UTF-8")
            if not line.isascii() and _ESCAPED_BYTE.search(line):
                raise ValueError(f"{name} is not valid UTF-8 at line {number}; save it as UTF-8")
            yield line


def _encoding(start: bytes) -> str:
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
    return next(marked, "utf-8-sig")


def _unify_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
