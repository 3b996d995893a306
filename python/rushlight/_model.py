"""`Model` and `AsyncModel`: the same members, blocking or awaitable."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

from . import _checks, _core
from ._chat.tools import ToolChoice
from ._generate import embedding, perplexity
from ._generate.classify import Classification, ClassifyOptions, classify
from ._generate.embedding import EmbedOptions, Texts
from ._generate.generation import Generation, Resumption
from ._generate.options import GenerateOptions, PrefillOptions, ResumeOptions, resolve_options
from ._generate.perplexity import PerplexityOptions
from ._generate.prompts import fitting_ids, tokenize
from ._generate.request import Prefill
from ._generate.reranking import Ranked, RerankOptions, rerank
from ._generate.stream import AsyncStream, Stream
from ._generate.waiting import Procedure, arun, block, run, suspend
from ._grammar.vocabulary import Vocabulary
from ._load.loader import LoadedModel, LoadOptions, load
from ._load.tokenizer import Prompt, Tokenizer
from ._model_many import AsyncGeneratesMany, GeneratesMany
from ._monitor.record import RequestRecord
from ._progress import Progress
from ._results import Divergence, ModelInfo, Reply, Stats
from ._snapshot import Snapshot
from ._types import Tool, TypeExpression

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")


class _BaseModel:
    """The members that never wait for the engine, and so are the same in both kinds of model."""

    def __init__(self, loaded: LoadedModel) -> None:
        if not isinstance(loaded, LoadedModel):
            raise TypeError(f"use {type(self).__name__}.load() to load a model")
        self._loaded = loaded

    @property
    def info(self) -> ModelInfo:
        """The model's sizes and settings."""
        return self._loaded.info

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, with its chat template."""
        return self._loaded.tokenizer

    @property
    def vocabulary(self) -> Vocabulary:
        """The model's tokens, for `Grammar.matcher`."""
        return Vocabulary._of(self._loaded.core.tokenizer().vocabulary())

    def tokenize(
        self,
        prompt: Prompt,
        *,
        special: bool = False,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Returns the token ids that `generate` would use for `prompt`.

        With `special`, text that spells a control token becomes that token.
        """
        if tool_choice is not None:
            resolve_options({"tools": tools, "tool_choice": tool_choice}, {})
        return tokenize(
            self._loaded,
            prompt,
            special,
            template_args,
            tools,
            continue_final_message=continue_final_message,
            any_length=True,
        )[0]

    def detokenize(self, ids: Iterable[int], *, special: bool = True) -> str:
        """Returns the text of `ids`, with control tokens spelled out unless `special` is false."""
        # A model may have more rows than its tokenizer has tokens. Those have no text.
        size = max(self.info.vocab_size, self.tokenizer.vocab_size)
        return self._loaded.core.tokenizer().decode(_checks.token_ids(ids, size), special)

    def stats(self) -> Stats:
        """Returns the engine's current load, and its totals since the model was loaded."""
        return Stats(**self._loaded.core.stats(), **self._loaded.totals.outcomes())

    def close(self) -> None:
        """Fails the requests in progress, and frees the weights after the current step."""
        self._loaded.core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        info = self.info
        return (
            f"<{type(self).__name__} {info.architecture}, {info.parameters:,} parameters, "
            f"{'+'.join(info.formats)}, {info.kernels} kernels>"
        )

    def _prepare_logits(self, tokens: Iterable[int]) -> _core.Request:
        return self._loaded.core.logits(fitting_ids(self._loaded, tokens), 0, None)

    def _divergence(
        self, reference: object, text: Prompt, options: PerplexityOptions
    ) -> Procedure[Divergence]:
        if not isinstance(reference, _BaseModel):
            raise TypeError(f"reference must be a loaded model, not {type(reference).__name__}")
        return perplexity.divergence(self._loaded, reference._loaded, text, options)


class Model(_BaseModel, GeneratesMany):
    """A language model with blocking methods. Get one from `Model.load`.

    Threads may share it, and their requests are batched together. Use it in a `with` block, or call
    `close`, to free its memory. For asyncio, use `AsyncModel`.
    """

    @classmethod
    def load(cls, source: str | os.PathLike[str], **options: Unpack[LoadOptions]) -> Self:
        """Loads a model, and downloads it first if that is needed.

        `source` is a Hugging Face Hub id such as `"owner/name"` or `"owner/name:Q4_K_M"`, a GGUF or
        llama2.c file, or a folder of safetensors. `LoadOptions` describes the options. A model that
        is missing, damaged or unsupported raises `ModelLoadError`.
        """
        return cls(load(source, options, Progress(options.get("progress"))))

    @overload
    def generate(
        self,
        prompt: Prompt,
        *,
        response_format: type[T],
        **options: Unpack[GenerateOptions],
    ) -> Reply[T]: ...
    @overload
    def generate(
        self,
        prompt: Prompt,
        *,
        response_format: TypeExpression[T],
        **options: Unpack[GenerateOptions],
    ) -> Reply[T]: ...
    @overload
    def generate(
        self, prompt: Prompt, *, response_format: object = None, **options: Unpack[GenerateOptions]
    ) -> Reply: ...
    def generate(self, prompt: Prompt, **options: Any) -> Reply:
        """Returns the model's reply to a list of messages, or its continuation of a text.

        With a type or a JSON Schema as `response_format`, the reply is JSON that matches it, and
        `Reply.parsed` is its value. `GenerateOptions` describes the other options. A prompt that is
        too long raises `ContextLengthError`, and a full queue `OverloadedError`.
        """
        return self.stream(prompt, **options).result()

    @overload
    def stream(
        self,
        prompt: Prompt,
        *,
        response_format: type[T],
        **options: Unpack[GenerateOptions],
    ) -> Stream[T]: ...
    @overload
    def stream(
        self,
        prompt: Prompt,
        *,
        response_format: TypeExpression[T],
        **options: Unpack[GenerateOptions],
    ) -> Stream[T]: ...
    @overload
    def stream(
        self, prompt: Prompt, *, response_format: object = None, **options: Unpack[GenerateOptions]
    ) -> Stream: ...
    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Returns a stream that yields the model's reply chunk by chunk, while it is generated.

        It takes the same arguments as `generate`. No work is done until the stream is started,
        entered or iterated.
        """
        return Stream(Generation(self._loaded, prompt, options))

    @overload
    def classify(
        self, prompt: Prompt, labels: type[T], **options: Unpack[ClassifyOptions]
    ) -> Classification[T]: ...
    @overload
    def classify(
        self, prompt: Prompt, labels: TypeExpression[T], **options: Unpack[ClassifyOptions]
    ) -> Classification[T]: ...

    @overload
    def classify(
        self, prompt: Prompt, labels: Iterable[T], **options: Unpack[ClassifyOptions]
    ) -> Classification[T]: ...

    @overload
    def classify(
        self, prompt: Prompt, labels: object, **options: Unpack[ClassifyOptions]
    ) -> Classification[Any]: ...

    def classify(
        self, prompt: Prompt, labels: object, **options: Unpack[ClassifyOptions]
    ) -> Classification[Any]:
        """Returns the label that the model is likeliest to reply with, and each probability.

        `labels` is a list of strings, a `Literal` or an `Enum`. They aren't added to the prompt, so
        name them in it.
        """
        with RequestRecord(self._loaded.totals, "classify", options) as record:
            return run(classify(self._loaded, prompt, labels, options, record), record)

    def prefill(self, prompt: Prompt, **options: Unpack[PrefillOptions]) -> Snapshot:
        """Reads a prompt, and returns a snapshot that later requests can pass as `snapshot=`.

        Those requests skip the work for the beginning that they share with it. Messages are
        rendered without the header that opens the assistant's turn, so that more can follow.
        """
        request = (pending := Prefill(self._loaded, prompt, options)).start()
        return Snapshot._of(block(request, request.poll_snapshot), pending.borrows)

    def resume(self, snapshot: Snapshot, **options: Unpack[ResumeOptions]) -> Stream:
        """Continues the stream that `snapshot` was taken from, with the options that it had."""
        return Stream(Resumption(self._loaded, snapshot, options))

    def logits(self, tokens: Iterable[int]) -> NDArray[np.float32]:
        """Returns the next-token logits after each token, with shape `(tokens, vocab_size)`."""
        request = self._loaded.core.submit(self._prepare_logits(tokens), None)
        return block(request, request.poll_numbers).reshape(-1, self.info.vocab_size)

    def embed(self, texts: Texts, **options: Unpack[EmbedOptions]) -> NDArray[np.float32]:
        """Returns embeddings: a row for each of a list of texts, or one vector for one string."""
        with RequestRecord(self._loaded.totals, "embed", options) as record:
            return run(embedding.embed(self._loaded, texts, options), record)

    def rerank(
        self, query: str, documents: Iterable[str], **options: Unpack[RerankOptions]
    ) -> list[Ranked]:
        """Scores each of `documents` against `query` with a reranker, and lists the best first."""
        with RequestRecord(self._loaded.totals, "rerank", options) as record:
            return run(rerank(self._loaded, query, documents, options), record)

    def perplexity(self, text: Prompt, **options: Unpack[PerplexityOptions]) -> float:
        """Returns the model's perplexity on a text of any length, which is read in windows."""
        return run(perplexity.perplexity(self._loaded, text, options))

    def divergence(
        self, reference: Model | AsyncModel, text: Prompt, **options: Unpack[PerplexityOptions]
    ) -> Divergence:
        """Measures how far this model's predictions of a text are from those of `reference`."""
        return run(self._divergence(reference, text, options))


class AsyncModel(_BaseModel, AsyncGeneratesMany):
    """A language model for asyncio. Get one from `await AsyncModel.load`.

    Tasks, threads and event loops may share it, and their requests are batched together. Use it in
    an `async with` block, or await `aclose`, to free its memory.
    """

    @classmethod
    async def load(cls, source: str | os.PathLike[str], **options: Unpack[LoadOptions]) -> Self:
        """Loads a model, and downloads it first if that is needed.

        `source` is a Hugging Face Hub id such as `"owner/name"` or `"owner/name:Q4_K_M"`, a GGUF or
        llama2.c file, or a folder of safetensors. `LoadOptions` describes the options. A model that
        is missing, damaged or unsupported raises `ModelLoadError`.
        """
        progress = Progress(options.get("progress"))
        return cls(await progress.in_thread(lambda: load(source, options, progress)))

    @overload
    async def generate(
        self,
        prompt: Prompt,
        *,
        response_format: type[T],
        **options: Unpack[GenerateOptions],
    ) -> Reply[T]: ...
    @overload
    async def generate(
        self,
        prompt: Prompt,
        *,
        response_format: TypeExpression[T],
        **options: Unpack[GenerateOptions],
    ) -> Reply[T]: ...
    @overload
    async def generate(
        self, prompt: Prompt, *, response_format: object = None, **options: Unpack[GenerateOptions]
    ) -> Reply: ...
    async def generate(self, prompt: Prompt, **options: Any) -> Reply:
        """Returns the model's reply to a list of messages, or its continuation of a text.

        With a type or a JSON Schema as `response_format`, the reply is JSON that matches it, and
        `Reply.parsed` is its value. `GenerateOptions` describes the other options. A prompt that is
        too long raises `ContextLengthError`, and a full queue `OverloadedError`.
        """
        return await self.stream(prompt, **options).result()

    @overload
    def stream(
        self,
        prompt: Prompt,
        *,
        response_format: type[T],
        **options: Unpack[GenerateOptions],
    ) -> AsyncStream[T]: ...
    @overload
    def stream(
        self,
        prompt: Prompt,
        *,
        response_format: TypeExpression[T],
        **options: Unpack[GenerateOptions],
    ) -> AsyncStream[T]: ...
    @overload
    def stream(
        self, prompt: Prompt, *, response_format: object = None, **options: Unpack[GenerateOptions]
    ) -> AsyncStream: ...
    def stream(self, prompt: Prompt, **options: Any) -> AsyncStream:
        """Returns a stream that yields the model's reply chunk by chunk, while it is generated.

        It takes the same arguments as `generate`. No work is done until the stream is started,
        entered or iterated.
        """
        return AsyncStream(Generation(self._loaded, prompt, options))

    @overload
    async def classify(
        self, prompt: Prompt, labels: type[T], **options: Unpack[ClassifyOptions]
    ) -> Classification[T]: ...
    @overload
    async def classify(
        self, prompt: Prompt, labels: TypeExpression[T], **options: Unpack[ClassifyOptions]
    ) -> Classification[T]: ...

    @overload
    async def classify(
        self, prompt: Prompt, labels: Iterable[T], **options: Unpack[ClassifyOptions]
    ) -> Classification[T]: ...

    @overload
    async def classify(
        self, prompt: Prompt, labels: object, **options: Unpack[ClassifyOptions]
    ) -> Classification[Any]: ...

    async def classify(
        self, prompt: Prompt, labels: object, **options: Unpack[ClassifyOptions]
    ) -> Classification[Any]:
        """Returns the label that the model is likeliest to reply with, and each probability.

        `labels` is a list of strings, a `Literal` or an `Enum`. They aren't added to the prompt, so
        name them in it.
        """
        with RequestRecord(self._loaded.totals, "classify", options) as record:
            scoring = classify(self._loaded, prompt, labels, options, record)
            return await arun(scoring, (prompt, labels), record)

    async def prefill(self, prompt: Prompt, **options: Unpack[PrefillOptions]) -> Snapshot:
        """Reads a prompt, and returns a snapshot that later requests can pass as `snapshot=`.

        Those requests skip the work for the beginning that they share with it. Messages are
        rendered without the header that opens the assistant's turn, so that more can follow.
        """
        request = await (pending := Prefill(self._loaded, prompt, options)).astart()
        return Snapshot._of(await suspend(request, request.poll_snapshot), pending.borrows)

    def resume(self, snapshot: Snapshot, **options: Unpack[ResumeOptions]) -> AsyncStream:
        """Continues the stream that `snapshot` was taken from, with the options that it had."""
        return AsyncStream(Resumption(self._loaded, snapshot, options))

    async def logits(self, tokens: Iterable[int]) -> NDArray[np.float32]:
        """Returns the next-token logits after each token, with shape `(tokens, vocab_size)`."""
        from ._work import pool

        prepared = await pool.run(lambda: self._prepare_logits(tokens), tokens, repeatable=False)
        request = self._loaded.core.submit(prepared, None)
        return (await suspend(request, request.poll_numbers)).reshape(-1, self.info.vocab_size)

    async def embed(self, texts: Texts, **options: Unpack[EmbedOptions]) -> NDArray[np.float32]:
        """Returns embeddings: a row for each of a list of texts, or one vector for one string."""
        with RequestRecord(self._loaded.totals, "embed", options) as record:
            return await arun(embedding.embed(self._loaded, texts, options), texts, record)

    async def rerank(
        self, query: str, documents: Iterable[str], **options: Unpack[RerankOptions]
    ) -> list[Ranked]:
        """Scores each of `documents` against `query` with a reranker, and lists the best first."""
        with RequestRecord(self._loaded.totals, "rerank", options) as record:
            ranking = rerank(self._loaded, query, documents, options)
            return await arun(ranking, (query, documents), record)

    async def perplexity(self, text: Prompt, **options: Unpack[PerplexityOptions]) -> float:
        """Returns the model's perplexity on a text of any length, which is read in windows."""
        return await arun(perplexity.perplexity(self._loaded, text, options), text)

    async def divergence(
        self, reference: Model | AsyncModel, text: Prompt, **options: Unpack[PerplexityOptions]
    ) -> Divergence:
        """Measures how far this model's predictions of a text are from those of `reference`."""
        return await arun(self._divergence(reference, text, options), text)

    async def aclose(self) -> None:
        """Fails the requests in progress and frees the weights, without blocking the event loop."""
        import asyncio

        await asyncio.to_thread(self.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
