"""Takes a request from a call's arguments to the engine's queue, blocking or awaited."""

from __future__ import annotations

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from .. import _checks, _core
from .._errors import RushlightError
from .._load.loader import LoadedModel
from .._load.tokenizer import Prompt
from .options import PrefillOptions, check_priority, resolve_options
from .prompts import copied, tokenize_prefix


class PendingRequest(ABC):
    """A request that a caller has described, and its handle in the engine once it is submitted.

    Starting it takes three steps: `begin`, `prepare` and `submit`. Asynchronous callers run the
    first two on the pool, which may interrupt them and start them anew.
    """

    def __init__(self, model: LoadedModel, prompt: Prompt, options: Mapping[str, object]) -> None:
        self._model = model
        # Callers append to their history while a stream of it waits to be started.
        self._prompt = prompt.copy() if isinstance(prompt, list) else prompt
        self._given = options
        self._options: dict[str, Any] = {}
        self._begun = 0.0
        self._lock = threading.Lock()
        self.request: _core.RequestHandle | None = None
        self.closed = False
        self.group: int | None = None
        """Requests with the same number share one caller's place in the engine's queue."""
        self.paced = False
        """Whether the caller bounds its own requests, so that no full queue may refuse this one."""

    def begin(self) -> None:
        """Starts the clock for the timeout, and checks the options."""
        self._begun = self._begun or time.monotonic()
        self._options = self._options or resolve_options(
            self._given, self._model.core.recommended()
        )

    @abstractmethod
    def prepare(self) -> _core.Request:
        """Tokenizes the prompt, compiles the grammar and checks the snapshot."""

    def submit(self, prepared: _core.Request) -> _core.RequestHandle:
        """Puts the request in the engine's queue, unless it is there already."""
        with self._lock:
            if self.closed:
                raise RushlightError("the stream was closed before it started")
            if self.request is None:
                self.request = self._model.core.submit(
                    prepared, self._time_left(), self.group, self._options["priority"], self.paced
                )
                self._on_submitted(self.request)
            return self.request

    def _on_submitted(self, request: _core.RequestHandle) -> None:  # noqa: B027
        """Runs once, when the engine has accepted the request, and before any `close` can."""

    def start(self) -> _core.RequestHandle:
        """Submits the request if that hasn't been done, and returns its handle."""
        if self.request:
            return self.request
        self.begin()
        return self.submit(self.prepare())

    async def astart(self) -> _core.RequestHandle:
        """Like `start`, without blocking the event loop."""
        if self.request:
            return self.request
        # These take a while to import, and blocking calls never need them.
        import asyncio

        from .._work import pool

        def prepare() -> _core.Request:
            self.begin()
            return self.prepare()

        self._begun = self._begun or time.monotonic()
        # Only this task submits, so a cancellation during the preparation leaves no work behind.
        try:
            async with asyncio.timeout(self._time_left()):
                limit = None if self.paced else self._model.queue_limit
                given = self._given.get("priority")
                priority = 0 if given is None else check_priority("priority", given)
                prepared = await pool.run(
                    prepare, self._inputs(), queue_limit=limit, priority=priority
                )
        except TimeoutError:
            raise TimeoutError("the request was not prepared within its timeout") from None
        return self.submit(prepared)

    def close(self) -> None:
        """Cancels the request, or keeps it from being submitted."""
        with self._lock:
            self.closed = True
        if self.request:
            self.request.cancel()

    def drop_inputs(self) -> None:
        """Lets go of what only preparing needs, and may be far larger than the prompt's tokens.

        The request must have been submitted, and so must any that is derived from it.
        """
        self._prompt, self._given, self._options["negative_prompt"] = [], {}, None
        # This is the request's own copy, which its other copies of the options refer to as well.
        if variables := self._options["template_args"]:
            variables.clear()

    @property
    def borrows(self) -> bool:
        """Whether the request's snapshot reads from a caller's buffer."""
        snapshot = self._options.get("snapshot")
        return bool(snapshot and snapshot._borrows)

    def _time_left(self) -> float | None:
        given = self._given.get("timeout")
        timeout = math.inf if given is None else _checks.seconds("timeout", given)
        return None if timeout == math.inf else timeout - (time.monotonic() - self._begun)

    def _inputs(self) -> object:
        """What the cost of `prepare` grows with."""
        return self._prompt, self._given

    def _copied_prompt(self) -> str | list[Any]:
        """The prompt as a string or a list. An iterator is read only once."""
        self._prompt = copied("a prompt", self._prompt)
        return self._prompt

    def _core_prompt(self, tokens: list[int], resumes: _core._Resumes | None) -> _core._Prompt:
        options = self._options
        return {
            "tokens": tokens,
            "salt": options["cache_salt"],
            "snapshot": options["snapshot"] and options["snapshot"]._core,
            "keep_tokens": options["keep_tokens"] if options["overflow"] == "shift" else None,
            "next_turn_prefix": None,
            "resumes": resumes,
        }


class Prefill(PendingRequest):
    """A request that computes a prompt's KV cache and returns it as a snapshot."""

    def begin(self) -> None:
        _checks.known_options(self._given, PrefillOptions.__annotations__)
        super().begin()

    def prepare(self) -> _core.Request:
        variables, tools = self._options["template_args"], self._options["tools"]
        tokens = tokenize_prefix(self._model, self._copied_prompt(), variables, tools)
        return self._model.core.prefill(self._core_prompt(tokens, None))
