"""One generation, from its arguments to its reply. Both kinds of stream drive one of these."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any

from . import _checks, _core, _options
from ._errors import RushlightError
from ._loading import Loaded
from ._results import Chunk, Logprob, Reply, Timings, Usage
from ._tokenizer import Prompt


def tokenize(
    model: Loaded, prompt: Prompt, special: bool, template_args: Mapping[str, Any] | None
) -> list[int]:
    if isinstance(prompt, bytes | bytearray | Mapping) or not isinstance(prompt, Iterable):
        raise TypeError(
            "a prompt is a string, a list of messages or a list of token ids, "
            f"not {type(prompt).__name__}"
        )
    items: list[Any] = [] if isinstance(prompt, str) else list(prompt)
    if items and isinstance(items[0], Mapping):
        return model.tokenizer.encode_chat(items, special=special, template_args=template_args)
    if template_args:
        raise ValueError("template_args need a prompt that is a list of messages")
    if isinstance(prompt, str):
        return model.tokenizer.encode(prompt, special=special, add_bos=True)
    return _checks.token_ids(items, model.info.vocab_size)


class Job:
    def __init__(self, model: Loaded, prompt: Prompt, options: Mapping[str, object]) -> None:
        self._model = model
        # Callers append to their history while a stream of it waits to be started.
        self._prompt = prompt.copy() if isinstance(prompt, list) else prompt
        self._given = options
        self._options: dict[str, Any] = {}
        self._tokens: list[int] = []
        self._begun = 0.0
        self._lock = threading.Lock()
        self.request: _core.Request | None = None
        self.closed = False

    def begin(self) -> None:
        """Starts the clock, and checks the options."""
        self._begun = self._begun or time.monotonic()
        self._options = self._options or _options.resolve(
            self._given, self._model.core.recommended()
        )

    def prepare(self) -> None:
        """Renders and tokenizes the prompt, which may take a while."""
        self._tokens = tokenize(self._model, self._prompt, False, self._options["template_args"])

    def submit(self) -> _core.Request:
        """Queues the request, once."""
        with self._lock:
            if self.closed:
                raise RushlightError("the stream was closed before it started")
            if self.request is None:
                options = {**self._options, "seed": self._options["seed"] % 2**64}
                if (timeout := options["timeout"]) is not None:
                    timeout -= time.monotonic() - self._begun
                self.request = self._model.core.generate(self._tokens, options, timeout)
            return self.request

    def close(self) -> None:
        with self._lock:
            self.closed = True
        if self.request:
            self.request.cancel()

    def chunk(self, output: _core._Output) -> Chunk:
        text, tokens, _ = output
        return Chunk(text, tokens, self._logprobs(output))

    def reply(self, end: _core._End) -> Reply:
        output, reason, seconds = end
        text, tokens, _ = output
        usage = Usage(len(self._tokens), 0, len(tokens))
        seed = self._options["seed"]
        return Reply(text, tokens, reason, usage, Timings(*seconds), seed, self._logprobs(output))

    def _logprobs(self, output: _core._Output) -> list[Logprob] | None:
        if self._options["logprobs"] is None:
            return None
        tokenizer = self._model.core.tokenizer()

        def entry(token: int, logprob: float, top: Iterable[tuple[int, float]] = ()) -> Logprob:
            piece = tokenizer.piece(token)
            alternatives = [entry(*alternative) for alternative in top]
            return Logprob(token, piece.decode(errors="replace"), piece, logprob, alternatives)

        _, tokens, reports = output
        return [entry(token, *report) for token, report in zip(tokens, reports, strict=True)]
