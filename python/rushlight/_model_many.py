"""`generate_many` for both kinds of model, with the overloads that type its replies."""

from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from typing import Any, Literal, TypeVar, Unpack, overload

from ._generate.many import ManyOptions, Rows, areplies, replies
from ._load.loader import LoadedModel
from ._load.tokenizer import Prompt
from ._results import Reply
from ._types import TypeExpression

T = TypeVar("T")


class GeneratesMany:
    """The part of `Model` that runs many prompts."""

    _loaded: LoadedModel

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        response_format: TypeExpression[T],
        return_exceptions: Literal[False] = False,
        **options: Unpack[ManyOptions],
    ) -> Generator[Reply[T], None, None]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        response_format: object = None,
        return_exceptions: Literal[False] = False,
        **options: Unpack[ManyOptions],
    ) -> Generator[Reply, None, None]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        response_format: TypeExpression[T],
        return_exceptions: bool,
        **options: Unpack[ManyOptions],
    ) -> Generator[Reply[T] | Exception, None, None]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        response_format: object = None,
        return_exceptions: bool,
        **options: Unpack[ManyOptions],
    ) -> Generator[Reply | Exception, None, None]: ...
    def generate_many(
        self, prompts: Iterable[Prompt], **options: Any
    ) -> Generator[Reply | Exception, None, None]:
        """Yields the reply to each of `prompts`, in order, while it keeps the batch full.

        The prompts are read as they are needed, and never overload the queue. Their `priority` is 1
        by default, so other requests go first. With `return_exceptions`, a prompt that fails yields
        its exception, and the others go on. Leaving the loop cancels what is still running.
        """
        return replies(Rows(self._loaded, prompts, options), iter(prompts))


class AsyncGeneratesMany:
    """The part of `AsyncModel` that runs many prompts."""

    _loaded: LoadedModel

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        *,
        response_format: TypeExpression[T],
        return_exceptions: Literal[False] = False,
        **options: Unpack[ManyOptions],
    ) -> AsyncGenerator[Reply[T], None]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        *,
        response_format: object = None,
        return_exceptions: Literal[False] = False,
        **options: Unpack[ManyOptions],
    ) -> AsyncGenerator[Reply, None]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        *,
        response_format: TypeExpression[T],
        return_exceptions: bool,
        **options: Unpack[ManyOptions],
    ) -> AsyncGenerator[Reply[T] | Exception, None]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        *,
        response_format: object = None,
        return_exceptions: bool,
        **options: Unpack[ManyOptions],
    ) -> AsyncGenerator[Reply | Exception, None]: ...
    def generate_many(
        self, prompts: Iterable[Prompt] | AsyncIterable[Prompt], **options: Any
    ) -> AsyncGenerator[Reply | Exception, None]:
        """Yields the reply to each of `prompts`, in order, while it keeps the batch full.

        The prompts are read as they are needed, and never overload the queue. Their `priority` is 1
        by default, so other requests go first. With `return_exceptions`, a prompt that fails yields
        its exception, and the others go on. Leaving the loop cancels what is still running.

        A plain iterable is read on the event loop, so a source that blocks should be asynchronous.
        """
        return areplies(Rows(self._loaded, prompts, options), prompts)
