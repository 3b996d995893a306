"""What a model returns."""

from __future__ import annotations

import builtins
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from ._errors import OutputError

if TYPE_CHECKING:
    import typing_extensions

    # The default lets a plain `Reply` stand in annotations.
    Parsed = typing_extensions.TypeVar("Parsed", default=Any, covariant=True)
else:
    Parsed = TypeVar("Parsed", covariant=True)


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model itself, before any sampling option."""

    id: int
    """The token's id."""
    token: str
    """The token's text, with U+FFFD for part of a character."""
    bytes: builtins.bytes
    """The token's exact bytes."""
    logprob: float
    """The natural logarithm of the token's probability."""
    top_logprobs: list[Logprob] = field(default_factory=list)
    """The likeliest tokens at this position, likeliest first."""

    def to_dict(self) -> dict[str, Any]:
        """Returns plain JSON data in OpenAI's shape: `bytes` is a list, and `-inf` is -9999."""
        return {
            "id": self.id,
            "token": self.token,
            "bytes": list(self.bytes),
            "logprob": self.logprob if math.isfinite(self.logprob) else -9999.0,
            "top_logprobs": [it.to_dict() for it in self.top_logprobs],
        }


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model asks its caller to make."""

    id: str
    """The call's id. Put it in the `tool_call_id` of the message with the call's result."""
    name: str
    """The name of the tool to call."""
    arguments: str
    """The call's arguments, as JSON that fits the tool's schema unless the reply was cut short."""


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A part of a tool call, as a stream yields it."""

    index: int
    """The position of the call among the reply's calls."""
    id: str | None
    """The call's id. Only the call's first part has it."""
    name: str | None
    """The tool's name. Only the call's first part has it."""
    arguments: str
    """The next piece of the JSON text of the call's arguments."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of a reply, as a stream yields it."""

    text: str
    """The new text of the answer, in whole characters. It is empty while the stream holds back part
    of a character, or what may be the start of a stop string."""
    tokens: list[int]
    """The ids of the new tokens."""
    logprobs: list[Logprob] | None
    """The log-probabilities of the new tokens, if the request asked for `logprobs`."""
    reasoning: str = ""
    """New text of a reasoning model's thinking, which comes before its answer."""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    """The new parts of the model's tool calls."""


@dataclass(frozen=True, slots=True)
class Usage:
    """A request's token counts."""

    prompt_tokens: int
    """Tokens in the prompt, including those that were cached."""
    cached_tokens: int
    """Tokens of the prompt that didn't have to be computed."""
    completion_tokens: int
    """Tokens that the model generated, including its reasoning."""
    shifted_tokens: int = 0
    """Tokens that `overflow="shift"` has taken out of the context."""
    dropped_messages: int = 0
    """Messages that `truncation="auto"` left out of the prompt."""

    @property
    def total_tokens(self) -> int:
        """The tokens of the prompt and of the completion together."""
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class Timings:
    """Where a request's time in the engine went, in seconds."""

    queued: float
    """Seconds spent waiting for the engine to start the request."""
    prefill: float
    """Seconds from the start of the work to the first token."""
    decode: float
    """Seconds from the first token to the last."""

    @property
    def total(self) -> float:
        """Seconds from entering the queue to the last token."""
        return self.queued + self.prefill + self.decode


@dataclass(frozen=True, slots=True)
class Reply(Generic[Parsed]):
    """The result of a generation: its text, why it ended, and what it cost.

    Two replies are equal if they say the same thing, whatever their `usage` and `timings`.
    """

    text: str
    """The model's answer, without any reasoning or markup of tool calls."""
    tokens: list[int]
    """The generated ids, without the end token but with those that made up a stop string."""
    finish_reason: Literal["stop", "length", "tool_calls"]
    """Why the reply ended: `"stop"` at its natural end or a stop string, `"length"` at `max_tokens`
    or the end of the context, or `"tool_calls"` if the model called tools."""
    usage: Usage = field(compare=False)
    """The token counts of the prompt and the reply."""
    timings: Timings = field(compare=False)
    """How long the request waited, read its prompt and generated."""
    seed: int
    """The sampler's seed. Passing it with the same prompt and options gives the same reply."""
    logprobs: list[Logprob] | None
    """The log-probability of each generated token, if the request asked for `logprobs`."""
    reasoning: str | None = None
    """A reasoning model's thinking before its answer, without the special tokens around it."""
    _parse: Callable[[str], Parsed] = field(default=json.loads, repr=False, compare=False)
    _cut_by: str | None = field(default=None, repr=False, compare=False)
    tool_calls: list[ToolCall] = field(default_factory=list, kw_only=True)
    """The calls that the model asks its caller to make."""
    _complete: bool | None = field(default=None, repr=False, compare=False, kw_only=True)
    prompt_logprobs: list[Logprob | None] | None = field(default=None, repr=False, kw_only=True)
    """The log-probability of each of the prompt's tokens, if the request asked for
    `prompt_logprobs`. The first token's is `None`."""
    request_id: str = field(default="", compare=False, kw_only=True)
    """The request's id, as in its log record and its span: the option's value, or a random one."""

    @property
    def complete(self) -> bool:
        """Whether the text matches its grammar in full, and no stop string cut it short.

        Without a grammar, it is whether the reply ended before any limit.
        """
        return self._cut_by is None if self._complete is None else self._complete

    @property
    def parsed(self) -> Parsed:
        """The text as a value of `response_format`'s type, or else as plain JSON.

        Raises `OutputError` if it was cut short, or if the type's own validators refuse it.
        """
        if self._cut_by:
            raise OutputError(f"the reply was cut short by {self._cut_by}", reply=self)
        if self.tool_calls and not self.text:
            raise OutputError("the reply has tool calls, and no text", reply=self)
        try:
            return self._parse(self.text)
        except (ValueError, RecursionError) as error:
            raise OutputError(f"the reply can't be parsed: {error}", reply=self) from error

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message to append to the history.

        A turn with calls keeps its reasoning, which the model goes on from once it has the results.
        """
        if not self.tool_calls:
            return {"role": "assistant", "content": self.text}
        calls = [
            {
                "id": it.id,
                "type": "function",
                "function": {"name": it.name, "arguments": it.arguments},
            }
            for it in self.tool_calls
        ]
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {"role": "assistant", "content": self.text or None, "tool_calls": calls, **reasoning}

    def to_dict(self) -> dict[str, Any]:
        """Returns the reply as plain JSON data, to store it or to answer a request with it."""

        def rows(logprobs: Sequence[Logprob | None] | None) -> list[Any] | None:
            return None if logprobs is None else [it and it.to_dict() for it in logprobs]

        return {
            "request_id": self.request_id,
            "text": self.text,
            "reasoning": self.reasoning,
            "tool_calls": [asdict(call) for call in self.tool_calls],
            "tokens": list(self.tokens),
            "finish_reason": self.finish_reason,
            "complete": self.complete,
            "usage": asdict(self.usage) | {"total_tokens": self.usage.total_tokens},
            "timings": asdict(self.timings) | {"total": self.timings.total},
            "seed": self.seed,
            "logprobs": rows(self.logprobs),
            "prompt_logprobs": rows(self.prompt_logprobs),
        }

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Callable[[Any], Any]) -> Any:
        """Has Pydantic write a reply's JSON with `to_dict`, as not every field has a JSON form."""
        from pydantic_core import core_schema

        serializer = core_schema.plain_serializer_function_ser_schema(
            cls.to_dict, return_schema=core_schema.dict_schema(), when_used="json"
        )
        return {**handler(source), "serialization": serializer}


class GenerationTimeoutError(TimeoutError):
    """The `TimeoutError` of a generation that ran past its `timeout`."""

    reply: Reply
    """The reply so far, with its text, tokens and usage. Its `finish_reason` is `"length"`."""


@dataclass(frozen=True, slots=True)
class Divergence:
    """How far a model's predictions of a text are from those of a reference."""

    tokens: int
    """The number of tokens that were scored."""
    perplexity: float
    """The model's perplexity on the text."""
    reference_perplexity: float
    """The reference model's perplexity on the text."""
    kl: float
    """The mean KL divergence from the reference's distribution, in nats."""
    kl_p99: float
    """The 99th percentile of the tokens' KL divergences."""
    same_top: float
    """The share of positions at which both models have the same likeliest token."""


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """The layers of a model that keep the same kind of KV cache."""

    kind: Literal["full", "window", "recurrent", "shared"]
    """What the group's layers keep. `"full"` is the keys and values of every position, `"window"`
    those of a sliding window, and `"recurrent"` a state of fixed size. `"shared"` layers keep
    nothing, and read an earlier layer's keys and values."""
    layers: tuple[int, ...]
    """The indexes of the group's layers in the model."""
    bytes: int
    """The least `kv_memory` that the group needs for one request that fills the context."""
    bytes_per_token: int
    """The bytes that each kept position takes. It is 0 for a recurrent or shared group."""
    window: int | None
    """How many positions a token attends to, in a window group."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """A loaded model's sizes and settings."""

    architecture: str
    """The name of the model's architecture, such as `"llama"`."""
    parameters: int
    """The number of the model's parameters."""
    layers: int
    """The number of the model's layers."""
    hidden_size: int
    """The width of the model's hidden states."""
    heads: int
    """The number of query heads in attention."""
    kv_heads: int
    """The number of key and value heads in attention."""
    head_size: int
    """The number of values in one attention head."""
    vocab_size: int
    """The number of tokens that the model has logits for."""
    formats: dict[str, int] = field(hash=False)
    """The bytes of weights in each format."""
    active_bytes: int
    """The bytes of weights that one token is multiplied by."""
    context_length: int
    """The most tokens in one request, prompt and reply together, as the model was loaded."""
    trained_context_length: int
    """The longest context that the model was trained for."""
    max_concurrency: int
    """How many requests may run together."""
    threads: int
    """The number of CPU threads that run the model."""
    device: str
    """The device that runs the model, such as `"cpu"`."""
    kernels: str
    """The name of the kernels in use, such as `"avx2"`."""
    mmap: bool
    """Whether the weights are used from the mapped file, rather than from a private copy."""
    kv_bytes_per_token: int
    """The bytes of KV cache that one token takes in all layers, until it leaves a sliding
    window."""
    kv_memory: int
    """The budget in bytes for the KV cache of requests and for the prefix cache."""
    pooling: str = "mean"
    """How `embed` pools by default, such as `"mean"` or `"cls"`. A reranker has `"rank"`."""
    cache_groups: tuple[CacheGroup, ...] = ()
    """The model's layers, grouped by the kind of KV cache that they keep."""
    chat_format: str | None = None
    """The format in which the model is made to write tool calls, if it has a chat template."""
    is_encoder: bool = False
    """Whether the model is an encoder, such as BERT, which can only embed or rerank."""

    @property
    def weight_bytes(self) -> int:
        """The bytes of all weights."""
        return sum(self.formats.values())

    def kv_bytes(self, tokens: int) -> int:
        """Returns the bytes of cache that a sequence of this length has in use."""
        return sum(
            group.bytes
            if group.kind == "recurrent"
            else group.bytes_per_token * min(tokens, group.window or tokens)
            for group in self.cache_groups
        )


def restore_fields(value: Any, state: list[object]) -> None:
    """Unpickles a dataclass. Fields that are newer than the pickle get their defaults."""
    for index, each in enumerate(fields(value)):
        object.__setattr__(value, each.name, state[index] if index < len(state) else each.default)


# Before Python 3.11.4, `dataclass` overwrites a method of this name in the class's body.
setattr(Reply, "__setstate__", restore_fields)  # noqa: B010
setattr(ModelInfo, "__setstate__", restore_fields)  # noqa: B010
setattr(Usage, "__setstate__", restore_fields)  # noqa: B010


@dataclass(frozen=True, slots=True)
class Stats:
    """A model's load after its latest forward pass, and its totals since it was loaded."""

    running: int
    """Requests in the batch."""
    waiting: int
    """Requests in the queue."""
    paused: int
    """Streams that are paused until their caller reads more chunks."""
    kv_bytes: int
    """Bytes of KV cache that requests hold."""
    cache_bytes: int
    """Bytes of KV cache that only the prefix cache holds. With `kv_bytes`, at most `kv_memory`."""
    prompts: int
    """The total number of prompts that the model has started to read."""
    cache_hits: int
    """The number of prompts of which some part was reused from a cache."""
    prompt_tokens: int
    """The total tokens in all prompts."""
    cached_tokens: int
    """The total tokens of prompts that were reused, and so weren't computed."""
    prefill_tokens: int
    """Tokens computed for prompts, and computed again after a request was preempted."""
    decode_tokens: int
    """The total tokens computed in decoding, after the prompts."""
    drafted_tokens: int
    """Draft tokens that speculative decoding verified."""
    accepted_tokens: int
    """Draft tokens that were accepted, each of which saved a forward pass."""
    generated_tokens: int
    """The total tokens in all replies."""
    prefill_seconds: float
    """Prefill's share of the time in forward passes. A mixed pass is split by token counts."""
    decode_seconds: float
    """Decoding's share of the time in forward passes."""
    steps: int
    """The number of forward passes."""
    waiting_for_mask: int = 0
    """The `waiting` requests that wait for a slow token mask. They take no place in `max_queue`."""
    finished: int = 0
    """Requests that gave their whole result."""
    cancelled: int = 0
    """Requests that their caller cancelled, closed or dropped."""
    timed_out: int = 0
    """Requests that ran past their `timeout`."""
    overloaded: int = 0
    """Requests that found the queue full."""
    refused: int = 0
    """Requests that never started, because their prompt, grammar or options were wrong."""
    failed: int = 0
    """Requests that ended in any other error."""

    @property
    def cache_hit_rate(self) -> float:
        """The share of prompt tokens that didn't have to be computed."""
        return _ratio(self.cached_tokens, self.prompt_tokens)

    @property
    def prefill_rate(self) -> float:
        """Prompt tokens computed per second spent on prefill."""
        return _ratio(self.prefill_tokens, self.prefill_seconds)

    @property
    def decode_rate(self) -> float:
        """Tokens decoded per second spent on decoding, over all streams."""
        return _ratio(self.decode_tokens, self.decode_seconds)


setattr(Stats, "__setstate__", restore_fields)  # noqa: B010


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
