"""The model behind an app, with its snapshots and its limits."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from itertools import takewhile
from operator import eq
from pathlib import Path

from .. import AsyncModel, LoadOptions, Model, RushlightError, Snapshot, _checks
from .._results import restore_fields
from .._work import pool
from ._errors import HttpError
from ._load_options import options_for
from ._metrics import Metrics

_log = logging.getLogger("rushlight")

# Prompts whose logprobs are computed at once. Each holds megabytes of logits.
_MOST_SCORING = 4

Source = Model | AsyncModel | str | os.PathLike[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """The server's limits on one request, and on all requests together. Pass it to `create_app`."""

    body_bytes: int = 4 << 20
    """The most bytes in a request's body."""
    grammar_bytes: int = 256 << 10
    """The most bytes in a request's grammar, schema and tools together."""
    choices: int = 16
    """The most choices in a request: `n` times the number of prompts."""
    requests: int = 512
    """The most requests in progress, those that are still being read or tokenized included."""
    seconds: float = 3600
    """The most seconds that a generation may take, queueing included."""
    body_memory: int = 128 << 20
    """The most bytes for the large bodies of all requests in progress, as Python holds them."""
    store_bytes: int = 64 << 20
    """The most bytes of recent responses that are kept for `previous_response_id`."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            if not _checks.number(name, getattr(self, name)) > 0:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be above 0")


setattr(Limits, "__setstate__", restore_fields)  # noqa: B010


class Service:
    """Owns an app's model, snapshots and metrics, from start-up to shutdown."""

    def __init__(
        self,
        source: Source,
        name: str | None,
        snapshots: Iterable[Snapshot | str | os.PathLike[str]],
        options: LoadOptions,
        *,
        shares_options: bool = False,
    ) -> None:
        if isinstance(snapshots, str):
            raise TypeError("snapshots must be a list, not a string")
        if isinstance(source, Model | AsyncModel):
            _checks.known_options(options, ["api_key", "name", "snapshots", "limits"])
            self.name = name or source.info.architecture
        else:
            _checks.known_options(options, LoadOptions.__annotations__)
            self.name = name or name_of(source)
        self._source, self._options, self._named = source, options, list(snapshots)
        self._shares_options = shares_options
        self.metrics = Metrics()
        self.scoring_slots = asyncio.Semaphore(_MOST_SCORING)
        self._loading: asyncio.Task[AsyncModel] | None = None
        self._snapshots: list[tuple[Snapshot, list[int]]] = []

    @property
    def is_loading(self) -> bool:
        return self._loading is not None and not self._loading.done()

    async def start(self) -> AsyncModel:
        """Loads the model, once. A caller that is cancelled leaves the load going."""
        self._loading = self._loading or asyncio.create_task(self._load())
        return (
            self._loading.result() if self._loading.done() else await asyncio.shield(self._loading)
        )

    async def model(self) -> AsyncModel:
        """Returns the model. A mounted app gets no lifespan, so the first request may load it."""
        try:
            return await self.start()
        except (RushlightError, ValueError, TypeError, OSError) as error:
            _log.error("the model can't be loaded: %s", error)
            self._loading = None
            raise HttpError(503, "the model can't be loaded; the log has the cause") from None

    async def stop(self) -> None:
        """Closes the model, unless the app was given one that was already loaded."""
        loading, self._loading = self._loading, None
        # Cancelling succeeds only if the load is still going.
        if loading is None or loading.cancel() or loading.exception():
            return
        if not isinstance(self._source, Model | AsyncModel):
            await loading.result().aclose()

    async def _load(self) -> AsyncModel:
        snapshots = [
            it if isinstance(it, Snapshot) else await asyncio.to_thread(Snapshot.load, it)
            for it in self._named
        ]
        if isinstance(self._source, Model | AsyncModel):
            model = AsyncModel(self._source._loaded)
        else:
            options = self._options
            if self._shares_options:
                options = await asyncio.to_thread(options_for, self._source, options)
            model = await AsyncModel.load(self._source, **options)
        self._snapshots = [(snapshot, snapshot.tokens) for snapshot in snapshots]
        await asyncio.to_thread(check_snapshots, Model(model._loaded), snapshots)
        return model

    async def snapshot_for(
        self, tokenize: Callable[[], list[int]], inputs: object
    ) -> Snapshot | None:
        """Returns the snapshot that shares the longest prefix with a prompt, if there are any.

        `inputs` is what `tokenize` reads.
        """

        def best() -> Snapshot:
            prompt = tokenize()
            return max(self._snapshots, key=lambda entry: _common(entry[1], prompt))[0]

        if len(self._snapshots) > 1:
            return await pool.run(best, inputs)
        return self._snapshots[0][0] if self._snapshots else None


def _common(first: list[int], second: list[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def check_snapshots(model: Model, snapshots: Iterable[Snapshot]) -> None:
    """Raises if a snapshot is another model's, so that start-up fails and not every request."""
    for snapshot in snapshots:
        model.prefill(snapshot.tokens[:1], snapshot=snapshot)


def name_of(source: str | os.PathLike[str]) -> str:
    """Returns the name under which a source is served by default."""
    return Path(source).name.removesuffix(".gguf") or "model"
