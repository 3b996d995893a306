"""The package's logger. It imports `logging` only when first used, since that import is slow."""

from typing import Literal


def log(level: Literal["info", "warning"], message: str) -> None:
    import logging

    getattr(logging.getLogger("rushlight"), level)(message, stacklevel=2)
