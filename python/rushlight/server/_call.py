"""Reads an HTTP request's parameters, and starts its streams."""

import itertools
import json
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from .. import AsyncModel, AsyncStream, Grammar, Prompt, Reply, _checks, _core
from .._generate.logprobs import LogprobTable
from .._generate.options import check_priority
from .._generate.prompt_logprobs import prompt_logprobs
from .._generate.prompts import tokenize
from .._generate.waiting import arun
from .._grammar.schema import read_order, read_schema
from .._work import pool
from .._work.size import exceeds
from ._body import Allowance
from ._errors import HttpError
from ._models import Models
from ._parameters import (
    COMPILERS,
    GUIDED,
    IGNORED,
    NEUTRAL,
    SAMPLING,
    read_biases,
    read_response_format,
    read_stops,
    stated_schema,
)
from ._service import Limits, Service

T = TypeVar("T")

MAX_STOPS = 64
MAX_BIASES = 4096
MAX_ALTERNATIVES = 20
_MOST_METADATA = 16 << 10

# About the bytes that a running request keeps for a token, for a bias, and for a character of its
# tools, grammar or stop strings.
_TOKEN_BYTES, _BIAS_BYTES, _CHARACTER_BYTES = 48, 128, 16

_groups = itertools.count()


@dataclass(frozen=True, slots=True)
class Origin:
    """The app that a request came to, and what it said outside of its body."""

    models: Models
    limits: Limits
    owner: bytes
    """Stands for the API key that it had."""
    path: Mapping[str, str]
    """The values in its route's path."""
    request_id: str
    query: Mapping[str, str]
    """The values in its URL's query."""


class Call:
    """One call of the HTTP API, as its route's handler sees it.

    The handler takes the parameters that it knows out of the body. `finish` refuses any that are
    left, so that none is ignored by accident.
    """

    def __init__(
        self,
        body: Mapping[str, Any],
        origin: Origin,
        service: Service,
        model: AsyncModel,
        allowance: Allowance,
    ) -> None:
        self.models, self.owner, self.path = origin.models, origin.owner, origin.path
        self.request_id, self.query = origin.request_id, origin.query
        limits, metadata = origin.limits, body.get("metadata")
        is_small = isinstance(metadata, dict) and not exceeds(metadata, _MOST_METADATA)
        self.metadata = metadata if is_small else {}
        self.allowance = allowance
        """A handler adds to it what it keeps for a large response."""
        self.service, self.limits, self.model = service, limits, model
        self.streams = AsyncExitStack()
        """Closed when the request ends, however it does."""
        self._left = {
            name: value for name, value in body.items() if value is not None and name not in IGNORED
        }
        self._grammar_bytes = 0
        self.priority = check_priority("priority", self.peek("priority", 0))
        """That of a generation, which holds for the work of preparing it too."""

    def take(self, name: str, kind: type[T], default: T) -> T:
        """Removes a parameter from the body and checks its type."""
        return _checks.instance(name, self._left.pop(name, default), kind)

    def take_any(self, name: str) -> Any:
        """Removes a parameter that later code checks. It is `None` if absent."""
        return self._left.pop(name, None)

    def peek(self, name: str, default: object) -> Any:
        return self._left.get(name, default)

    def give(self, name: str, value: object) -> None:
        """Adds a parameter that another has been translated into, unless `value` is `None`."""
        if value is not None and self._left.setdefault(name, value) is not value:
            raise ValueError(f"{name} is given twice, once under another name")

    def require(self, name: str) -> Any:
        if name not in self._left:
            raise HttpError(
                400, f"{name} is missing", param=name, code="missing_required_parameter"
            )
        return self._left.pop(name)

    def take_count(self, name: str, low: int, high: int) -> int | None:
        value = self.take_any(name)
        return None if value is None else _checks.integer(name, value, low, high)

    def take_limit(self, *names: str, default: int | None = None) -> int | None:
        """Takes the token limit under the first of `names` that is given. -1 means no limit."""
        given = [self.take_count(name, -1, 2**31) for name in names]
        limit = next((limit for limit in given if limit is not None), default)
        return None if limit == -1 else limit

    async def off_loop(self, work: Callable[[], T], inputs: object) -> T:
        """Awaits work whose cost grows with `inputs`, and that may be started anew."""
        limit = self.model._loaded.queue_limit
        return await pool.run(work, inputs, queue_limit=limit, priority=self.priority)

    def prompt_ids(self, prompt: Prompt, **options: Any) -> list[int]:
        """As `Model.tokenize`, but a prompt that is far beyond the context is refused early."""
        return tokenize(self.model._loaded, prompt, **options)[0]

    async def take_grammar_source(self, name: str) -> Any:
        """Takes a parameter that will be compiled, and counts it against `Limits.grammar_bytes`."""
        value = self.take_any(name)
        self._grammar_bytes += await self._measure(name, value, self._grammar_bytes)
        return value

    async def check_grammar_size(self, name: str, value: object) -> None:
        """Raises if `value` is too large to compile, without counting it."""
        await self._measure(name, value, self._grammar_bytes)

    def stop_string(self, reply: Reply, stops: Sequence[str]) -> str | None:
        """Returns the one of `stops` that ended a reply, if any did."""
        if reply._cut_by != "a stop string":
            return None
        # No token is empty, so these have the longest stop string and what came before it.
        before = reply.text[-16:]
        count = len(before.encode()) + max(len(stop.encode(errors="replace")) for stop in stops) + 1
        ending = self.model.detokenize(reply.tokens[-count:])
        return max(stops, key=lambda stop: (before + stop in ending, stop in ending))

    async def take_tool_choice(self) -> Any:
        """Takes `tool_choice`. It may repeat whole tools, which don't count twice."""
        if not isinstance(choice := self.take_any("tool_choice"), str):
            await self._measure("tool_choice", choice, 0)
        return choice

    async def _measure(self, name: str, value: object, used: int) -> int:
        """Returns a parameter's size as JSON, if that fits beside `used` of `grammar_bytes`."""
        limit = self.limits.grammar_bytes

        def measure() -> int:
            if exceeds(value, limit):
                return limit + 1
            return len(value if isinstance(value, str) else json.dumps(value))

        size = 0 if value is None else await self.off_loop(measure, value)
        if used + size > limit:
            message = f"{name} is beyond the limit of {limit} bytes for grammars and tools"
            raise HttpError(400, message, param=name, code="invalid_grammar")
        return size

    async def take_grammar(self) -> Grammar | None:
        """Compiles whichever of `grammar`, `json_schema` and `response_format` is given."""
        names = ("grammar", "json_schema", "response_format")
        if (other := await self._take_structured_outputs()) is not None:
            if self.peek("response_format", None) == {"type": "text"}:
                self.take_any("response_format")
            if any(self.take_any(name) not in (None, "") for name in names):
                raise ValueError(f"give only one of structured_outputs, {', '.join(names)}")
            return other
        gbnf, schema, wrapped = [await self.take_grammar_source(name) for name in names]
        listed = await self.take_grammar_source("property_order")
        order = await self.off_loop(partial(read_order, listed), listed) if listed else ()
        wrapped = None if wrapped is None else read_response_format(wrapped)
        if sum(source not in (None, "") for source in (gbnf, schema, wrapped)) > 1:
            raise ValueError(f"give only one of {', '.join(names)}")
        schema = wrapped if schema in (None, "") else schema
        if schema is not None:
            # It waits for its compilation as text, which the garbage collector needn't go through.
            schema, wrapped = (await self.off_loop(partial(read_schema, schema), schema)).text, None
            return await self.off_loop(
                partial(Grammar.json_schema, schema, property_order=order), (schema, order)
            )
        if order:
            raise ValueError("property_order needs a JSON Schema")
        if gbnf in (None, ""):
            return None
        return await self.off_loop(
            partial(Grammar.gbnf, _checks.instance("grammar", gbnf, str)), gbnf
        )

    async def _take_structured_outputs(self) -> Grammar | None:
        """Takes vLLM's parameter. A schema is left for `take_grammar`, as `json_schema`."""
        for name, kind in GUIDED.items():
            if (source := self.take_any(name)) is not None:
                self.give("structured_outputs", {kind: source})
        given = _checks.instance(
            "structured_outputs", await self.take_grammar_source("structured_outputs") or {}, dict
        )
        stated = [(kind, it) for kind, it in given.items() if it is not None and it is not False]
        match stated:
            case [("json", schema)]:
                self.give("json_schema", stated_schema("structured_outputs", schema))
            case [("json_object", True)]:
                self.give("json_schema", {"type": "object"})
            case [(kind, source)] if kind in COMPILERS:
                return await self.off_loop(partial(COMPILERS[kind], source), source)
            case [_, *_]:
                kinds = ", ".join(["json", "json_object", *COMPILERS])
                raise ValueError(f"structured_outputs must have exactly one of: {kinds}")
        return None

    async def take_options(self) -> dict[str, Any]:
        """Takes the generation options that all routes share, in llama.cpp's spellings too."""
        self.give("repeat_penalty", self.take_any("repetition_penalty"))
        self.give("reasoning_budget", self.take_any("thinking_token_budget"))
        options = {name: self.take_any(name) for name in SAMPLING}
        for name, meaning in (("seed", None), ("top_k", 0), ("repeat_last_n", 2**31)):
            options[name] = meaning if options[name] == -1 else options[name]
        for name, most, read in (
            ("stop", MAX_STOPS, read_stops),
            ("logit_bias", MAX_BIASES, read_biases),
        ):
            given = options[name]
            is_long = isinstance(given, list) and len(given) > most
            items = await self.off_loop(partial(read, given), given) if is_long else read(given)
            if isinstance(items, list | dict) and len(items) > most:
                raise ValueError(f"{name} has {len(items)} items, but may have at most {most}")
            options[name] = items
        if not self.take("cache_prompt", bool, True):
            options["cache_salt"] = secrets.token_hex()
        options |= {"timeout": self.limits.seconds, "request_id": self.request_id}
        return options | {"grammar": await self.take_grammar()}

    def finish(self) -> None:
        """Refuses any parameter that no one has taken, unless it asks for nothing."""
        for name, value in self._left.items():
            if value not in NEUTRAL.get(name, ()):
                other = f", other than as {json.dumps(NEUTRAL[name][0])}" if name in NEUTRAL else ""
                message = f"the parameter {name[:80]!r} is not supported{other}"
                raise HttpError(400, message, param=name[:80], code="unsupported_parameter")

    async def start(
        self, prompts: Sequence[Prompt], n: int, options: dict[str, Any]
    ) -> list[AsyncStream]:
        """Queues `n` streams for each prompt, with consecutive seeds, or raises."""
        self.finish()
        if not 1 <= len(prompts) * n <= self.limits.choices:
            raise ValueError(f"a request may ask for 1 to {self.limits.choices} choices in all")
        if options["logprobs"] is not None:
            self.allowance.check_room()
        streams: list[AsyncStream] = []
        group = next(_groups) if len(prompts) * n > 1 else None

        async def queue(stream: AsyncStream) -> None:
            stream._generation.group = group
            streams.append(await self.streams.enter_async_context(stream))

        for prompt in prompts:
            named: Any = {name: options.get(name) for name in ("tools", "template_args")}
            # A chat that is to be truncated keeps the start that a snapshot has.
            any_length = options.get("truncation") == "auto"
            ids = partial(self.prompt_ids, prompt, **named, any_length=any_length)
            snapshot = await self.service.snapshot_for(ids, (prompt, named))
            first = self.model.stream(prompt, **options, snapshot=snapshot)
            await queue(first)
            for index in range(1, n):
                seed = None if options["seed"] is None else (options["seed"] + index) % 2**64
                await queue(first._sibling(seed))
        self._keep_only_what_runs(streams, n, options)
        return streams

    def _keep_only_what_runs(
        self, streams: Sequence[AsyncStream], n: int, options: Mapping[str, Any]
    ) -> None:
        """Frees the body and its allowance, so that a long reply keeps no large request out."""
        tokens = sum(stream._prompt_tokens for stream in streams[::n])
        characters = 2 * self._grammar_bytes + sum(map(len, options["stop"] or ()))
        biases = len(options["logit_bias"] or ())
        kept = _TOKEN_BYTES * tokens + _CHARACTER_BYTES * characters + _BIAS_BYTES * biases
        self.allowance.shrink_to(kept)
        for stream in streams:
            stream._generation.drop_inputs()

    async def prompt_logprobs(self, stream: AsyncStream, alternatives: int) -> LogprobTable:
        """Scores the prompt of a stream that has started. That counts as the request's memory."""
        tokens = stream._generation._engine_prompt["tokens"]
        deadline = time.monotonic() + self.limits.seconds

        def submit(request: _core.Request) -> _core.RequestHandle:
            left = deadline - time.monotonic()
            return self.model._loaded.core.submit(request, left, priority=self.priority)

        scoring = prompt_logprobs(self.model._loaded, tokens, alternatives, submit)
        async with self.service.scoring_slots:
            table = await arun(scoring, tokens)
        self.allowance.hold(table.nbytes)
        return table

    async def result(self, stream: AsyncStream) -> tuple[Reply, LogprobTable | None]:
        """Awaits a stream's reply. Its logprobs stay packed, and count as the request's memory."""
        scores_prompt = stream._generation._options["prompt_logprobs"]
        async with self.service.scoring_slots if scores_prompt else nullcontext():
            reply, logprobs = await stream._packed_result()
        if logprobs is not None:
            # The engine has a copy.
            self.allowance.hold(2 * logprobs.nbytes + _TOKEN_BYTES * len(logprobs))
        return reply, logprobs


def plain_prompt(prompt: object) -> Prompt:
    """Refuses messages. The ids after the first are checked later, off the event loop."""
    if isinstance(prompt, str) or (
        isinstance(prompt, list) and all(type(token) is int for token in prompt[:1])
    ):
        return prompt
    raise ValueError("a prompt must be a string or a list of token ids")
