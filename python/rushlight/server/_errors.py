"""Exceptions as statuses, with bodies in OpenAI's shape."""

import logging
from typing import Any

from .. import ContextLengthError, GrammarError, OverloadedError, RushlightError

_log = logging.getLogger("rushlight")
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        **more: Any,
    ) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status = status
        self.body = {
            "error": {"message": message, "type": kind, "param": param, "code": code, **more}
        }


def refusal(error: Exception) -> Refusal:
    text = str(error)
    match error:
        case Refusal():
            return error
        case ExceptionGroup():
            return refusal(error.exceptions[0])
        case ContextLengthError(prompt_tokens=prompt, context_length=context):
            counts: dict[str, Any] = {"n_prompt_tokens": prompt, "n_ctx": context}
            return Refusal(400, text, code="context_length_exceeded", **counts)
        case GrammarError():
            place: dict[str, Any] = {
                "line": error.line,
                "column": error.column,
                "pointer": error.pointer,
            }
            return Refusal(400, text, code="invalid_grammar", **place)
        case RecursionError():
            return Refusal(400, "the request is nested too deeply")
        case ValueError() | TypeError() | OverflowError():
            return Refusal(400, text)
        case OverloadedError():
            return Refusal(429, text, code="rate_limit_exceeded")
        case TimeoutError():
            return Refusal(504, text, code="timeout")
        case RushlightError():
            _log.error("a request failed: %s", text)
            return Refusal(500, text)
    _log.error("a request failed", exc_info=error)
    return Refusal(500, "the server failed; its log has the cause")
