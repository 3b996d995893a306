"""Tokenizes the three kinds of prompt: messages, text and token ids."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .. import _checks
from .._chat.tools import Tool
from .._load.loader import LoadedModel
from .._load.tokenizer import Prompt


def copied(name: str, prompt: object) -> str | list[Any]:
    """Checks a prompt's type, and copies it unless it is a string, as the caller may change it."""
    if isinstance(prompt, bytes | bytearray | Mapping) or not isinstance(prompt, Iterable):
        raise TypeError(
            f"{name} is a string, a list of messages or a list of token ids, "
            f"not {type(prompt).__name__}"
        )
    return prompt if isinstance(prompt, str) else list(prompt)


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
) -> tuple[list[int], bool]:
    """Returns the prompt's token ids, and whether it is a chat."""
    items: Any = copied("a prompt", prompt)
    if is_chat(items):
        variables = {"add_generation_prompt": add_generation_prompt, **(template_args or {})}
        encode = model.tokenizer.encode_chat
        return encode(items, special=special, template_args=variables, tools=tools), True
    if template_args or tools:
        given = "tools" if tools else "template_args"
        raise ValueError(f"{given} need a prompt that is a list of messages")
    if isinstance(items, str):
        return model.tokenizer.encode(items, special=special, add_bos=True), False
    return _checks.token_ids(items, model.info.vocab_size), False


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
        later, _ = tokenize(model, [*messages, *turn], False, template_args, tools)
    except ValueError:
        return None
    return _common_length(tokens, later)


def _common_length(first: list[int], second: list[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
