"""Token masks for any engine: a `Vocabulary`, and the `Matcher` that follows a generation."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from .. import _checks, _core
from .._errors import ModelLoadError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Vocabulary:
    """The bytes of each of a model's tokens, which `Grammar.matcher` needs.

    Make one for each model and keep it, because it caches work that grammars have in common. It is
    safe to share between threads.
    """

    __slots__ = ("_core",)

    def __init__(
        self, tokens: Iterable[bytes], *, eos: int | Iterable[int], special: Iterable[int] = ()
    ) -> None:
        """Takes each token's bytes. `eos` tokens end a text; `special` ones never match as text."""
        pieces = [_checks.instance("each token", token, bytes) for token in tokens]
        ends = _checks.token_ids(_listed(eos), len(pieces))
        self._core = _core.Vocabulary(pieces, ends, _checks.token_ids(special, len(pieces)))

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, *, eos: int | Iterable[int] | None = None) -> Self:
        """Reads the tokens of a tokenizer from transformers, `tokenizers` or Rushlight.

        By default the end tokens are the tokenizer's own, and the usual ends of a turn.
        """
        if isinstance(own := getattr(tokenizer, "_core", None), _core.Tokenizer):
            found = cls._of(own.vocabulary())
        else:
            backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
            if not hasattr(backend, "to_str"):
                raise TypeError(
                    f"expected a tokenizer with a tokenizer.json, not {type(tokenizer).__name__}"
                )
            named = _listed(getattr(tokenizer, "eos_token_id", None))
            try:
                found = cls._of(_core.Vocabulary.from_json(backend.to_str(), named))
            except ModelLoadError as error:
                raise ValueError(f"can't tell this tokenizer's bytes: {error}") from None
        if eos is not None:
            return cls(found._pieces(), eos=eos, special=found._core.special())
        if not found.eos:
            raise ValueError("this tokenizer names no end token; give one with eos=")
        return found

    @classmethod
    def from_gguf(cls, path: str | os.PathLike[str]) -> Self:
        """Reads the tokens in a GGUF file's metadata. The weights aren't read."""
        return cls._of(_core.Tokenizer(Path(path)).vocabulary())

    @classmethod
    def _of(cls, core: _core.Vocabulary) -> Self:
        vocabulary = cls.__new__(cls)
        vocabulary._core = core
        return vocabulary

    @property
    def eos(self) -> list[int]:
        """The ids of the tokens that end a text."""
        return self._core.ends()

    def new_mask(self) -> NDArray[np.int32]:
        """Returns an array of the right size for `Matcher.fill_mask`."""
        import numpy as np

        return np.zeros((len(self) + 31) // 32, np.int32)

    def __len__(self) -> int:
        return self._core.size()

    def __getitem__(self, token: int) -> bytes:
        """A token's bytes, or a special token's spelling."""
        spelling = self._core.spelling(token) if 0 <= token < len(self) else None
        if spelling is None:
            raise IndexError(f"token id {token} is out of range for a vocabulary of {len(self)}")
        return spelling

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,} tokens, eos={self.eos}>"

    def _pieces(self) -> list[bytes]:
        return [self[token] for token in range(len(self))]


def _listed(ids: int | Iterable[int] | None) -> list[int]:
    return [] if ids is None else list(ids) if isinstance(ids, Iterable) else [ids]


class Matcher:
    """Follows one generation through a grammar, token by token. Get one from `Grammar.matcher`.

    The text accepted so far can always be completed. Only one thread may use a matcher at a time.
    """

    __slots__ = ("_core", "_size")

    def __init__(self, core: _core.Matcher, size: int) -> None:
        self._core = core
        self._size = size

    @property
    def is_complete(self) -> bool:
        """Whether the text so far matches the grammar, so that the generation may end here."""
        return self._core.is_complete()

    def fill_mask(self, words: NDArray[np.int32]) -> None:
        """Fills an int32 array with the tokens that may come next.

        Token `t` is bit `t % 32` of element `t // 32`. All other bits are cleared, so the array may
        be longer than the vocabulary needs.
        """
        try:
            self._core.fill_mask(words)
        except TypeError:
            self._core.fill_mask(_as_words(words))

    def accept(self, token: int) -> bool:
        """Appends `token` to the text if the grammar allows it, and returns whether it did."""
        if type(token) is not int or not 0 <= token < self._size:
            (token,) = _checks.token_ids([token], self._size)
        return self._core.accept(token)

    def rollback(self, tokens: int = 1) -> None:
        """Takes back the last tokens that were accepted."""
        self._core.rollback(_checks.integer("tokens", tokens, high=self._core.accepted()))

    def copy(self) -> Matcher:
        """Returns an independent matcher in the same state."""
        return Matcher(self._core.copy(), self._size)

    __copy__ = copy


def _as_words(words: Any) -> NDArray[np.int32]:
    """A view of any writable buffer of 32-bit integers."""
    import numpy as np

    try:
        view = np.asarray(memoryview(words))
    except TypeError:
        raise TypeError(f"the mask must be an int32 array, not {type(words).__name__}") from None
    if view.dtype not in (np.int32, np.uint32):
        raise TypeError(f"the mask must be an array of int32, not of {view.dtype}")
    if view.ndim != 1 or not view.flags.writeable or not view.flags.aligned:
        raise ValueError("the mask must be a writable, aligned array with one dimension")
    return view.view(np.int32)
