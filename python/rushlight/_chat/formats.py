"""How each family of models writes tool calls, and how to tell the family from a chat template."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Format:
    """One family's way to write tool calls.

    A turn is an opening, calls with a separator between them, and a closing. A call is a head, then
    the arguments as JSON, then a tail.
    """

    openings: tuple[str, ...]
    """The texts that can open a turn's calls. Ordinary text may precede one that isn't empty."""
    heads: tuple[str, ...]
    """The texts that can begin a call, with `NAME` for the tool's name. The first is the usual."""
    tail: str
    separator: str | None
    """The text between two calls, or `None` if a turn has only one call."""
    closing: str = ""
    special_tokens: tuple[str, ...] = ()
    """The parts of the other fields that a vocabulary may have as single tokens."""

    def head(self, name: str) -> str:
        return self.heads[0].replace("NAME", name)

    def spell(self, calls: list[tuple[str, str]]) -> str:
        """Writes a turn of calls, each given as a tool's name and its arguments' JSON."""
        spelled = (self.head(name) + arguments + self.tail for name, arguments in calls)
        return self.openings[0] + (self.separator or "").join(spelled) + self.closing


_JSON_HEAD = '{"name": "NAME", "arguments": '
_HERMES = Format(
    ("<tool_call>",),
    ("\n" + _JSON_HEAD,),
    "}\n</tool_call>",
    "\n<tool_call>",
    special_tokens=("<tool_call>", "</tool_call>"),
)
_DEEPSEEK_TOKENS = tuple(
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)
_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = _DEEPSEEK_TOKENS
_MISTRAL = "[TOOL_CALLS]"

FORMATS = {
    "hermes": _HERMES,
    "generic": _HERMES,
    "llama3": Format(
        ("", "<|python_tag|>"),
        (
            '{"name": "NAME", "parameters": ',
            '{"name":"NAME","parameters":',
            '{"type": "function", "name": "NAME", "parameters": ',
        ),
        "}",
        None,
        special_tokens=("<|python_tag|>",),
    ),
    "mistral": Format(
        (_MISTRAL + "[", _MISTRAL + " ["), (_JSON_HEAD,), "}", ", ", "]", (_MISTRAL,)
    ),
    "mistral3": Format(
        (_MISTRAL,), ("NAME[ARGS]",), "", _MISTRAL, special_tokens=(_MISTRAL, "[ARGS]")
    ),
    "deepseek": Format(
        (_CALLS,),
        (f"{_CALL}function{_SEPARATOR}NAME\n```json\n",),
        f"\n```{_CALL_END}",
        "\n",
        _CALLS_END,
        _DEEPSEEK_TOKENS,
    ),
    "deepseek3.1": Format(
        (_CALLS,), (f"{_CALL}NAME{_SEPARATOR}",), _CALL_END, "", _CALLS_END, _DEEPSEEK_TOKENS
    ),
}
"""The formats by name. Snapshots store these names, so they must not change."""


def detect(template: str) -> str:
    """Returns the name of the format that a chat template uses, or "generic" if none fits."""
    if _CALLS in template:
        return "deepseek" if "```json" in template else "deepseek3.1"
    if _MISTRAL in template:
        return "mistral3" if "[ARGS]" in template else "mistral"
    # Other families put XML between the same tags.
    if "<tool_call>" in template and not any(tag in template for tag in ("<function=", "<arg_key")):
        return "hermes"
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return "llama3"
    return "generic"
