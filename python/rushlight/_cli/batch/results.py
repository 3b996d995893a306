"""The output of a batch, which is also all that a later run knows of earlier ones."""

import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from .requests import ID_PREFIX, Request

_LINE_START = f'{{"id":"{ID_PREFIX}'.encode()


class Result(NamedTuple):
    """What stays in memory of a result."""

    line: int
    id: str
    has_failed: bool


class Results:
    """A file that gets a line as each row ends. Whole lines are never changed or removed."""

    def __init__(self, path: Path, model: str) -> None:
        self.path, self._model = path, model
        self.rows: dict[str, Result] = {}
        """The latest result for each `Request.key`. A row that was retried has several lines."""
        self._lines = 0
        self._cut_at: int | None = None
        """Where a last line starts that an interrupted run left unfinished."""
        self._lacks_line_end = False
        self._file = path.open("a+b")
        try:
            self._lock()
            self._read()
        except BaseException:
            self._file.close()
            raise

    def _lock(self) -> None:
        """Keeps a second run from answering the same rows. The lock ends with the process."""
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is writing {self.path}") from None

    def _read(self) -> None:
        start = self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            is_ended = line.endswith(b"\n")
            if line.strip() and not self._take_in(line, number):
                # After a power failure, a file may end in zeros.
                if is_ended or not _LINE_START.startswith(line.rstrip(b"\0")[: len(_LINE_START)]):
                    raise ValueError(
                        f"line {number} of {self.path} is not a result of `rushlight batch`; "
                        "choose another output file, or delete that line"
                    )
                self._cut_at = start
                return
            start, self._lines, self._lacks_line_end = start + len(line), number, not is_ended

    def _take_in(self, line: bytes, number: int) -> bool:
        """Notes the result on a line, or returns false if that is no result."""
        try:
            result = json.loads(line.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            return False
        match result:
            case {"error": None, "response": {"body": {"model": model}}} if model != self._model:
                raise ValueError(
                    f"line {number} of {self.path} is an answer of {model!r:.80}, not of "
                    f"{self._model!r}; choose another output file, or if the model is the same, "
                    "give its earlier name as --name"
                )
            case {"id": str(name), "custom_id": str() | int() as custom_id, "error": error}:
                self.rows[str(custom_id)] = Result(number, name, error is not None)
                return name.startswith(ID_PREFIX)
        return False

    def end_last_line(self) -> bool:
        """Makes the file end with a whole line. Returns whether it removed part of one."""
        if self._cut_at is not None:
            self._file.truncate(self._cut_at)
        elif self._lacks_line_end:
            self._file.write(b"\n")
        return self._cut_at is not None

    def add(self, request: Request, response: object, error: object) -> None:
        """Appends a row's result, and hands it to the system so that it outlives this process."""
        result: dict[str, Any] = {"id": request.id, "custom_id": request.custom_id}
        result |= {"response": response, "error": error}
        # In ASCII, no reader can take a character of a reply for the end of a line.
        self._file.write(json.dumps(result, separators=(",", ":")).encode() + b"\n")
        self._file.flush()
        self._lines += 1
        self.rows[request.key] = Result(self._lines, result["id"], error is not None)

    def close(self) -> None:
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())
