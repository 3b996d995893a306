"""Constrained extraction over a data set."""

import os
from typing import Any, Unpack

import pyarrow as pa
from ray.data import ActorPoolStrategy, Dataset

from .. import GenerateOptions, Grammar, LoadOptions, Model, RushlightError, Stream, _checks
from .._generate.options import resolve_options


def extract(
    dataset: Dataset,
    source: str | os.PathLike[str],
    *,
    response_format: object,
    instructions: str = "Extract the facts as JSON.",
    column: str = "text",
    output: str = "extracted",
    workers: int = 1,
    load_options: LoadOptions | None = None,
    **options: Unpack[GenerateOptions],
) -> Dataset:
    """Adds the column `output`, with JSON text that is valid under `response_format`.

    A row that fails, because it is too long or its answer is cut short, has a null there and the
    cause in `output + "_error"`. Sampling is greedy unless `options` say otherwise.
    """
    given: dict[str, Any] = {
        "temperature": 0,
        "seed": 0,
        **options,
        "response_format": response_format,
    }
    schema = resolve_options(given, {})["response_format"]
    given["response_format"] = (
        schema if isinstance(schema, Grammar) else Grammar.json_schema(schema)
    )
    loading: LoadOptions = {**(load_options or {}), "max_queue": None}
    loading["threads"] = threads = loading.get("threads") or 1
    return dataset.map_batches(
        _Extractor,  # type: ignore[arg-type]
        fn_constructor_args=(os.fspath(source), loading),
        fn_args=(instructions, (column, output), given),
        batch_format="pyarrow",
        batch_size=64,
        compute=ActorPoolStrategy(size=_checks.integer("workers", workers, low=1)),
        num_cpus=threads,
    )


class _Extractor:
    def __init__(self, source: str, options: LoadOptions) -> None:
        self._model = Model.load(source, **options)

    def __call__(
        self, batch: Any, instructions: str, columns: tuple[str, str], options: dict[str, Any]
    ) -> Any:
        column, output = columns
        if column not in batch.column_names:
            raise ValueError(f"there is no column {column!r}, only {', '.join(batch.column_names)}")
        if taken := {output, f"{output}_error"}.intersection(batch.column_names):
            raise ValueError(f"the column {taken.pop()!r} exists already; name another as output=")

        def start(text: object) -> Stream | Exception:
            try:
                # The instructions come first, so that every row finds them in the prefix cache.
                content = f"{instructions}\n\n{_checks.instance(column, text, str)}"
                return self._model.stream([{"role": "user", "content": content}], **options).start()
            except (RushlightError, TypeError) as error:
                return error

        outcomes = [_outcome(stream) for stream in list(map(start, batch[column].to_pylist()))]
        for side, name in enumerate((output, f"{output}_error")):
            batch = batch.append_column(name, pa.array([it[side] for it in outcomes], pa.string()))
        return batch


def _outcome(stream: Stream | Exception) -> tuple[str | None, str | None]:
    """Waits for a row's stream, and returns its text or its error message. The other is `None`."""
    if isinstance(stream, Exception):
        return None, str(stream)
    try:
        reply = stream.result()
        _ = reply.parsed
    except (RushlightError, TimeoutError) as error:
        return None, str(error)
    return reply.text, None
