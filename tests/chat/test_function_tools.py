"""Tools that are Python functions or Pydantic models, and schemas that can't all be enforced."""

import json
import logging
from enum import Enum
from functools import partial
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from rushlight import GrammarError
from rushlight._chat.tools import check_tools
from tool_calls import ASK


class Unit(Enum):
    C = "celsius"
    F = "fahrenheit"


def google(title: str, days: "int" = 1, *more, unit: Unit = Unit.C, **others) -> "Absent":  # noqa: F821
    """Looks ahead.

    It may be wrong.

    Args:
        title: Where.
        days: How far.

    Returns:
        Text.
    """


async def numpy(title: str, days: int = 1, unit: Unit = Unit.C):
    """Looks ahead.

    It may be wrong.

    Parameters
    ----------
    title : str
        Where.
    days : int
        How far.
    """


def sphinx(key, title: str, days: Annotated[int, "How far."] = 1, unit: Unit = Unit.C):
    """Looks ahead.

    It may be wrong.

    :param title: Where.
    """


class Forecast(BaseModel):
    """Looks ahead.

    It may be wrong.

    Attributes:
        title: Where.
    """

    title: str
    days: int = Field(1, description="How far.")
    unit: Unit = Unit.C


@pytest.mark.parametrize(
    ("tool", "name"),
    [
        (google, "google"),
        (numpy, "numpy"),
        (partial(sphinx, key=1), "sphinx"),
        (Forecast, "Forecast"),
    ],
)
def test_a_signature_and_a_docstring_give_the_definition(tool, name):
    properties = {
        "title": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "default": 1, "description": "How far."},
        "unit": {"type": "string", "enum": ["celsius", "fahrenheit"], "default": "celsius"},
    }
    schema = {"type": "object", "properties": properties, "required": ["title"]}
    function = {"name": name, "description": "Looks ahead.\n\nIt may be wrong."}
    function["parameters"] = schema | {"additionalProperties": False}
    assert check_tools("tools", [tool]) == [{"type": "function", "function": function}]


@pytest.mark.parametrize(
    "text",
    [
        "Looks.\n\nExamples:\n    look(1)\n\n    look(2)\n\nUse it once.\n\nArgs:\n    at: Where.",
        "Looks.\n\nArgs:\n    at: Where.\n\nExamples:\n    >>> look(1)\nUse it once.",
        "Looks.\n\nExamples:\n>>> look(1)\n2\n\nUse it once.\n\nArgs:\n    at: Where.",
        "Looks.\n\nExamples:\nUse it once.\n\nArgs:\n    at: Where.\n\nReturns:\n    A view.",
    ],
)
def test_prose_after_a_section_is_part_of_the_description(text):
    def look(at: int): ...

    look.__doc__ = text
    [tool] = check_tools("tools", [look])
    assert tool["function"]["description"] == "Looks.\n\nUse it once."
    assert tool["function"]["parameters"]["properties"]["at"]["description"] == "Where."


class Tree(BaseModel):
    copy_of: list["Tree"] = Field(max_length=1)


class Planner:
    def book(self, copy: Literal["a", "b"], _seats: Annotated[int, Field(ge=1, le=3)], tree: Tree):
        TypeAdapter(Tree).validate_python(tree)
        return copy, _seats


def test_a_function_can_be_called_with_the_arguments_that_the_model_writes(model):
    book = Planner().book
    for seed in range(3):
        options = {"tool_choice": "required", "parallel_tool_calls": False, "seed": seed}
        bias = {3 + ord(space): -50 for space in " \t\r\n"}
        [call] = model.generate(ASK, tools=[book], logit_bias=bias, **options).tool_calls
        copy, seats = book(**json.loads(call.arguments))
        assert (call.name, copy in "ab", 1 <= seats <= 3) == ("book", True, True)


def opaque(file: logging.Handler): ...
def positional(a, /): ...
def unknown(a: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("tool", "error", "cause"),
    [
        (opaque, TypeError, "schema for the tool opaque"),
        (positional, TypeError, "can't be given a by its name"),
        (unknown, TypeError, "Missing"),
        (lambda: 1, ValueError, "<lambda>"),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_named(model, tool, error, cause):
    with pytest.raises(error, match=cause):
        model.generate(ASK, tools=[tool])


def test_what_cannot_be_enforced_is_logged_once_or_under_strict_refused(model, caplog):
    def tools(**strict):
        schema = {"properties": {"twice": {"type": "string", "pattern": r"^(a+)b\1$"}}}
        echo = {"name": "echo", "parameters": schema, **strict}
        return [{"type": "function", "function": it} for it in ({"name": "time"}, echo)]

    with caplog.at_level(logging.WARNING, "rushlight"):
        for _ in range(2):
            assert (
                len(model.generate(ASK, tools=tools(), max_tokens=1, ignore_eos=True).tokens) == 1
            )
    [record] = caplog.records
    assert "parameters of echo" in record.message
    assert "/properties/twice/pattern" in record.message
    with pytest.raises(GrammarError, match=r"parameters of echo.*pattern"):
        model.generate(ASK, tools=tools(strict=True))
