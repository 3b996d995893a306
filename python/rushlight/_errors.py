"""The exceptions. A wrong argument is a plain `ValueError` or `TypeError` instead."""


class RushlightError(Exception):
    """The base of Rushlight's errors. Raised itself for a closed model or an internal failure."""


class ModelLoadError(RushlightError):
    """A model can't be found, is damaged, or uses something that isn't supported."""


class ContextLengthError(RushlightError):
    """A prompt doesn't fit in the context."""

    def __init__(self, message: str, prompt_tokens: int = 0, context_length: int = 0) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens
        self.context_length = context_length


class OverloadedError(RushlightError):
    """As many requests as `max_concurrency` and `max_queue` allow are already in the engine."""


class DeviceError(RushlightError):
    """The device that was asked for isn't available."""
