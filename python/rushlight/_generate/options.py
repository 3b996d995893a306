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
    """The options of `prefill`, which `generate` has too."""

    tools: Sequence[Tool] | None
    """What the model may call: OpenAI's definitions, functions or Pydantic models."""
    tool_choice: ToolChoice | None
    """Which tools may be called: `"auto"` by default. It constrains the reply, not the prompt."""
    template_args: Mapping[str, Any] | None
    """Variables for the chat template."""
    snapshot: Snapshot | None
    """A snapshot whose KV cache is used for the tokens that it and the prompt begin with."""
    cache_salt: str | None
    """Only requests with equal salts share cached prefixes."""
    timeout: float | None
    """The limit in seconds for the whole request, queueing included."""
    priority: int | None
    """A request with a lower number goes first, and may preempt others: 0 by default."""


class ResumeOptions(TypedDict, total=False):
    """The options of `resume`. All other options stay as the stream had them."""

    max_tokens: int | None
    """The limit on new tokens: by default, what was left of the stream's limit."""
    seed: int | None
    cache_salt: str | None
    timeout: float | None
    priority: int | None
    request_id: str | None


class GenerateOptions(PrefillOptions, total=False):
    """The options of `generate` and `stream`, but for `response_format`, which types the reply.

    `None` always means the default.
    """

    max_tokens: int | None
    """The limit on new tokens. By default, generation ends at the end token or a full context."""
    temperature: float | None
    """The sampling temperature, where 0 is greedy: by default, as the model recommends."""
    top_k: int | None
    """Keeps this many likeliest tokens, or all for 0: by default, as the model recommends."""
    top_p: float | None
    """Keeps the likeliest tokens that add up to this: by default, as the model recommends."""
    min_p: float | None
    """Drops tokens below this share of the top probability: by default, as the model recommends."""
    typical_p: float | None
    """Typical sampling: keeps this much probability, from the tokens of the most usual surprise."""
    mirostat: int | None
    """Mirostat's version, 1 or 2. It replaces `top_k`, `top_p`, `min_p` and `typical_p`."""
    mirostat_tau: float | None
    """The surprise in bits per token that Mirostat aims at: 5 by default."""
    mirostat_eta: float | None
    """Mirostat's learning rate: 0.1 by default."""
    negative_prompt: "Prompt | None"
    """A prompt to steer away from. By default, the prompt's last token alone."""
    guidance_scale: float | None
    """Classifier-free guidance: above 1, steers away from `negative_prompt`."""
    repeat_penalty: float | None
    """Scales down the logits of the last `repeat_last_n` tokens, the prompt's included."""
    repeat_last_n: int | None
    """How many of the latest tokens `repeat_penalty` looks at: 64 by default."""
    presence_penalty: float | None
    """Subtracted once from the logit of each token that has been generated."""
    frequency_penalty: float | None
    """Subtracted from a token's logit for each time that it has been generated."""
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    """Added to the logits of token ids. `-inf` bans a token."""
    seed: int | None
    """The sampler's seed. By default a random one, which the reply reports."""
    stop: str | Sequence[str] | None
    """Strings that end the reply. They are left out of its text."""
    ignore_eos: bool | None
    """Whether to go on past the end token."""
    logprobs: int | None
    """Reports each token's log-probability, with this many of the likeliest alternatives."""
    prompt_logprobs: bool | None
    """Whether the reply reports those of the prompt's tokens too, which takes a second pass."""
    grammar: Grammar | None
    """Keeps the text within a grammar. It adds nothing to the prompt."""
    parallel_tool_calls: bool | None
    """Whether a turn may have several calls, which is the default."""
    describe_format: bool | None
    """Whether to put the schema or the grammar into the system message."""
    continue_final_message: bool | None
    """Whether the reply goes on from the last message, which is the assistant's."""
    truncation: Literal["auto", "disabled"] | None
    """`"auto"` drops the oldest turns of a chat that doesn't fit the context."""
    close_at_limit: bool | None
    """Whether to steer a grammar, schema or call to its end within `max_tokens` and the context."""
    reasoning_budget: int | None
    """The most tokens of reasoning, after which the answer is made to begin. 0 allows none."""
    suffix: str | None
    """The text after the reply. With it, a code model fills in between a string prompt and this."""
    overflow: Literal["stop", "shift"] | None
    """What a full context does: `"stop"` ends the reply, `"shift"` drops the older half."""
    keep_tokens: int | None
    """How many tokens at the start a shift never drops: 4 by default."""
    request_id: str | None
    """Names the request in its reply, its log record and its span. By default a random one."""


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
        case {"type": "json_object", "schema": schema}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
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
