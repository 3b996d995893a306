"""Texts to vectors, as the model's sentence-transformers files say."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from .. import _checks
from .._errors import ContextLengthError, ModelLoadError
from .._load.loader import LoadedModel
from .._work.job import checkpoint, native_checkpoint
from .pooling import Deadline, Input, PoolingSpec, check_mode, naming, pooled
from .prompts import fitting_ids
from .waiting import Procedure

if TYPE_CHECKING:
    from .waiting import Numbers

Texts: TypeAlias = str | Iterable[str | Sequence[int]]
"""Texts or lists of token ids, or one text."""

# The most texts from an iterable that has no length, and so may have no end.
_MOST_ITERATED_TEXTS = 2**20


class EmbedOptions(TypedDict, total=False):
    """The keyword arguments of `Model.embed`."""

    prompt_name: str | None
    """The name of one of the model's own prompts, such as `"query"`, to put before each text."""
    prompt: str | None
    """A prefix for each text, in place of any prompt that the model has by default."""
    truncate: bool
    """Whether to cut a text that is too long for the model, instead of raising."""
    pooling: Literal["mean", "last", "cls", "max", "mean_sqrt_len_tokens", "weightedmean"] | None
    """How hidden states are pooled: by default as the model was trained, or else the mean. A
    decoder has only the first three modes."""
    dimensions: int | None
    """How many values of each vector to keep, for models that were trained to allow that."""
    normalize: bool | None
    """Whether each vector has a length of 1. By default it has, unless the model is an encoder
    whose `modules.json` doesn't normalize."""
    timeout: float | None
    """The limit in seconds for all the texts, queueing included."""
    request_id: str | None
    """The call's id in its log record and its span. By default, a random one."""


@dataclass(frozen=True, slots=True)
class Tokenized:
    """The texts of a call, ready for the engine."""

    inputs: list[Input]
    spec: PoolingSpec


def tokenize(model: LoadedModel, texts: Texts, options: EmbedOptions) -> Tokenized:
    """Applies the prompt and the limit on length, so that nothing fails once work has begun."""
    prompt = _prompt(model, options)
    spec = _pooling_spec(model, options.get("pooling"), prompt)
    return Tokenized(_inputs(model, texts, prompt, spec.skipped, options), spec)


def embed(
    model: LoadedModel, texts: Texts | Tokenized, options: EmbedOptions
) -> Procedure[Numbers]:
    import numpy as np

    _checks.known_options(options, EmbedOptions.__annotations__)
    deadline, settings = Deadline(options.get("timeout")), model.core.sentence_settings()
    tokenized = texts if isinstance(texts, Tokenized) else tokenize(model, texts, options)
    inputs, spec = tokenized.inputs, tokenized.spec
    whole, dimensions = spec.width(model), options.get("dimensions")
    width = min(whole, settings.dimensions or whole)
    if dimensions is not None:
        width = _checks.integer("dimensions", dimensions, 1, whole)
    normalized = width
    if (normalize := options.get("normalize")) is None:
        normalize = settings.normalize is not False or not model.info.is_encoder
        # sentence-transformers cuts to its `truncate_dim` only after normalizing.
        normalized = whole if dimensions is None else width
    _checks.instance("normalize", normalize, bool)

    vectors, filled = np.empty((len(inputs), width), np.float32), 0

    def take(rows: Numbers) -> None:
        nonlocal filled
        out = vectors[filled : filled + len(rows)]
        out[:], filled = rows[:, :width], filled + len(rows)
        if normalize:
            squares = np.square(rows[:, :normalized], dtype=np.float64)
            lengths = np.sqrt(squares.sum(axis=1, keepdims=True))
            np.divide(out, lengths, out=out, where=lengths > 0, casting="same_kind")

    yield from pooled(model, inputs, spec, deadline, take)
    return vectors[0] if isinstance(texts, str) else vectors


def numbered(name: str, items: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """Enumerates the texts of a call, which can be cancelled at each, up to a limit if endless."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list, not {type(items).__name__}")
    for index, item in enumerate(items):
        checkpoint()
        if index == _MOST_ITERATED_TEXTS and not isinstance(items, Sized):
            raise ValueError(
                f"the {name} go beyond the limit of {_MOST_ITERATED_TEXTS} for an iterable without "
                "a length; pass a list"
            )
        yield index, item


def lowered(text: str) -> str:
    """Lowers each character by itself, as tokenizers do. `str.lower` has a final sigma."""
    return text.replace("\N{GREEK CAPITAL LETTER SIGMA}", "\N{GREEK SMALL LETTER SIGMA}").lower()


def _prompt(model: LoadedModel, options: EmbedOptions) -> str:
    settings, name = model.core.sentence_settings(), options.get("prompt_name")
    if (prompt := options.get("prompt")) is not None:
        if name is not None:
            raise ValueError("give either prompt or prompt_name, not both")
        return _checks.instance("prompt", prompt, str)
    if name is None:
        return settings.default_prompt or ""
    # As in sentence-transformers, these two are always there, so that code suits any model.
    prompts = {"query": "", "document": "", **settings.prompts}
    if _checks.instance("prompt_name", name, str) not in prompts:
        raise ValueError(
            f"prompt_name is {_checks.shown(name)}, but this model has: {', '.join(prompts)}"
        )
    return prompts[name]


def _pooling_spec(model: LoadedModel, pooling: str | None, prompt: str) -> PoolingSpec:
    if not pooling and (problem := model.core.sentence_settings().problem):
        raise ModelLoadError(f"{problem}; give pooling= to embed without those files")
    whose = "pooling" if pooling else "the model's own pooling"
    pooling = check_mode(model, pooling or model.info.pooling, whose)
    if not prompt or model.core.sentence_settings().include_prompt:
        return PoolingSpec(pooling)
    with naming("the prompt"):
        tokens = _TextEncoder(model, truncate=False).encode(prompt)
    is_closed = model.info.is_encoder or model.tokenizer._core.closing() is not None
    return PoolingSpec(pooling, skipped=len(tokens) - is_closed)


def _inputs(
    model: LoadedModel, texts: Texts, prompt: str, skipped: int, options: EmbedOptions
) -> list[Input]:
    """Returns each text's ids. A text that is given as ids gets no prompt or special tokens."""
    truncate = _checks.instance("truncate", options.get("truncate", False), bool)
    encoder, inputs = _TextEncoder(model, truncate=truncate), []
    needs_prompt = prompt and (skipped or options.get("prompt") or options.get("prompt_name"))
    for index, text in numbered("texts", [texts] if isinstance(texts, str) else texts):
        with naming(f"text {index}"):
            if isinstance(text, str):
                tokens = encoder.encode(prompt + text)
            elif isinstance(text, bytes | Mapping) or not isinstance(text, Iterable):
                kind = type(text).__name__
                raise TypeError(f"text {index} must be a string or token ids, not {kind}")
            elif needs_prompt:
                raise ValueError(
                    f"text {index} is token ids, which can't take a prompt; pass prompt=''"
                )
            else:
                tokens = fitting_ids(model, islice(text, encoder.limit) if truncate else text)
        if len(tokens) <= skipped:
            raise ValueError(f"text {index} is empty, so there is nothing to embed")
        inputs.append((tokens, len(tokens)))
    return inputs


class _TextEncoder:
    """Tokenizes a text, with the special tokens that the model wants around it."""

    def __init__(self, model: LoadedModel, *, truncate: bool) -> None:
        self._model, self._truncate = model, truncate
        settings, self.limit = model.core.sentence_settings(), model.info.context_length
        self._lowercase = settings.lowercase
        # An encoder's context is its own maximum length already, unless the load has changed it.
        if truncate and not model.info.is_encoder:
            self.limit = min(self.limit, settings.max_length or self.limit)

    def encode(self, text: str) -> list[int]:
        model, text = self._model, lowered(text) if self._lowercase else text
        if not model.info.is_encoder:
            tokenizer = model.tokenizer._for_context(self.limit)
            closing = [] if (last := tokenizer._core.closing()) is None else [last]
            try:
                tokens = fitting_ids(model, tokenizer.encode(text, add_bos=True) + closing)
                if len(tokens) <= self.limit:
                    return tokens
            except ContextLengthError:
                if not self._truncate:
                    raise
        return model.tokenizer._core.encode_input(
            _checks.well_formed(text), None, self.limit, self._truncate, native_checkpoint()
        )[0]
