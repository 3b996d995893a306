"""Makes a tool's definition from a Python function or a Pydantic model."""

import dataclasses
import inspect
import json
import re
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any

try:
    import docstring_parser
    import docstring_parser.google
    import pydantic
except ImportError as error:
    raise TypeError(
        f"making a tool from a function or a class needs the package {error.name}; "
        "install it, or pass a dict with a JSON Schema"
    ) from None

from .._grammar.pydantic_schema import Generator
from . import schemas

_TITLES = "|".join(section.title for section in docstring_parser.google.DEFAULT_SECTIONS)
# A section in Google's style is its title and the indented lines after it. Doctests, which end at
# an empty line, are often not indented.
_SECTION = re.compile(
    rf"^(?:{_TITLES}):[ \t]*$(?:\n(?:[ \t].*|>>>.*(?:\n.+)*|$))*", flags=re.MULTILINE
)


def definition(tool: Callable[..., Any]) -> dict[str, Any]:
    """Returns the tool in OpenAI's shape. Its docstring describes it and its parameters."""
    described = tool.func if isinstance(tool, partial) else tool
    name = getattr(described, "__name__", type(described).__name__)
    # A class would inherit its base's docstring, which is about something else.
    text = described.__doc__ if isinstance(described, type) else inspect.getdoc(described)
    if dataclasses.is_dataclass(described) and (text or "").startswith(f"{name}("):
        text = None
    try:
        kind = tool if isinstance(tool, type) else _signature_as_model(name, tool)
        schema = pydantic.TypeAdapter(kind).json_schema(schema_generator=_WithDefaults)
    except (pydantic.PydanticUserError, NameError) as error:
        raise TypeError(f"Pydantic can't make a schema for the tool {name}: {error}") from None
    docstring = docstring_parser.parse(text or "")
    schema = schemas.rewritten(schemas.inlined(schema), _without_titles)
    schema.pop("description", None)
    for parameter in docstring.params:
        found = schema.get("properties", {}).get(parameter.arg_name)
        if isinstance(found, dict) and parameter.description:
            found.setdefault("description", parameter.description)
    paragraphs = filter(None, (docstring.short_description, docstring.long_description))
    description = ("\n" + "\n" * docstring.blank_after_short_description).join(paragraphs)
    if docstring.style is docstring_parser.DocstringStyle.GOOGLE:
        # The parser drops the prose that follows a section, such as `Examples:`.
        later = _SECTION.split(inspect.cleandoc(text or ""))[1:]
        description = "\n\n".join(filter(None, [description, *map(str.strip, later)]))
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def _signature_as_model(name: str, function: Callable[..., Any]) -> type[pydantic.BaseModel]:
    """Returns a model with a field for each parameter that a call by keywords has to fill."""
    annotated = function.func if isinstance(function, partial) else function
    annotated = annotated if inspect.isroutine(annotated) else type(annotated).__call__
    # The return type is of no use, and may name what only a type checker imports.
    written = {key: it for key, it in inspect.get_annotations(annotated).items() if key != "return"}
    names = getattr(inspect.unwrap(annotated), "__globals__", {})
    hints = typing.get_type_hints(
        SimpleNamespace(__annotations__=written), names, include_extras=True
    )
    bound = function.keywords if isinstance(function, partial) else {}
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"the tool {name} can't be given {parameter.name} by its name")
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_variadic or parameter.name in bound:
            continue
        hint: Any = hints.get(parameter.name, Any)
        notes = typing.get_args(hint)[1:] if typing.get_origin(hint) is Annotated else ()
        described = [pydantic.Field(description=it) for it in notes if isinstance(it, str)]
        # An alias lets a parameter have a name that a model's field can't, such as `copy`.
        hint = Annotated[hint, *described, pydantic.Field(alias=parameter.name)]
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"field{index}"] = (hint, default)
    return pydantic.create_model(name, **fields)


def _without_titles(schema: dict[str, Any]) -> dict[str, Any]:
    """Drops what costs tokens and tells a model nothing."""
    return {key: value for key, value in schema.items() if key not in ("title", "discriminator")}


class _WithDefaults(Generator):
    """Shows the model each default that has a JSON form."""

    def default_schema(self, schema: Any) -> dict[str, Any]:
        result = super().default_schema(schema)
        with suppress(KeyError, ValueError, TypeError):
            json.dumps(default := self.encode_default(schema["default"]), allow_nan=False)
            result = result | {"default": default}
        return result
