"""Types of arguments, with which a type checker finds a misspelled key, role or name.

A dict with a typo is still a good `dict[str, str]`, so no union here has that as a member. Two
members let untyped dicts through without letting a typo in a literal through:

- `Mapping[str, Never]` takes any `Mapping[str, Any]`. A literal that fits no `TypedDict` is checked
  against it, and refused.
- `PlainDict` takes a variable of any `dict` type. It says nothing of keys and values, so mypy
  doesn't infer a literal's type from it.

At run time the types stay loose, since applications use them in Pydantic models.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Never, Protocol, Required, TypeAlias, TypeVar

T = TypeVar("T")

Role: TypeAlias = Literal["system", "developer", "user", "assistant", "tool", "function"]
"""The roles of OpenAI's API. A message with a template's own role is a `dict[str, Any]`."""

_Recipe: TypeAlias = Literal["f32", "f16", "q8_0", "q6_k", "q5_k_m", "q5_0", "q4_k_m", "q4_0"]
Quantization: TypeAlias = Literal[
    _Recipe, "F32", "F16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_0", "Q4_K_M", "Q4_0"
]
"""The recipes that `quantize` may name, in `Model.load` and `convert`."""

Device: TypeAlias = (
    Literal["cpu", "auto", "cuda", "metal", "metal:0", "candle-cpu"]
    | Literal["cuda:0", "cuda:1", "cuda:2", "cuda:3", "cuda:4", "cuda:5", "cuda:6", "cuda:7"]
    | Literal["cuda:8", "cuda:9", "cuda:10", "cuda:11", "cuda:12", "cuda:13", "cuda:14", "cuda:15"]
)
"""The values of `Model.load`'s `device`. A GPU index that isn't listed needs a `cast`."""


class PlainDict(Protocol):
    """Any `dict`, but no `TypedDict`."""

    def keys(self) -> object: ...
    def clear(self) -> None: ...


if TYPE_CHECKING:
    from typing_extensions import ReadOnly, TypedDict, TypeForm

    class _OpenAIMessage(TypedDict, total=False):
        """The keys that all of the `openai` package's messages have, which makes them subtypes."""

        role: Required[ReadOnly[Role]]
        content: ReadOnly[Any]

    class _Message(TypedDict, total=False):
        """Every key that a literal may have.

        With Llama's role for tools it is no subtype of `_OpenAIMessage`, into which mypy would
        otherwise merge it.
        """

        role: Required[ReadOnly[Role | Literal["ipython"]]]
        content: ReadOnly[Any]
        name: ReadOnly[Any]
        tool_calls: ReadOnly[Any]
        tool_call_id: ReadOnly[Any]
        function_call: ReadOnly[Any]
        refusal: ReadOnly[Any]
        reasoning_content: ReadOnly[Any]
        reasoning: ReadOnly[Any]
        thinking: ReadOnly[Any]

    class _Function(TypedDict, total=False):
        name: Required[ReadOnly[str]]
        description: ReadOnly[str | None]
        parameters: ReadOnly[Mapping[str, object] | None]
        strict: ReadOnly[bool | None]

    class _FunctionTool(TypedDict):
        type: ReadOnly[Literal["function"]]
        function: ReadOnly[_Function | Mapping[str, Never] | PlainDict]

    Message: TypeAlias = _Message | _OpenAIMessage | Mapping[str, Never]
    """An OpenAI-style message: a `role`, and a `content` that is a string or a list of parts."""

    Tool: TypeAlias = _FunctionTool | Mapping[str, Never] | PlainDict | Callable[..., Any]
    """A tool for a model: a definition in OpenAI's shape, a function, or a Pydantic model."""

    TypeExpression: TypeAlias = TypeForm[T]
    """A class, or any other type, such as a union or a `Literal`.

    An overload with `type[T]` comes before one with this, for checkers that don't know `TypeForm`.
    """
else:
    Message = Mapping[str, Any]
    Tool = Mapping[str, Any] | Callable[..., Any]
    TypeExpression = type[T] | object
