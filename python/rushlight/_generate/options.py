"""The options of a generation. Types are checked here, and the sampler checks its own ranges."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Literal, TypedDict

from .. import _checks
from .._chat.tools import Tool, ToolChoice, callable_functions, check_choice, check_tools
from .._grammar import Grammar
from .._load.tokenizer import Prompt
from .._snapshot import Snapshot
from . import prompts


class PrefillOptions(TypedDict, total=False):
    """The keyword arguments of `Model.prefill`. `Model.generate` takes them too."""

    tools: Sequence[Tool] | None
    """The tools that the model may call: OpenAI's definitions, functions or Pydantic models."""
    tool_choice: ToolChoice | None
    """Which tools may be called: `"auto"` by default. It constrains the reply, not the prompt."""
    template_args: Mapping[str, Any] | None
    """Variables for the chat template."""
    snapshot: Snapshot | None
    """A saved prompt. The request reuses its work for the beginning that the two share."""
    cache_salt: str | None
    """A key for the prefix cache, which only requests with the same salt share."""
    timeout: float | None
    """The limit in seconds for the whole request, queueing included."""
    priority: int | None
    """A request with a lower number goes first, and may preempt others: 0 by default."""


class ResumeOptions(TypedDict, total=False):
    """The keyword arguments of `Model.resume`. Other options stay as the first stream had them."""

    max_tokens: int | None
    """The limit on new tokens: by default, what was left of the stream's limit."""
    seed: int | None
    """The sampler's seed from here on. By default, the first stream's."""
    cache_salt: str | None
    """A key for the prefix cache, which only requests with the same salt share."""
    timeout: float | None
    """The limit in seconds for the resumed request, queueing included."""
    priority: int | None
    """The resumed request's priority, where a lower number goes first: 0 by default."""
    request_id: str | None
    """The resumed request's id in its reply, its log record and its span."""


class GenerateOptions(PrefillOptions, total=False):
    """The keyword arguments of `Model.generate` and `Model.stream`.

    Those methods also take `response_format`, which decides the type of `Reply.parsed`. For any
    option, `None` means the default.
    """

    max_tokens: int | None
    """The limit on new tokens. By default, generation ends at the end token or a full context."""
    temperature: float | None
    """The sampling temperature. 0 always takes the likeliest token. The default is the model's own
    recommendation, or else 0.8."""
    top_k: int | None
    """How many of the likeliest tokens may be sampled, or 0 for all. The default is the model's own
    recommendation, or else 40."""
    top_p: float | None
    """The total probability of the likeliest tokens that may be sampled. The default is the model's
    own recommendation, or else 0.95."""
    min_p: float | None
    """The least probability of a token that may be sampled, as a share of the likeliest token's.
    The default is the model's own recommendation, or else 0.05."""
    typical_p: float | None
    """The share of probability that locally typical sampling keeps. The default, 1, is off."""
    mirostat: int | None
    """Mirostat's version, 1 or 2. It replaces `top_k`, `top_p`, `min_p` and `typical_p`."""
    mirostat_tau: float | None
    """The surprise in bits per token that Mirostat aims at: 5 by default."""
    mirostat_eta: float | None
    """Mirostat's learning rate: 0.1 by default."""
    negative_prompt: "Prompt | None"
    """A prompt to steer away from. By default, the prompt's last token alone."""
    guidance_scale: float | None
    """The strength of classifier-free guidance. Above 1, it steers away from `negative_prompt`."""
    repeat_penalty: float | None
    """A penalty on the last `repeat_last_n` tokens, the prompt's included. 1, the default, is
    off."""
    repeat_last_n: int | None
    """How many of the latest tokens `repeat_penalty` looks at: 64 by default."""
    presence_penalty: float | None
    """An amount subtracted once from the logit of each token that has been generated."""
    frequency_penalty: float | None
    """An amount subtracted from a token's logit for each time that it has been generated."""
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    """Amounts to add to the logits of tokens, by token id. `-inf` bans a token."""
    seed: int | None
    """The sampler's seed. By default a random one, which the reply reports."""
    stop: str | Sequence[str] | None
    """Strings that end the reply. They are left out of its text."""
    ignore_eos: bool | None
    """Whether to go on past the end token."""
    logprobs: int | None
    """How many alternatives to report with each token's log-probability. `None` reports nothing."""
    prompt_logprobs: bool | None
    """Whether to report the log-probabilities of the prompt's tokens, which takes a second pass."""
    grammar: Grammar | None
    """A grammar that the reply must match. It adds nothing to the prompt."""
    parallel_tool_calls: bool | None
    """Whether a reply may have several tool calls. By default it may."""
    describe_format: bool | None
    """Whether to put the schema or the grammar into the system message."""
    continue_final_message: bool | None
    """Whether the reply goes on from the last message, which is the assistant's."""
    truncation: Literal["auto", "disabled"] | None
    """What happens to a chat that doesn't fit the context: `"auto"` drops its oldest turns, and
    `"disabled"`, the default, raises `ContextLengthError`."""
    close_at_limit: bool | None
    """Whether to steer a grammar, schema or call to its end within `max_tokens` and the context."""
    reasoning_budget: int | None
    """The most tokens of reasoning, after which the answer is made to begin. 0 allows none."""
    suffix: str | None
    """The text that follows the reply. A code model writes what goes between the prompt and it."""
    overflow: Literal["stop", "shift"] | None
    """What happens when the reply fills the context: `"stop"`, the default, ends the reply, and
    `"shift"` drops the older half of the context and goes on."""
    keep_tokens: int | None
    """How many tokens at the start `overflow="shift"` never drops: 4 by default."""
    request_id: str | None
    """The request's id in its reply, its log record and its span. By default, a random one."""


_LONGEST_SALT = 64
# The engine thread may try each stop string at each token.
_MOST_STOPS = 16_384


def _stops(name: str, value: object) -> list[str]:
    stops = [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
    checked = [_checks.instance(f"each {name}", it, str) for it in islice(stops, _MOST_STOPS + 1)]
    if len(checked) > _MOST_STOPS:
        raise ValueError(f"{name} may have at most {_MOST_STOPS} strings")
    return list(map(_checks.well_formed, checked))


def _biases(name: str, value: object) -> list[tuple[int, float]]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must map token ids to numbers")

    def token(key: object) -> int:
        # OpenAI's API has the ids as strings.
        key = int(key) if isinstance(key, str) and key.isdecimal() else key
        return _checks.integer(f"a token id in {name}", key, high=2**32 - 1)

    biases: defaultdict[int, float] = defaultdict(float)
    for key, bias in value.items():
        biases[token(key)] += _checks.number(f"{name}[{key}]", bias)
    return list(biases.items())


def _variables(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must map names to values")
    return dict(value)


def unwrap_response_format(name: str, value: object) -> object:
    """Returns the schema inside one of OpenAI's wrappers, and any other value as it is."""
    match value:
        case {"type": "text"}:
            return None
        case {"type": "json_object", "schema": schema} if schema not in (None, ""):
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return schema
        case {"type": "json_schema"}:
            raise ValueError(f'{name} of type "json_schema" needs json_schema.schema')
    return value


def _one_of(first: str, second: str, name: str, value: object) -> str:
    if _checks.instance(name, value, str) not in (first, second):
        raise ValueError(f'{name} is {_checks.shown(value)}, but must be "{first}" or "{second}"')
    return str(value)


def check_priority(name: str, value: object) -> int:
    return _checks.integer(name, value, low=-(2**63))


def _salt(name: str, value: object) -> str:
    # The prefix cache keeps and compares salts, so a long one is replaced by its digest.
    if len(salt := _checks.instance(name, value, str)) > _LONGEST_SALT:
        return hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()
    # Escaped, so that a lone surrogate is a salt like any other.
    return salt.encode("unicode_escape").decode()


# A check and a default for each option. The model recommends the four that follow `max_tokens`.
_OPTIONS: dict[str, tuple[Callable[[str, object], object], object]] = {
    "max_tokens": (_checks.integer, None),
    "temperature": (_checks.number, None),
    "top_k": (_checks.integer, None),
    "top_p": (_checks.number, None),
    "min_p": (_checks.number, None),
    "typical_p": (_checks.number, 1.0),
    "mirostat": (partial(_checks.integer, high=2), 0),
    "mirostat_tau": (_checks.number, 5.0),
    "mirostat_eta": (_checks.number, 0.1),
    "negative_prompt": (prompts.copied, None),
    "guidance_scale": (_checks.number, 1.0),
    "repeat_penalty": (_checks.number, 1.0),
    "repeat_last_n": (_checks.integer, 64),
    "presence_penalty": (_checks.number, 0.0),
    "frequency_penalty": (_checks.number, 0.0),
    "logit_bias": (_biases, ()),
    "seed": (partial(_checks.integer, low=-(2**63), high=2**64 - 1), None),
    "stop": (_stops, ()),
    "ignore_eos": (partial(_checks.instance, kind=bool), False),
    "logprobs": (_checks.integer, None),
    "prompt_logprobs": (partial(_checks.instance, kind=bool), False),
    "grammar": (partial(_checks.instance, kind=Grammar), None),
    "response_format": (unwrap_response_format, None),
    "tools": (check_tools, ()),
    "tool_choice": (check_choice, "auto"),
    "parallel_tool_calls": (partial(_checks.instance, kind=bool), True),
    "close_at_limit": (partial(_checks.instance, kind=bool), False),
    "reasoning_budget": (_checks.integer, None),
    "suffix": (partial(_checks.instance, kind=str), None),
    "overflow": (partial(_one_of, "stop", "shift"), "stop"),
    "describe_format": (partial(_checks.instance, kind=bool), False),
    "continue_final_message": (partial(_checks.instance, kind=bool), False),
    "truncation": (partial(_one_of, "auto", "disabled"), "disabled"),
    "keep_tokens": (_checks.integer, 4),
    "snapshot": (partial(_checks.instance, kind=Snapshot), None),
    "cache_salt": (_salt, None),
    "template_args": (_variables, None),
    "timeout": (_checks.seconds, None),
    "priority": (check_priority, 0),
    "request_id": (_checks.request_id, None),
}


def resolve_options(
    options: Mapping[str, object], recommended: Mapping[str, float]
) -> dict[str, Any]:
    """Checks the options, and returns all of them, with defaults and a random seed filled in."""
    _checks.known_options(options, _OPTIONS)
    resolved: dict[str, Any] = {}
    for name, (check, default) in _OPTIONS.items():
        value = options.get(name)
        resolved[name] = recommended.get(name, default) if value is None else check(name, value)
    if resolved["grammar"] is not None and resolved["response_format"] is not None:
        raise ValueError("give either grammar or response_format, not both")
    if resolved["negative_prompt"] is not None and options.get("guidance_scale") is None:
        raise ValueError("negative_prompt needs a guidance_scale, such as 1.5")
    callable_functions(resolved["tools"], resolved["tool_choice"])
    if resolved["seed"] is None:
        # 53 bits survive a trip through JavaScript.
        resolved["seed"] = int.from_bytes(os.urandom(7)) >> 3
    return resolved
