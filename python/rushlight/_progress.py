"""Progress bars for long work, on stderr."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeVar

from ._errors import RushlightError

if TYPE_CHECKING:
    from tqdm import tqdm

T = TypeVar("T")


class Progress:
    """Shows a bar for each stage that is reported, and can stop the work from outside."""

    def __init__(self, visible: bool | None, unit: str = "B") -> None:
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self.visible = on_terminal if visible is None else visible
        self._cancelled, self._stage, self._unit = False, "", unit
        self._bar: tqdm[NoReturn] | None = None

    def report(self, stage: str, done: int, total: int) -> None:
        """Updates the bar. Raises once cancelled, which is how work in Rust is stopped."""
        if self._cancelled:
            raise RushlightError("the work was cancelled")
        if not self.visible:
            return
        if self._bar is None or stage != self._stage:
            from tqdm import tqdm

            self.close()
            self._stage = stage
            # Rows are counted exactly, and a total of 0 is one that isn't known.
            scaled = self._unit != "row"
            self._bar = tqdm(
                desc=stage, total=total or None, unit=self._unit, unit_scale=scaled, leave=False
            )
        self._bar.update(done - self._bar.n)

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Runs `work` on a thread. If the task is cancelled, the work ends at its next `report`."""
        import asyncio  # It takes a while to import, and blocking calls never need it.

        try:
            return await asyncio.to_thread(work)
        except asyncio.CancelledError:
            self._cancelled = True
            raise

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
