"""One generation, from its prompt or snapshot to its reply. Both kinds of stream drive one."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from .. import _checks, _core
from .._chat import formats, syntax
from .._chat.reader import Reader, digest
from .._chat.tools import callable_schemas, choice_mode
from .._grammar import Grammar
from .._load.loader import Loaded
from .._results import Chunk, Logprob, Reply, Timings, Usage
from .._snapshot import Snapshot
from .bookmark import Bookmark
from .job import Job
from .options import ResumeOptions, resolve_options
from .prompts import is_chat, tokenize


class Generation(Job):
    # These are known once it is prepared.
    _start: _core._Prompt
    _mark: Bookmark
    _parse: Callable[[str], Any]
    _reader: Reader | None = None
    _earlier = ""
    """The text from before it was resumed."""
    _released = False
    """Whether the caller has had the text that the reader was holding back."""

    def prepare(self) -> _core.Order:
        options = self._options
        tokens, chat = tokenize(
            self._model, self._prompt, False, options["template_args"], options["tools"]
        )
        grammar = options["response_format"] if options["grammar"] is None else options["grammar"]
        if grammar is not None and not isinstance(grammar, Grammar):
            grammar = Grammar.json_schema(grammar)
        self._parse = grammar._parse if grammar else json.loads
        self._start = self._core_prompt(tokens, None)
        calls, grammar = self._with_calls(tokens, grammar)
        settled = {**options, "grammar": grammar, "negative_prompt": self._negative(tokens)}
        self._mark = Bookmark(settled, chat, len(tokens), 0, calls)
        return self._order()

    def _negative(self, tokens: list[int]) -> list[int] | None:
        """The ids that guidance steers away from, if it is on."""
        options = self._options
        if options["guidance_scale"] == 1:
            return None
        negative = [] if options["negative_prompt"] is None else options["negative_prompt"]
        named = (options["template_args"], options["tools"]) if is_chat(negative) else (None, None)
        return tokenize(self._model, negative, False, *named)[0] or tokens[-1:]

    def _with_calls(
        self, tokens: list[int], answer: Grammar | None
    ) -> tuple[syntax.Syntax | None, Grammar | None]:
        """How to find the calls in a turn, if it may have any, and the grammar of such turns."""
        options, tokenizer = self._options, self._model.tokenizer
        choice = choice_mode(options["tool_choice"])
        if not options["tools"] or (answer and choice == "none"):
            return None, answer
        if answer and answer._recipe[0] != "json_schema":
            raise ValueError("tools go together with a JSON Schema, but with no other grammar")
        schemas = callable_schemas(options["tools"], options["tool_choice"])
        key = digest(repr((options["seed"], tokens)))[:32]
        kind = formats.detect(tokenizer._chat.source(with_tools=True) or "")
        calls = syntax.Syntax(
            kind,
            list(schemas),
            not (answer and choice == "auto"),
            choice not in ("auto", "none"),
            key,
        )
        several = options["parallel_tool_calls"]
        grammar = syntax.grammar(calls, schemas, choice, several, answer, tokenizer._token_id)
        return None if choice == "none" else calls, grammar

    def _new_reader(self) -> Reader | None:
        if self._mark.calls is None:
            return None
        reader = Reader(self._mark.calls)
        reader.read(self._earlier, last=self._mark.released)
        return reader

    def _order(self) -> _core.Order:
        core, options = self._model.core, self._mark.options
        grammar = options["grammar"]
        matcher = grammar and _core.Matcher(grammar._core, core.tokenizer().vocabulary(), True)
        settings = {**options, "seed": options["seed"] % 2**64, "chat": self._mark.chat}
        settings["spell_controls"] = self._mark.calls is not None
        settings["negative"] = options["negative_prompt"]
        order, self._earlier = core.generation(self._start, settings, matcher)
        self._reader, self._released = self._new_reader(), self._mark.released
        return order

    def bookmark(self, request: _core.Request, timeout: float | None) -> _core.Request:
        """Asks for a snapshot at the last chunk that the caller has had."""
        timeout = None if timeout is None else _checks.seconds("timeout", timeout)
        received, flushed, level = request.received()
        mark, prompt = replace(self._mark, released=self._released), self._start.copy()
        prompt["tokens"] = prompt["tokens"] + received
        if (limit := mark.options["max_tokens"]) is not None:
            mark = replace(mark, options={**mark.options, "max_tokens": limit - len(received)})
        if level is not None:
            mark = replace(mark, level=level)
        if flushed:
            mark = replace(mark, flushed_at=len(prompt["tokens"]))
        core = self._model.core
        return core.submit(core.bookmark(prompt, request, mark.dump()), timeout)

    def chunk(self, output: _core._Output) -> Chunk:
        text, reasoning, tokens, _ = output
        text, deltas = self._reader.read(text) if self._reader else (text, [])
        self._released = False
        return Chunk(text, tokens, self._logprobs(output), reasoning, deltas)

    def last_chunk(self) -> Chunk | None:
        """After the engine's last: text that was held back because it might have begun a call."""
        text = self._reader.read("", last=True)[0] if self._reader else ""
        self._released = True
        return Chunk(text, [], self._logprobs(("", "", [], []))) if text else None

    def reply(self, end: _core._End) -> Reply:
        output, reason, (cached, shifted), seconds = end
        text, reasoning, tokens, _ = output
        options = self._mark.options
        limit = "max_tokens" if len(tokens) == options["max_tokens"] else "a full context"
        if reader := self._new_reader():
            text, _ = reader.read(text, last=True)
            self._reader, self._released = reader, True
        calls = reader.calls if reader else []
        ending: Literal["stop", "tool_calls"] = (
            "tool_calls" if calls and reason == "end" else "stop"
        )
        return Reply(
            text,
            tokens,
            "length" if reason == "length" else ending,
            Usage(len(self._start["tokens"]), cached, len(tokens), shifted),
            Timings(*seconds),
            options["seed"],
            self._logprobs(output),
            reasoning or None,
            self._parse,
            {"end": None, "stop string": "a stop string", "length": limit}[reason],
            tool_calls=calls,
        )

    def _logprobs(self, output: _core._Output) -> list[Logprob] | None:
        if self._mark.options["logprobs"] is None:
            return None
        tokenizer = self._model.core.tokenizer()

        def entry(token: int, logprob: float, top: Iterable[tuple[int, float]] = ()) -> Logprob:
            piece = tokenizer.piece(token)
            alternatives = [entry(*alternative) for alternative in top]
            return Logprob(token, piece.decode(errors="replace"), piece, logprob, alternatives)

        _, _, tokens, reports = output
        return [entry(token, *report) for token, report in zip(tokens, reports, strict=True)]


class Resumption(Generation):
    def __init__(self, model: Loaded, snapshot: Snapshot, options: Mapping[str, object]) -> None:
        super().__init__(model, [], options)
        self._snapshot = snapshot

    def begin(self) -> None:
        _checks.instance("snapshot", self._snapshot, Snapshot)
        _checks.known_options(self._given, ResumeOptions.__annotations__)
        super().begin()

    def prepare(self) -> _core.Order:
        mark = Bookmark.of(self._snapshot)
        given = {name: value for name, value in self._given.items() if value is not None}
        merged = {**mark.options, **given, "snapshot": self._snapshot}
        self._options = resolve_options(merged, self._model.core.recommended())
        self._mark = replace(mark, options=self._options)
        resumes = mark.prompt_tokens, mark.flushed_at, mark.level
        self._start = self._core_prompt(self._snapshot.tokens, resumes)
        order = self._order()
        self._parse = partial(_parse_after, self._earlier)
        return order


def _parse_after(earlier: str, text: str) -> Any:
    return json.loads(earlier + text)
