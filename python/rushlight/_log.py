"""The package's logger. `logging` takes a while to import, and only a load has anything to say."""

from typing import Literal


def log(level: Literal["info", "warning"], message: str) -> None:
    import logging

    getattr(logging.getLogger("rushlight"), level)(message, stacklevel=2)
