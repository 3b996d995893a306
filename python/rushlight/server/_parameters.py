"""The parameters that routes share, in OpenAI's, llama.cpp's and vLLM's spellings."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import Grammar, _checks
from .._generate.options import unwrap_response_format

_GBNF_ROOT = re.compile(r"\broot\s{0,80}::=")
COMPILERS: Mapping[str, Callable[[Any], Grammar]] = {
    "regex": Grammar.regex,
    "choice": Grammar.choice,
    # As in vLLM, which takes either. GBNF has to define its `root` with `::=`.
    "grammar": lambda text: (Grammar.gbnf if _GBNF_ROOT.search(str(text)) else Grammar.lark)(text),
    "lark": Grammar.lark,
    "abnf": Grammar.abnf,
}
_WRAPPERS = ("text", "json_object", "json_schema")
# vLLM's older parameters, each with its key in `structured_outputs`.
GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
# These go to `stream` as they are, which checks them.
SAMPLING = ["temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n"]
SAMPLING += ["presence_penalty", "frequency_penalty", "logit_bias", "seed", "stop", "ignore_eos"]
SAMPLING += ["typical_p", "mirostat", "mirostat_tau", "mirostat_eta", "cache_salt"]
SAMPLING += ["negative_prompt", "guidance_scale", "reasoning_budget", "close_at_limit", "priority"]
# Accepted and ignored: these identify the caller, or hint at what happens anyway. `model` has
# chosen the model already.
IGNORED = {"model", "user", "metadata", "safety_identifier", "prompt_cache_key"}
IGNORED |= {"prompt_cache_retention", "prompt_cache_options", "prediction"}
IGNORED |= {"n_cache_reuse", "sse_ping_interval", "service_tier", "guided_decoding_backend"}
# These only tune features that the next table keeps switched off.
IGNORED |= {"dynatemp_exponent", "xtc_threshold", "dry_base"}
IGNORED |= {"dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"}
_LLAMA_CPP_SAMPLERS = ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
# Unsupported parameters, each with the values that leave it switched off and so are accepted.
NEUTRAL: Mapping[str, Sequence[object]] = {
    "background": [False],
    "bad_words": [[]],
    "best_of": [1],
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "echo": [False],
    "id_slot": [-1],
    "include_reasoning": [True],
    "include_stop_str_in_output": [False],
    "input_extra": [[]],
    "length_penalty": [1],
    "lora": [[]],
    "min_keep": [0, 1],
    "min_tokens": [0],
    "modalities": [["text"]],
    "n_cmpl": [1],
    "n_indent": [0],
    "n_keep": [0],
    "post_sampling_probs": [False],
    "response_fields": [[]],
    "return_progress": [False],
    "samplers": [
        _LLAMA_CPP_SAMPLERS,
        ["penalties", _LLAMA_CPP_SAMPLERS[0], "top_n_sigma", *_LLAMA_CPP_SAMPLERS[1:]],
    ],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "stop_token_ids": [[]],
    "store": [False],
    "suffix": [""],
    "t_max_predict_ms": [0, -1],
    "t_max_prompt_ms": [0, -1],
    "tfs_z": [1],
    "timings_per_token": [False],
    "top_logprobs": [0],
    "top_n_sigma": [-1, 0],
    "use_beam_search": [False],
    "verbosity": ["medium"],
    "xtc_probability": [0],
}


def read_response_format(wrapped: object) -> object:
    if not isinstance(wrapped, dict) or wrapped.get("type") not in _WRAPPERS:
        raise ValueError(f"the type of response_format must be one of: {', '.join(_WRAPPERS)}")
    schema = unwrap_response_format("response_format", wrapped)
    return None if wrapped["type"] == "text" else stated_schema("response_format", schema)


def stated_schema(name: str, schema: object) -> object:
    """Refuses a null or empty schema in a format, which would leave the reply unconstrained."""
    if schema in (None, ""):
        raise ValueError(
            f"{name} asks for JSON, but its schema is {'empty' if schema == '' else 'null'}"
        )
    return schema


def read_stops(given: object) -> object:
    """Drops empty and repeated stop strings. Anything else is left for `stream` to refuse."""
    stops = [given] if isinstance(given, str) else given
    if not isinstance(stops, list):
        return given
    return list(dict.fromkeys(_checks.instance("each stop", it, str) for it in stops if it != ""))


def read_biases(given: object) -> object:
    """Turns llama.cpp's list of pairs into OpenAI's object."""
    return dict(map(_bias, given)) if isinstance(given, list) else given


def _bias(pair: object) -> tuple[int, object]:
    match pair:
        case [int(token), bias]:
            return token, float("-inf") if bias is False else bias
    raise ValueError("each item of logit_bias must be a token id and a number, or false")
