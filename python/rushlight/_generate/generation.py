"""Builds a generation's request, and turns the engine's output into chunks and a reply."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

from .. import _checks, _core
from .._chat import reasoning
from .._chat.reader import Reader
from .._errors import SnapshotError
from .._grammar import Grammar
from .._load.loader import LoadedModel, ScriptedReply
from .._load.tokenizer import Prompt
from .._monitor.record import RequestRecord
from .._monitor.spans import request_attributes
from .._results import Chunk, GenerationTimeoutError, Logprob, Reply, Timings, ToolCall, Usage
from .._snapshot import Snapshot
from . import logprobs
from .describe import with_description
from .infill import infill_prompt
from .options import ResumeOptions, resolve_options
from .prompt_logprobs import prompt_logprobs
from .prompts import continued_text, is_chat, next_turn_prefix, rendered, tokenize
from .request import PendingRequest
from .resume import ResumeState
from .turn import call_key, plan_turn, turn_marks
from .waiting import Procedure

_NO_OUTPUT: _core._Output = {"text": "", "reasoning": "", "tokens": [], "logprobs": b""}


class Generation(PendingRequest):
    """One generation, from its prompt to its reply. `Stream` and `AsyncStream` each drive one."""

    # `prepare` sets these.
    _engine_prompt: _core._Prompt
    _state: ResumeState
    _parse: Callable[[str], Any]
    _reader: Reader | None = None
    _earlier_text = ""
    """The text that was generated before the stream was resumed."""
    _scripted: ScriptedReply | None = None
    _constraint: Grammar | None = None
    """In a fake model, the reply and the grammar that it must satisfy."""
    max_logprobs = logprobs.MAX_IN_STREAM
    """The most tokens and alternatives to report. It can be lowered until the request starts."""

    def __init__(self, model: LoadedModel, prompt: Prompt, options: Mapping[str, object]) -> None:
        super().__init__(model, prompt, options)
        self.record = RequestRecord(model.totals, "generate", options)
        # A span needs its name before the prompt has been checked.
        first = next(iter(prompt), None) if isinstance(prompt, Sequence) else None
        self.record.span_operation = "chat" if isinstance(first, Mapping) else "text_completion"

    def start(self) -> _core.RequestHandle:
        if self.request:
            return self.request
        with self._starting():
            return super().start()

    async def astart(self) -> _core.RequestHandle:
        if self.request:
            return self.request
        with self._starting():
            return await super().astart()

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """Wraps an attempt to start. One that follows a refusal gets a log record of its own."""
        if not self.closed:
            self.record.open()
        with self.recording_errors():
            yield

    def _on_submitted(self, request: _core.RequestHandle) -> None:
        # Another task that was starting this stream may have been cancelled, and ended the record.
        self.record.open()
        self.record.track(request)

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Ends the record with any error, and gives a timeout the reply so far."""
        try:
            yield
        except BaseException as error:
            # A reader whose stream another thread has closed gets an error, which is no failure.
            if self.closed:
                self.record.abandon()
            self.record.fail(error)
            if type(error) is not TimeoutError:
                raise
            timeout = GenerationTimeoutError(*error.args)
            timeout.reply = self._reply_so_far()
            raise timeout from None

    def record_end(self, request: _core.RequestHandle) -> None:
        """Ends the record of a stream that has been read to its last chunk."""
        calls = self._reader.calls if self._reader else []
        self.record.finish(_finish_reason(request.progress()["reason"], calls))

    def close(self) -> None:
        super().close()
        self.record.abandon()

    def prepare(self) -> _core.Request:
        options = self._options
        given = self._copied_prompt()
        if options["suffix"] is not None:
            given = infill_prompt(self._model, given, options["suffix"])
        answer = options["response_format"] if options["grammar"] is None else options["grammar"]
        if answer is not None and not isinstance(answer, Grammar):
            answer = Grammar.json_schema(answer)
        if answer and options["describe_format"]:
            given = with_description(given, answer)
        prompt = rendered(self._model, given, options)
        tokens, chat = prompt.tokens, is_chat(prompt.items)
        self.record.dropped_messages = prompt.dropped_messages
        continued = continued_text(prompt.items) if options["continue_final_message"] else None
        turn = plan_turn(self._model.tokenizer, options, tokens, answer, continued)
        self._parse = answer._parse if answer else json.loads
        if turn.begun:
            self._parse = partial(_parse_after, turn.begun, parse=self._parse)
        self._engine_prompt = self._core_prompt(tokens, None)
        is_recurrent = any(group.kind == "recurrent" for group in self._model.info.cache_groups)
        if chat and is_recurrent and continued is None:
            rendering = options["template_args"], options["tools"]
            shared = next_turn_prefix(self._model, list(prompt.items), tokens, *rendering)
            self._engine_prompt["next_turn_prefix"] = shared
        negative = self._negative_prompt_ids(tokens)
        settled = {**options, "grammar": turn.grammar, "negative_prompt": negative}
        marks = turn_marks(self._model.tokenizer, options, tokens, turn, chat, continued)
        self._state = ResumeState(
            settled, chat, len(tokens), 0, turn.calls, reasoning=marks, begun=turn.begun
        )
        self._follow_script(self._copied_prompt, self._given, turn.grammar)
        return self._engine_request()

    def _follow_script(
        self,
        copy_prompt: Callable[[], str | list[Any]],
        given: Mapping[str, object],
        grammar: Grammar | None,
    ) -> None:
        """In a fake model, replaces the turn's grammar with one that allows only the next reply."""
        # The engine is about to refuse a prompt that leaves no room, which should use no reply.
        if (
            self._model.script is None
            or self._state.prompt_tokens >= self._model.info.context_length
        ):
            return
        # Preparing may start anew, and must not take a second reply then.
        self._scripted = self._scripted or self._model.script(copy_prompt(), given)
        self._constraint, state = grammar, self._state
        if (text := self._scripted(grammar, state.calls, state.begun)) is not None:
            dictated = Grammar.choice([state.begun + text])
            calls = state.calls and replace(state.calls, untagged=False)
            self._state = replace(
                state, options={**state.options, "grammar": dictated}, calls=calls
            )

    @property
    def text_before(self) -> str:
        """The text that a resumed or continued reply goes on from."""
        earlier = self._earlier_text
        if self._reader:
            earlier, _ = self._reader.restarted().read(earlier)
        return self._state.begun + earlier

    def _negative_prompt_ids(self, tokens: list[int]) -> list[int] | None:
        """Returns the prompt of the negative sequence, or `None` if guidance is off."""
        options = self._options
        if options["guidance_scale"] == 1:
            return None
        negative = [] if options["negative_prompt"] is None else options["negative_prompt"]
        named = (options["template_args"], options["tools"]) if is_chat(negative) else (None, None)
        return tokenize(self._model, negative, False, *named)[0] or tokens[-1:]

    def _caught_up(self, reader: Reader) -> Reader:
        """Has a new parser of tool calls read the text from before any resumption."""
        earlier, released_at = self._earlier_text, self._state.released_at
        if released_at is not None:
            reader.read(earlier[:released_at], last=True)
        reader.read(earlier[released_at or 0 :])
        return reader

    def _engine_request(self) -> _core.Request:
        core, options = self._model.core, self._state.options
        self.record.span_operation = "chat" if self._state.chat else "text_completion"
        self.record.span_attributes |= request_attributes(options)
        grammar = options["grammar"]
        matcher = grammar and _core.Matcher(grammar._core, core.tokenizer().vocabulary(), True)
        if matcher and self._state.begun and not matcher.begin_with(self._state.begun):
            raise SnapshotError("the snapshot's continued message doesn't fit its grammar")
        settings = {**options, "seed": options["seed"] % 2**64}
        marks, calls = self._state.reasoning or reasoning.TurnMarks(), self._state.calls
        settings["reasoning"] = asdict(marks)
        template = self._model.tokenizer._chat.source(with_tools=False)
        settings["reasoning_tags"] = reasoning.tag_ids(self._model.tokenizer._core, template)
        settings["call_starts"] = calls.starts if calls and marks.ends_at_calls else []
        settings["spell_controls"] = self._state.calls is not None
        settings["negative"] = options["negative_prompt"]
        if options["logprobs"] is not None:
            width = 1 + min(options["logprobs"], self._model.info.vocab_size)
            limit = logprobs.bounded_max_tokens(options["max_tokens"], width, self.max_logprobs)
            settings["max_tokens"] = limit
        prepared, self._earlier_text = core.generation(self._engine_prompt, settings, matcher)
        self._reader = self._caught_up(Reader(calls, grammar)) if calls else None
        return prepared

    def submit_snapshot(
        self, request: _core.RequestHandle, timeout: float | None
    ) -> _core.RequestHandle:
        """Submits a request for a snapshot of the stream, up to the last chunk that was read."""
        timeout = None if timeout is None else _checks.seconds("timeout", timeout)
        received = request.received()
        released_at = self._reader.released_at if self._reader else None
        state = replace(self._state, released_at=released_at)
        prompt = self._engine_prompt.copy()
        prompt["tokens"] = prompt["tokens"] + received["tokens"]
        if (limit := state.options["max_tokens"]) is not None:
            left = limit - len(received["tokens"])
            state = replace(state, options={**state.options, "max_tokens": left})
        if received["mirostat_mu"] is not None:
            state = replace(state, mirostat_mu=received["mirostat_mu"])
        if received["steered"]:
            state = replace(state, steered=True)
        if received["flushed"]:
            state = replace(state, flushed_at=len(prompt["tokens"]))
        core = self._model.core
        prepared = core.stream_snapshot(prompt, request, state.to_json())
        return core.submit(prepared, timeout, priority=state.options["priority"])

    def chunk(self, output: _core._Output, reported: list[Logprob] | None) -> Chunk:
        """Turns one piece of the engine's output, and its logprobs, into a `Chunk`."""
        text, deltas = self._reader.read(output["text"]) if self._reader else (output["text"], [])
        return Chunk(text, output["tokens"], reported, output["reasoning"], deltas)

    def last_chunk(self) -> Chunk | None:
        """Returns what was held back as the possible start of a call, when the stream ends."""
        text, deltas = self._reader.read("", last=True) if self._reader else ("", [])
        reported: list[Logprob] | None = None if self._state.options["logprobs"] is None else []
        return Chunk(text, [], reported, tool_calls=deltas) if text or deltas else None

    def reply(self, end: _core._End, reported: list[Logprob] | None) -> Reply:
        """Turns the engine's whole output, and its logprobs, into a `Reply`."""
        output, reason = end["output"], end["reason"]
        text, tokens = output["text"], output["tokens"]
        options = self._state.options
        limit = "max_tokens" if len(tokens) == options["max_tokens"] else "a full context"
        is_at_limit = reason in ("length", "complete at length")
        is_whole = reason in ("end", "complete at length")
        cut_by = "a stop string" if reason == "stop string" else limit
        if self._reader:
            self._reader = self._caught_up(self._reader.restarted())
            text, _ = self._reader.read(text, last=True)
        calls = self._reader.calls if self._reader else []
        counts = len(self._engine_prompt["tokens"]), end["cached_tokens"], len(tokens)
        return Reply(
            text,
            tokens,
            _finish_reason(reason, calls),
            Usage(*counts, end["shifted_tokens"], self.record.dropped_messages),
            Timings(end["queued_seconds"], end["prefill_seconds"], end["decode_seconds"]),
            options["seed"],
            reported,
            output["reasoning"] or None,
            self._parse,
            None if reason == "end" or (is_whole and options["close_at_limit"]) else cut_by,
            tool_calls=calls,
            _complete=is_whole if options["grammar"] else not is_at_limit,
            request_id=self.record.request_id,
        )

    def _reply_so_far(self) -> Reply:
        """Returns all that a request generated before its timeout, read or not."""
        output = self.request.output_so_far() if self.request else _NO_OUTPUT
        text, calls = output["text"], list[ToolCall]()
        if self.request and self._reader:
            reader = self._caught_up(self._reader.restarted())
            text, calls = reader.read(text, last=True)[0], reader.calls
        return Reply(
            text,
            list(output["tokens"]),
            "length",
            *self.record.measure(),
            seed=self._options.get("seed", 0),
            logprobs=None,
            reasoning=output["reasoning"] or None,
            _cut_by="its timeout",
            tool_calls=calls,
            request_id=self.record.request_id,
        )

    def scoring_of_prompt(self) -> Procedure[logprobs.LogprobTable] | None:
        """Returns the work that gives the prompt's logprobs, if they were asked for."""
        options, tokens = self._state.options, self._engine_prompt["tokens"]
        if not options["prompt_logprobs"]:
            return None
        limit, begun = options["timeout"], self._begun

        def submit(request: _core.Request) -> _core.RequestHandle:
            left = None if limit in (None, math.inf) else limit - (time.monotonic() - begun)
            return self._model.core.submit(request, left, None, options["priority"], self.paced)

        return prompt_logprobs(self._model, tokens, options["logprobs"] or 0, submit)

    def logprob_table(self, output: _core._Output) -> logprobs.LogprobTable | None:
        """Returns the packed logprobs of a chunk or a reply, if they were asked for."""
        if self._state.options["logprobs"] is None:
            return None
        tokenizer = self._model.core.tokenizer()
        return logprobs.LogprobTable(tokenizer, output["logprobs"], len(output["tokens"]))


class Sibling(Generation):
    """Another choice of a generation that has been prepared, which differs only in its seed."""

    def __init__(self, first: Generation, seed: int | None) -> None:
        shared = {name: first._given.get(name) for name in ("timeout", "priority")}
        super().__init__(first._model, [], {"seed": seed, **shared})
        self._first = first
        self.record.request_id = first.record.request_id

    def prepare(self) -> _core.Request:
        first, seed = self._first, self._options["seed"]
        self._options = {**first._options, "seed": seed}
        self._engine_prompt, self._parse = first._engine_prompt, first._parse
        self.record.dropped_messages = first.record.dropped_messages
        state, tokens = first._state, first._engine_prompt["tokens"]
        calls = state.calls and replace(state.calls, key=call_key(seed, tokens))
        self._state = replace(state, options={**state.options, "seed": seed}, calls=calls)
        self._follow_script(first._copied_prompt, {**first._given, "seed": seed}, first._constraint)
        return self._engine_request()

    def _inputs(self) -> object:
        return self._first._options["stop"]


class Resumption(Generation):
    """A generation that continues from a stream's snapshot."""

    def __init__(
        self, model: LoadedModel, snapshot: Snapshot, options: Mapping[str, object]
    ) -> None:
        super().__init__(model, [], options)
        self._snapshot = snapshot

    def begin(self) -> None:
        _checks.instance("snapshot", self._snapshot, Snapshot)
        _checks.known_options(self._given, ResumeOptions.__annotations__)
        super().begin()

    def prepare(self) -> _core.Request:
        state = ResumeState.from_snapshot(self._snapshot)
        given = {name: value for name, value in self._given.items() if value is not None}
        merged = {**state.options, **given, "snapshot": self._snapshot}
        self._options = resolve_options(merged, self._model.core.recommended())
        self._state, tokens = replace(state, options=self._options), self._snapshot.tokens
        if state.reasoning is None and (state.chat or state.options["grammar"]):
            marks = reasoning.think_tags(self._model.tokenizer._core, tokens[: state.prompt_tokens])
            self._state = replace(self._state, reasoning=marks)
        resumes: _core._Resumes = {
            "prompt_tokens": state.prompt_tokens,
            "flushed_at": state.flushed_at,
            "mirostat_mu": state.mirostat_mu,
            "steered": state.steered,
        }
        self._engine_prompt = self._core_prompt(tokens, resumes)
        prepared = self._engine_request()
        self._parse = partial(_parse_after, state.begun + self._earlier_text)
        return prepared


def _finish_reason(
    reason: str | None, calls: list[ToolCall]
) -> Literal["stop", "length", "tool_calls"]:
    """Translates the engine's reason for the end of a generation."""
    if reason in ("length", "complete at length"):
        return "length"
    return "tool_calls" if calls and reason == "end" else "stop"


def _parse_after(earlier: str, text: str, parse: Callable[[str], Any] = json.loads) -> Any:
    """Parses a reply whose JSON began before it. Pickles name this function."""
    return parse(earlier + text)
