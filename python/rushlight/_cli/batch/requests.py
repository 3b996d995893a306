"""Reads and checks the input of a batch: a JSON object with a `custom_id` on each line."""

import hashlib
import io
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._files import decode_lines

ID_PREFIX = "batch_req_"
_MOST_PROBLEMS = 5


@dataclass(frozen=True, slots=True)
class Request:
    """One row of the input. Only its `custom_id` has been checked."""

    custom_id: str | int
    method: Any
    url: Any
    body: Any

    @property
    def key(self) -> str:
        return str(self.custom_id)

    @property
    def id(self) -> str:
        """The id of its result. It is a hash of the row, by which a later run sees a change."""
        # Deeper in the body the order of keys can matter, as it does in a schema.
        body = sorted(self.body.items()) if isinstance(self.body, dict) else self.body
        text = json.dumps([self.key, self.method, self.url, body])
        return ID_PREFIX + hashlib.sha256(text.encode()).hexdigest()[:32]


class Row(NamedTuple):
    """What stays in memory of a request."""

    line: int
    id: str


class Requests:
    """A checked input. It is copied to a temporary file, so it may be a pipe or be edited."""

    def __init__(self, file: io.BufferedReader, name: str) -> None:
        self.name = name
        self.rows: dict[str, Row] = {}
        """By `Request.key`, in the order of the input."""
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._read(file)
        except BaseException:
            self.close()
            raise

    def _read(self, file: io.BufferedReader) -> None:
        problems: list[str] = []
        for number, line in enumerate(decode_lines(file, self.name), 1):
            # Files that were joined keep their byte-order marks.
            if not (text := line.lstrip("\ufeff").strip()):
                continue
            try:
                request = _parse(text)
                if earlier := self.rows.get(request.key):
                    raise ValueError(
                        f"repeats the custom_id {request.custom_id!r:.80} of line {earlier.line}"
                    )
                self.rows[request.key] = Row(number, request.id)
                self._copy.write(text.encode() + b"\n")
            except ValueError as error:
                problems.append(f"line {number} {error}")
                if len(problems) == _MOST_PROBLEMS:
                    break
        if problems:
            raise ValueError(
                f"{self.name} must have one JSON object on each line, with a custom_id of its own, "
                f"so nothing was run: {'; '.join(problems)}"
            )
        if not self.rows:
            raise ValueError(f"{self.name} has no requests")

    def __iter__(self) -> Iterator[Request]:
        self._copy.seek(0)
        return (_parse(line.decode()) for line in self._copy)

    def close(self) -> None:
        self._copy.close()


def _parse(text: str) -> Request:
    """Raises a `ValueError` whose message goes on from the words "line 7"."""
    try:
        row = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON ({error.msg}: column {error.colno})") from None
    except (RecursionError, ValueError):
        raise ValueError("is nested too deeply, or has too long a number") from None
    if not isinstance(row, dict):
        raise ValueError("is not an object")
    custom_id: Any = row.get("custom_id")
    if custom_id in (None, ""):
        raise ValueError("has no custom_id")
    if type(custom_id) not in (str, int):
        raise ValueError("has a custom_id that is neither a string nor an integer")
    return Request(custom_id, row.get("method", "POST"), row.get("url"), row.get("body"))
