"""Tokenizes the three kinds of prompt: messages, text and token ids."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, tee
from typing import Any

from .. import _checks
from .._chat import history, truncation
from .._chat.sizes import InputSize, LimitError
from .._chat.tools import Tool
from .._errors import ContextLengthError
from .._load.loader import LoadedModel
from .._load.tokenizer import Prompt

# So many items of a prompt are read before its length is compared with a context.
_READ_AHEAD = 2**18


class _LongPrompt(list[Any]):
    """The first items of an iterable that has many more, and may have no end."""

    def __init__(self, first: list[Any], unread: Iterator[Any], source: Iterable[Any]) -> None:
        super().__init__(first)
        self._unread, self._source = unread, source

    def whole(self) -> Iterable[Any]:
        """Returns all the items, from the first, each time that it is called."""
        if isinstance(self._source, Sized):
            return self._source
        self._unread, unread = tee(self._unread)
        return chain(self, unread)


def copied(name: str, prompt: object) -> str | list[Any]:
    """Checks a prompt's type, and copies it unless it is a string, as the caller may change it.

    A very long prompt is not copied whole. Only `tokenize` may read the result to its end.
    """
    if isinstance(prompt, bytes | bytearray | Mapping) or not isinstance(prompt, Iterable):
        raise TypeError(
            f"{name} is a string, a list of messages or a list of token ids, "
            f"not {type(prompt).__name__}"
        )
    if isinstance(prompt, str) or (isinstance(prompt, list) and len(prompt) > _READ_AHEAD):
        return prompt
    first = list(islice(unread := iter(prompt), _READ_AHEAD + 1))
    if len(first) <= _READ_AHEAD:
        return first
    if is_chat(first):
        raise ValueError(f"{name} goes beyond the limit of {_READ_AHEAD} messages")
    return _LongPrompt(first, unread, prompt)


def is_chat(prompt: str | list[Any]) -> bool:
    return bool(prompt) and isinstance(prompt[0], Mapping)


def tokenize(
    model: LoadedModel,
    prompt: Prompt,
    special: bool = False,
    template_args: Mapping[str, Any] | None = None,
    tools: Sequence[Tool] | None = None,
    *,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    any_length: bool = False,
) -> tuple[list[int], bool]:
    """Returns the prompt's token ids, and whether it is a chat.

    Without `any_length`, a prompt that is far beyond the context raises `ContextLengthError` before
    it has all been read. The engine refuses the others that don't fit.
    """
    items: Any = copied("a prompt", prompt)
    tokenizer = model.tokenizer
    if not any_length:
        tokenizer = tokenizer._for_context(model.info.context_length)
    if model.info.is_encoder and is_chat(items):
        raise ValueError(
            "this model is an encoder, which takes no chat and can only embed or rerank"
        )
    if is_chat(items):
        variables = {"add_generation_prompt": add_generation_prompt, **(template_args or {})}
        return tokenizer._chat.encode(
            items, special, tools, variables, continue_final_message
        ), True
    if continue_final_message:
        raise ValueError("continue_final_message needs a prompt that is a list of messages")
    if template_args or tools:
        given = "tools" if tools else "template_args"
        raise ValueError(f"{given} need a prompt that is a list of messages")
    if isinstance(items, str):
        ids = tokenizer.encode(items, special=special, add_bos=True)
        closing = tokenizer._core.closing() if model.info.is_encoder else None
        return (ids if closing is None else [*ids, closing]), False
    listed = items.whole() if isinstance(items, _LongPrompt) else items
    if any_length:
        return _checks.token_ids(listed, model.info.vocab_size), False
    return fitting_ids(model, listed), False


@dataclass(frozen=True, slots=True)
class RenderedPrompt:
    """A generation's prompt, as far as it is kept."""

    items: str | list[Any]
    tokens: list[int]
    dropped_messages: int = 0


def rendered(
    model: LoadedModel, prompt: str | list[Any], options: Mapping[str, Any]
) -> RenderedPrompt:
    """Tokenizes a generation's prompt, and drops old turns from it if its options say so."""

    def render(items: str | list[Any]) -> RenderedPrompt:
        variables, tools = options["template_args"], options["tools"]
        continues = options["continue_final_message"]
        tokens, _ = tokenize(
            model, items, False, variables, tools, continue_final_message=continues
        )
        return RenderedPrompt(items, tokens, len(prompt) - len(items))

    if options["truncation"] != "auto" or isinstance(prompt, str) or not is_chat(prompt):
        return render(prompt)
    context, limit = model.info.context_length, options["max_tokens"]
    room = context // 8 if limit is None else min(max(limit, 1), context // 2)

    def count(text: str) -> int:
        # A text that is this long fills the context, whatever the rest of it is.
        return len(model.tokenizer.encode(text[: 16 * context]))

    least = prompt
    for least in chain([prompt], truncation.shortened(prompt, context, count)):
        with suppress(ContextLengthError):
            if len((found := render(least)).tokens) + room <= context:
                return found
    return render(least)


def continued_text(messages: Sequence[Any]) -> str:
    """Returns the text of the last of some messages that have been rendered."""
    last = history.normalize(messages[-1], len(messages) - 1, InputSize())
    return _checks.well_formed(last["content"])


def fitting_ids(model: LoadedModel, ids: Iterable[object]) -> list[int]:
    """Returns checked token ids, or raises `ContextLengthError` if the context can't hold them."""
    context = model.info.context_length
    if isinstance(ids, str | bytes | bytearray):
        raise TypeError(f"expected token ids, not {type(ids).__name__}")
    unread = iter(ids)
    checked = _checks.token_ids(islice(unread, context), model.info.vocab_size)
    if isinstance(ids, Sized):
        count, is_lower_bound = len(ids), False
    else:
        most = max(2 * context, _READ_AHEAD)
        count = len(checked) + sum(1 for _ in islice(unread, most + 1 - len(checked)))
        is_lower_bound = count > most
    if count <= context:
        return checked
    size = f"{count} tokens"
    if is_lower_bound:
        size = f"at least {size} (the rest was not counted)"
    message = (
        f"the prompt has {size}, which leaves no room in a context of {context}; "
        "shorten it, or load the model with a larger context_length"
    )
    raise ContextLengthError(message, count, context, is_lower_bound)


def tokenize_prefix(
    model: LoadedModel,
    prompt: Prompt,
    template_args: Mapping[str, Any] | None,
    tools: Sequence[Tool] | None,
) -> list[int]:
    """Returns the token ids of a prompt that later prompts begin with, for a snapshot.

    Some templates, such as Qwen3.5's, refuse a chat without a user's message. Such a chat is
    rendered up to the first character of that message.
    """
    items = copied("a prompt", prompt)

    def render(items: str | list[Any]) -> list[int]:
        return tokenize(model, items, False, template_args, tools, add_generation_prompt=False)[0]

    try:
        return render(items)
    except LimitError:
        raise
    except ValueError:
        if not is_chat(items) or any(
            isinstance(it, Mapping) and it.get("role") == "user" for it in items
        ):
            raise
    first, second = (render([*items, {"role": "user", "content": text}]) for text in "a1")
    return first[: _common_length(first, second)]


def next_turn_prefix(
    model: LoadedModel,
    messages: list[Any],
    tokens: list[int],
    template_args: Mapping[str, Any] | None,
    tools: Sequence[Tool] | None,
) -> int | None:
    """Returns how many of a chat's `tokens` the prompt of its next turn will begin with.

    Templates that drop earlier reasoning part from the prompt before its end, and a recurrent
    state has to be saved at that very token. Returns `None` if the template refuses another turn.
    """
    # A reply's leading newline could merge with the last token of the assistant's opening.
    turn = [{"role": "assistant", "content": "\n."}, {"role": "user", "content": "."}]
    try:
        later, _ = tokenize(model, [*messages, *turn], False, template_args, tools, any_length=True)
    except ValueError:
        return None
    return _common_length(tokens, later)


def _common_length(first: list[int], second: list[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
