"""Turns exceptions into HTTP statuses, with bodies in OpenAI's shape."""

import logging
from typing import Any

from .. import ContextLengthError, GrammarError, OverloadedError, RushlightError

_log = logging.getLogger("rushlight")
# A message may quote a parameter of megabytes.
_MAX_MESSAGE = 2000
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class HttpError(Exception):
    """An error response: its status and its JSON body."""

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


def to_http_error(error: Exception) -> HttpError:
    """Returns the response for an exception. An unexpected one is logged, and not disclosed."""
    text = str(error)
    if len(text) > _MAX_MESSAGE:
        text = f"{text[: _MAX_MESSAGE // 2]} … {text[-_MAX_MESSAGE // 2 :]}"
    match error:
        case HttpError():
            return error
        case ExceptionGroup():
            return to_http_error(error.exceptions[0])
        case ContextLengthError(prompt_tokens=prompt, context_length=context):
            counts: dict[str, Any] = {"n_prompt_tokens": prompt, "n_ctx": context}
            if error.is_lower_bound:
                counts["is_lower_bound"] = True
            # LiteLLM knows a full context by OpenAI's words for it, and LangChain by Anthropic's.
            known = f"This model's maximum context length is {context} tokens"
            text = f"{known}, so the prompt is too long: {text}"
            return HttpError(400, text, code="context_length_exceeded", **counts)
        case GrammarError():
            place: dict[str, Any] = {
                "line": error.line,
                "column": error.column,
                "pointer": error.pointer,
            }
            return HttpError(400, text, code="invalid_grammar", **place)
        case RecursionError():
            return HttpError(400, "the request is nested too deeply")
        case ValueError() | TypeError() | OverflowError():
            return HttpError(400, text)
        case OverloadedError():
            return HttpError(429, text, code="rate_limit_exceeded")
        case MemoryError():
            return HttpError(503, "the server has no memory for this request; send a smaller one")
        case TimeoutError():
            return HttpError(504, text, code="timeout")
        case RushlightError():
            _log.error("a request failed: %s", text)
            return HttpError(500, text)
    _log.error("a request failed", exc_info=error)
    return HttpError(500, "the server failed; its log has the cause")
