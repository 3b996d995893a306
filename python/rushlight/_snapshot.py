"""`Snapshot`: tokens with their KV cache, for other requests, workers and restarts."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from . import _checks
from ._core import Snapshot as _Core

if TYPE_CHECKING:
    from typing_extensions import Buffer


class Snapshot:
    """The tokens and KV cache of a prompt, or of a stream so far.

    Get one from `Model.prefill` or `Stream.snapshot`. It is immutable, and safe to share between
    threads. Its I/O blocks, with the GIL released.
    """

    __slots__ = ("_borrows", "_core")

    _core: _Core
    _borrows: bool
    """Whether some of its pages may lie in a caller's buffer."""

    def __init__(self, *arguments: object, **options: object) -> None:
        raise TypeError("use Model.prefill, Stream.snapshot, Snapshot.load or Snapshot.from_buffer")

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, verify: bool = True) -> Self:
        """Opens a snapshot's file, which is mapped and used in place.

        The file must not be changed in place while the snapshot is in use. `verify=False` skips the
        checksums of its KV cache.
        """
        return cls._of(_Core.load(Path(path), _checks.instance("verify", verify, bool)))

    @classmethod
    def from_buffer(cls, buffer: Buffer, *, verify: bool = True) -> Self:
        """Uses a snapshot in bytes, a mapping or shared memory, without copying it.

        The buffer must not change while the snapshot is in use.
        """
        return cls._of(_Core.from_buffer(buffer, _checks.instance("verify", verify, bool)), True)

    @classmethod
    def _of(cls, core: _Core, borrows: bool = False) -> Self:
        snapshot = cls.__new__(cls)
        snapshot._core, snapshot._borrows = core, borrows
        return snapshot

    @property
    def tokens(self) -> list[int]:
        """The prompt's token ids, followed by any that were generated."""
        return self._core.tokens()

    @property
    def nbytes(self) -> int:
        """The snapshot's size as a file, in bytes."""
        return self._core.size()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the snapshot atomically: `path` ends up as the old file or the whole new one."""
        self._core.save(Path(path))

    def to_bytes(self) -> bytes:
        """Returns the bytes that `save` would write."""
        return self._core.to_bytes()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_buffer, (self.to_bytes(),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self.tokens):,} tokens, {self.nbytes:,} bytes>"
