"""The state that a stream's snapshot holds besides its tokens. docs/snapshots.md has the JSON."""

import json
import math
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, get_args

from .. import _checks
from .._chat.formats import FORMATS
from .._chat.reasoning import TurnMarks
from .._chat.syntax import Syntax
from .._errors import SnapshotError
from .._grammar import Grammar
from .._grammar.cache import Kind
from .._snapshot import Snapshot
from .options import resolve_options

# Options that are not stored. A salt may be a secret, a timeout, an id and a priority are for one
# call, and the rest are already part of the tokens or of the grammar.
_LEFT_OUT = {"cache_salt", "timeout", "snapshot", "template_args", "response_format", "suffix"}
_LEFT_OUT |= {"tools", "tool_choice", "parallel_tool_calls", "continue_final_message", "truncation"}
_LEFT_OUT |= {"describe_format", "prompt_logprobs", "request_id", "priority"}


@dataclass(frozen=True, slots=True)
class ResumeState:
    """What it takes to continue a stream, given its tokens."""

    options: Mapping[str, Any]
    """The stream's options, with any schema as `grammar`, and a negative prompt as token ids."""
    chat: bool
    """Whether the prompt was a list of messages."""
    prompt_tokens: int
    """How many of the snapshot's tokens are the prompt's."""
    flushed_at: int
    """The token count when the stream last ended, and so released any held-back text."""
    calls: Syntax | None = None
    """How to parse tool calls, if the turn may have any."""
    released_at: int | None = None
    """The reply's length when it last ended, and so released what might have begun a call."""
    mirostat_mu: float | None = None
    """Mirostat's running threshold, which can't be recomputed from the tokens."""
    reasoning: TurnMarks | None = None
    """What delimits the reasoning. Snapshots from when that was always `<think>` have none."""
    begun: str = ""
    """The text of a continued message, which the grammar reads before the reply."""
    steered: bool = False
    """Whether `close_at_limit` has rejected any token so far."""

    def to_json(self) -> str:
        options = {name: value for name, value in self.options.items() if name not in _LEFT_OUT}
        options["logit_bias"] = {t: None if b == -math.inf else b for t, b in options["logit_bias"]}
        options["grammar"] = options["grammar"] and options["grammar"]._recipe
        position = {"chat": self.chat, "prompt_tokens": self.prompt_tokens}
        calls = {"calls": asdict(self.calls), "released_at": self.released_at} if self.calls else {}
        more = calls | ({} if self.mirostat_mu is None else {"level": self.mirostat_mu})
        more |= {} if self.reasoning is None else {"reasoning": self.reasoning.to_json()}
        begun = {"begun": self.begun} if self.begun else {}
        position["flushed_at"] = self.flushed_at
        more |= {"steered": True} if self.steered else {}
        return json.dumps({"options": options, **position, **more, **begun})

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self:
        """Reads and validates the state in a snapshot, which may be damaged or forged."""
        if (text := snapshot._core.generation()) is None:
            raise SnapshotError(
                "this snapshot is of a prompt, not of a stream, so there is nothing to resume; "
                "pass it to generate or stream as snapshot="
            )
        try:
            saved = json.loads(text)
            options = saved["options"]
            biases = options["logit_bias"].items()
            options["logit_bias"] = {t: -math.inf if b is None else b for t, b in biases}
            options["grammar"] = options["grammar"] and _grammar(*options["grammar"])
            resolve_options(options, {})
            prompt_tokens, flushed_at = (
                _checks.integer(name, saved[name]) for name in ("prompt_tokens", "flushed_at")
            )
            chat, calls = _checks.instance("chat", saved["chat"], bool), saved.get("calls")
            calls, begun = calls and _syntax(**calls), saved.get("begun", "")
            begun = _checks.well_formed(_checks.instance("begun", begun, str))
            # Older snapshots say only whether the text was released at their own end.
            released = saved.get("released_at", sys.maxsize if saved.get("released") else None)
            released = None if released is None else _checks.integer("released_at", released)
            kind = options["grammar"] and options["grammar"]._recipe[0]
            if calls and calls.spelling.notation.is_untyped and kind != "composed":
                raise ValueError("the calls' types need the grammar of a turn")
            level = _checks.number("level", saved["level"]) if "level" in saved else None
            if (negative := options.get("negative_prompt")) is not None:
                _checks.token_ids(negative, 2**32)
            marks = TurnMarks.from_json(saved["reasoning"]) if "reasoning" in saved else None
            state = cls(
                options, chat, prompt_tokens, flushed_at, calls, released, level, marks, begun
            )
            steered = _checks.instance("steered", saved.get("steered", False), bool)
            return replace(state, steered=steered)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
            raise SnapshotError(
                f"the snapshot's options are damaged, or need a newer Rushlight: {error!r}"
            ) from None


def _grammar(kind: Kind, arguments: list[Any]) -> Grammar:
    if kind not in get_args(Kind):
        raise ValueError(f"no grammar is of the kind {kind!r}")
    return Grammar._of((kind, _frozen(arguments)))


def _frozen(value: Any) -> Any:
    """Turns JSON's lists back into tuples, so that a recipe can be a key of the grammar cache."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _syntax(format: str, names: object, **others: Any) -> Syntax:
    if format not in FORMATS:
        raise ValueError(f"no format of tool calls is named {format!r}")
    return Syntax(format, list(_checks.strings("names", names)), **others)
