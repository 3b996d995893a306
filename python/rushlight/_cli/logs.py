"""The flags for logging, and the handler that writes the log to stderr."""

import argparse
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

_LEVELS = ["debug", "info", "warning", "error", "critical"]
# What every record has. The rest came from its `extra`.
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


def add_logging(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("logging").add_argument
    add(
        "--log-level",
        type=str.lower,
        choices=_LEVELS,
        help="warning by default; info adds a line for each request",
    )
    add("--log-format", choices=["text", "json"], help="json writes an object on each line")


@contextmanager
def configured(args: argparse.Namespace) -> Iterator[None]:
    """Sends the log to stderr as the flags say. Without any, Python prints the warnings itself."""
    name, form, access = (
        getattr(args, it, None) for it in ("log_level", "log_format", "access_log")
    )
    if (name, form, access) == (None, None, None):
        yield
        return
    level = logging.getLevelNamesMapping()[(name or "warning").upper()]
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
    handler.setFormatter(_JsonFormatter() if form == "json" else text)
    levels = {
        "rushlight": level,
        "rushlight.access": {None: level, True: min(level, logging.INFO), False: logging.ERROR}[
            access
        ],
        "uvicorn": max(level, logging.WARNING),
    }
    before = {name: logging.getLogger(name).level for name in levels}
    try:
        for name in levels:
            logging.getLogger(name).setLevel(levels[name])
        logging.root.addHandler(handler)
        yield
    finally:
        logging.root.removeHandler(handler)
        for name in levels:
            logging.getLogger(name).setLevel(before[name])


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS},
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)
