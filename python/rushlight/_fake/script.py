"""Decides what a fake model says, and checks it against the request's constraint."""

import json
import random
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._chat.syntax import Syntax
from .._errors import MismatchError, RushlightError
from .._grammar import Grammar
from .._load.loader import ScriptedReply
from .._results import ToolCall

_WORDS = "the a river light slowly opens under seven quiet doors and morning paper falls".split()  # noqa: SIM905


@dataclass(frozen=True, slots=True)
class FakeRequest:
    """A generation that a fake model was asked for."""

    prompt: str | list[Any]
    """The request's messages, text or token ids."""
    options: dict[str, Any]
    """The options that the caller gave, leaving out those that were `None`."""


class Script:
    """The replies of one fake model, and its requests so far. Threads may share it."""

    def __init__(self, replies: Iterable[object] | None, seed: int) -> None:
        self._replies = None if replies is None else iter(replies)
        self._random = random.Random(seed)
        self._lock = threading.Lock()
        self.requests: list[FakeRequest] = []

    def next_reply(self, prompt: str | list[Any], options: Mapping[str, Any]) -> ScriptedReply:
        """Records a request, and takes its turn in the script."""
        given = {name: value for name, value in options.items() if value is not None}
        with self._lock:
            self.requests.append(FakeRequest(prompt, given))
            if self._replies is None:
                seed = given.get("seed", self._random.getrandbits(64))
                return partial(_random_text, seed, given.get("max_tokens"))
            number, scripted = len(self.requests), next(self._replies, self)
        if scripted is self:
            raise RushlightError(f"the fake model has no reply left for request {number}")
        if isinstance(scripted, BaseException) or _is_exception_class(scripted):
            raise scripted  # type: ignore[misc]
        return partial(_checked_text, scripted, number)


def _checked_text(
    reply: object, number: int, grammar: Grammar | None, calls: Syntax | None, begun: str
) -> str:
    text = _spelled(reply, calls)
    try:
        if grammar is not None:
            grammar.check(begun + text)
    except MismatchError as error:
        message = f"the fake model's reply {number} breaks the request's constraint {error}"
        raise MismatchError(message, error.offset, error.expected) from None
    return text


def _is_exception_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _spelled(reply: object, syntax: Syntax | None) -> str:
    if isinstance(reply, str):
        return reply
    parts = reply if isinstance(reply, list | tuple) else [reply]
    calls = [found for part in parts if (found := _as_call(part, syntax))]
    if not calls:
        return json.dumps(reply, ensure_ascii=False, default=_as_json)
    if syntax is None:
        raise ValueError("the fake model's reply is a tool call, but the request allows none")
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) + len(calls) < len(parts):
        raise TypeError("beside tool calls, a fake model's reply can have only text")
    return "".join(texts) + syntax.spelling.spell(calls)


def _as_call(part: object, syntax: Syntax | None) -> tuple[str, object] | None:
    """Returns a call's name and arguments. A dict is a call only in a request with tools."""
    arguments: object
    match part:
        case ToolCall(name=name, arguments=arguments):
            pass
        case {"function": {"name": str(name), "arguments": arguments}} if syntax:
            pass
        case {"name": str(name), "arguments": arguments, **rest} if syntax and not rest:
            pass
        case _:
            return None
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, default=_as_json)
    return name, json.loads(text)


def _as_json(value: object) -> object:
    """Pydantic writes its models, dataclasses, dates and enums as it would read them."""
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, by_alias=True)


def _random_text(
    seed: int, max_tokens: int | None, grammar: Grammar | None, calls: Syntax | None, begun: str
) -> str | None:
    """Returns `None` for a text that has been begun, which the network's own samples complete."""
    if begun:
        return None
    rng = random.Random(seed)
    words = " ".join(rng.choices(_WORDS, k=rng.randint(3, 12))).capitalize() + "."
    if grammar is None:
        return words
    kind, (rules, *rest) = grammar._recipe
    if kind == "composed" and grammar.matches(words):
        # Any text is a sentence of such a turn, so a sample of all of it would hardly be a call.
        if calls is None or rng.random() < 0.5:
            return words
        grammar = Grammar._of((kind, (rules.rpartition("root ::=")[0] + "root ::= calls", *rest)))
    size = grammar._max_size(None)
    shortest = grammar._core.shortest()
    # A token is a byte, and a sample's size is in characters.
    while True:
        text = grammar.sample(seed=rng.getrandbits(64), max_size=size)
        if max_tokens is None or len(text.encode()) <= max_tokens or size == shortest:
            return text
        size = max(min(size * 3 // 4, max_tokens), shortest)
