"""One generation, from its arguments to its reply. Both kinds of stream drive one of these."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import _checks, _core, _options
from ._errors import RushlightError
from ._grammar import Grammar
from ._loading import Loaded
from ._results import Chunk, Logprob, Reply, Timings, Usage
from ._tokenizer import Prompt


def tokenize(
    model: Loaded, prompt: Prompt, special: bool, template_args: Mapping[str, Any] | None
) -> tuple[list[int], bool]:
    """The prompt's ids, and whether it is a chat."""
    if isinstance(prompt, bytes | bytearray | Mapping) or not isinstance(prompt, Iterable):
        raise TypeError(
            "a prompt is a string, a list of messages or a list of token ids, "
            f"not {type(prompt).__name__}"
        )
    items: list[Any] = [] if isinstance(prompt, str) else list(prompt)
    if items and isinstance(items[0], Mapping):
        ids = model.tokenizer.encode_chat(items, special=special, template_args=template_args)
        return ids, True
    if template_args:
        raise ValueError("template_args need a prompt that is a list of messages")
    if isinstance(prompt, str):
        return model.tokenizer.encode(prompt, special=special, add_bos=True), False
    return _checks.token_ids(items, model.info.vocab_size), False


class Job:
    def __init__(self, model: Loaded, prompt: Prompt, options: Mapping[str, object]) -> None:
        self._model = model
        # Callers append to their history while a stream of it waits to be started.
        self._prompt = prompt.copy() if isinstance(prompt, list) else prompt
        self._given = options
        self._options: dict[str, Any] = {}
        self._tokens: list[int] = []
        self._chat = False
        self._matcher: _core.Matcher | None = None
        self._parse: Callable[[str], Any] = json.loads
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
        """Tokenizes the prompt and compiles the grammar, which may take a while."""
        model, options = self._model, self._options
        self._tokens, self._chat = tokenize(model, self._prompt, False, options["template_args"])
        grammar = options["response_format"] if options["grammar"] is None else options["grammar"]
        if grammar is not None:
            grammar = grammar if isinstance(grammar, Grammar) else Grammar.json_schema(grammar)
            self._matcher = _core.Matcher(grammar._core, model.core.tokenizer().vocabulary(), True)
            self._parse = grammar._parse

    def submit(self) -> _core.Request:
        """Queues the request, once."""
        with self._lock:
            if self.closed:
                raise RushlightError("the stream was closed before it started")
            if self.request is None:
                options = {
                    **self._options,
                    "seed": self._options["seed"] % 2**64,
                    "chat": self._chat,
                }
                if (timeout := options["timeout"]) is not None:
                    timeout -= time.monotonic() - self._begun
                matcher = self._matcher
                self.request = self._model.core.generate(self._tokens, options, matcher, timeout)
                # The grammar's automaton is free for the next request as soon as this one ends.
                self._matcher = None
            return self.request

    def close(self) -> None:
        with self._lock:
            self.closed = True
        if self.request:
            self.request.cancel()

    def chunk(self, output: _core._Output) -> Chunk:
        text, reasoning, tokens, _ = output
        return Chunk(text, tokens, self._logprobs(output), reasoning)

    def reply(self, end: _core._End) -> Reply:
        output, reason, seconds = end
        text, reasoning, tokens, _ = output
        limit = "max_tokens" if len(tokens) == self._options["max_tokens"] else "a full context"
        return Reply(
            text,
            tokens,
            "length" if reason == "length" else "stop",
            Usage(len(self._tokens), 0, len(tokens)),
            Timings(*seconds),
            self._options["seed"],
            self._logprobs(output),
            reasoning or None,
            self._parse,
            {"end": None, "stop string": "a stop string", "length": limit}[reason],
        )

    def _logprobs(self, output: _core._Output) -> list[Logprob] | None:
        if self._options["logprobs"] is None:
            return None
        tokenizer = self._model.core.tokenizer()

        def entry(token: int, logprob: float, top: Iterable[tuple[int, float]] = ()) -> Logprob:
            piece = tokenizer.piece(token)
            alternatives = [entry(*alternative) for alternative in top]
            return Logprob(token, piece.decode(errors="replace"), piece, logprob, alternatives)

        _, _, tokens, reports = output
        return [entry(token, *report) for token, report in zip(tokens, reports, strict=True)]
