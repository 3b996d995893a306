"""Progress bars for a load, on stderr."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, NoReturn

from ._errors import RushlightError

if TYPE_CHECKING:
    from tqdm import tqdm


class Progress:
    """Shows a bar for each stage that the core reports, and can stop the load from outside."""

    def __init__(self, visible: bool | None) -> None:
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self.visible = on_terminal if visible is None else visible
        self.cancelled = False
        self._stage = ""
        self._bar: tqdm[NoReturn] | None = None

    def report(self, stage: str, done: int, total: int) -> None:
        if self.cancelled:
            raise RushlightError("the load was cancelled")
        if not self.visible:
            return
        if self._bar is None or stage != self._stage:
            from tqdm import tqdm

            self.close()
            self._stage = stage
            self._bar = tqdm(desc=stage, total=total, unit="B", unit_scale=True, leave=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
