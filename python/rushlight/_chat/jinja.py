"""Renders chat templates as transformers does, in a sandbox that bounds their work."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, LoopControlExtension
from jinja2.parser import Parser

from .budget import CURRENT, Budget
from .compiler import too_deep
from .operators import text
from .sandbox import MeteredSandbox
from .sizes import LimitError, Size

# A template can put all of its input in the message of an error.
_MAX_MESSAGE = 2_000


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(text(CURRENT.get(), message))


def _strftime_now(pattern: str) -> str:
    # A field can have a width, and Python allows the result 256 times the pattern's length.
    budget = CURRENT.get()
    budget.spend(100 + 8 * len(pattern))
    budget.need(256 * len(pattern))
    return datetime.now().strftime(pattern)


_SANDBOX = MeteredSandbox(
    extensions=[_Generation, LoopControlExtension],
    filters={"tojson": _tojson},
    functions={"raise_exception": _raise_exception, "strftime_now": _strftime_now},
)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template | str:
    """Returns the template, or else why it is refused, so that a refusal is cached too."""
    try:
        return _SANDBOX.from_string(source)
    except LimitError as error:
        cause = str(error)
    # Python's parser reports the overflow of its stack as a MemoryError.
    except (RecursionError, MemoryError):
        cause = str(too_deep())
    except jinja2.TemplateSyntaxError as error:
        cause = f"the chat template is broken at line {error.lineno}: {error.message}"
    # Python refuses some code that Jinja writes, such as for a `break` outside of a loop.
    except Exception as error:
        cause = f"the chat template is broken: {error}"
    advice = "load the model with chat_template=, or pass a plain string as the prompt"
    return f"{cause[:_MAX_MESSAGE]}; {advice}"


def render(
    source: str,
    variables: Mapping[str, object],
    budget: Budget | None = None,
    tools_size: Size | None = None,
) -> str:
    """Renders a template, by default within the budget that `variables` give it.

    Every failure is a `ValueError`.
    """
    template = _compile(source)
    if isinstance(template, str):
        raise ValueError(template)
    token = CURRENT.set(budget := budget or Budget(variables, tools_size))
    try:
        # `Template.render` would also rewrite the traceback of an error, which has no budget.
        context = template.new_context(dict(variables))
        return _SANDBOX.concat(template.root_render_func(context))
    except LimitError:
        raise
    except RecursionError:
        raise LimitError("the chat template recurses too deeply") from None
    # A template is a program, and can fail in any way that Python can.
    except Exception as error:
        cause = str(error)[:_MAX_MESSAGE]
        raise ValueError(f"the chat template refused the messages: {cause}") from error
    finally:
        budget.close()
        CURRENT.reset(token)
