"""How each family of models spells its calls, which its chat template gives away."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Format:
    """A turn is an opening, calls with a separator between them, and a closing. A call is a head,
    in which `NAME` stands for the tool, then the arguments as JSON, and a tail."""

    openings: tuple[str, ...]
    """A turn with calls has one of these. Unless it is empty, text may come before it."""
    heads: tuple[str, ...]
    tail: str
    separator: str | None
    """`None` if a turn has only one call."""
    closing: str = ""
    marks: tuple[str, ...] = ()
    """The parts of all those that a vocabulary may have as tokens."""

    def head(self, name: str) -> str:
        return self.heads[0].replace("NAME", name)

    def spell(self, calls: list[tuple[str, str]]) -> str:
        """A turn of these names and arguments."""
        spelled = (self.head(name) + arguments + self.tail for name, arguments in calls)
        return self.openings[0] + (self.separator or "").join(spelled) + self.closing


_JSON_HEAD = '{"name": "NAME", "arguments": '
_HERMES = Format(
    ("<tool_call>",),
    ("\n" + _JSON_HEAD,),
    "}\n</tool_call>",
    "\n<tool_call>",
    marks=("<tool_call>", "</tool_call>"),
)
_DEEPSEEK_MARKS = tuple(
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)
_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = _DEEPSEEK_MARKS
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
        marks=("<|python_tag|>",),
    ),
    "mistral": Format(
        (_MISTRAL + "[", _MISTRAL + " ["), (_JSON_HEAD,), "}", ", ", "]", (_MISTRAL,)
    ),
    "mistral3": Format((_MISTRAL,), ("NAME[ARGS]",), "", _MISTRAL, marks=(_MISTRAL, "[ARGS]")),
    "deepseek": Format(
        (_CALLS,),
        (f"{_CALL}function{_SEPARATOR}NAME\n```json\n",),
        f"\n```{_CALL_END}",
        "\n",
        _CALLS_END,
        _DEEPSEEK_MARKS,
    ),
    "deepseek3.1": Format(
        (_CALLS,), (f"{_CALL}NAME{_SEPARATOR}",), _CALL_END, "", _CALLS_END, _DEEPSEEK_MARKS
    ),
}
"""Snapshots store these names."""


def detect(template: str) -> str:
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
