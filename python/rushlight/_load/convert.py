"""Writes a model as a GGUF file."""

from contextlib import closing
from typing import TypedDict, Unpack

from .. import _checks, _core
from .._errors import ModelLoadError
from .._progress import Progress
from .._types import Quantization
from . import sources, system
from .sources import Source


class ConvertOptions(TypedDict, total=False):
    """The keyword arguments of `convert`."""

    quantize: Quantization | None
    """The format of the weights: `"f16"` by default, `"q8_0"`, `"q4_k_m"` and so on."""
    tokenizer: Source | None
    """A `tokenizer.bin`, a `tokenizer.json` or another model, to use instead of the model's own."""
    revision: str | None
    """A branch, tag or commit of a hub repository."""
    threads: int | None
    """Threads that quantize: by default, as many as this process may use."""
    progress: bool | None
    """Whether to show progress bars: by default, only on a terminal."""


def convert(source: Source, target: Source, **options: Unpack[ConvertOptions]) -> dict[str, int]:
    """Writes a model as one GGUF file, and returns the number of bytes in each weight format.

    `source` is anything that `Model.load` takes. The write is atomic: `target` ends up either as it
    was, or as the whole new file.
    """
    return _convert(source, target, options, Progress(options.get("progress")))


async def aconvert(
    source: Source, target: Source, **options: Unpack[ConvertOptions]
) -> dict[str, int]:
    """Writes a model as one GGUF file, as `convert` does, without blocking the event loop.

    If it is cancelled, `target` stays as it was.
    """
    progress = Progress(options.get("progress"))
    return await progress.in_thread(lambda: _convert(source, target, options, progress))


def _convert(
    source: Source, target: Source, options: ConvertOptions, progress: Progress
) -> dict[str, int]:
    _checks.known_options(options, ConvertOptions.__annotations__)
    recipe = _checks.instance("quantize", options.get("quantize") or "f16", str)
    threads = _checks.integer(
        "threads", options.get("threads") or system.default_threads(), 1, 1024
    )
    out = sources.expanded(target)
    # Before a download that may take an hour.
    if not out.parent.is_dir():
        raise ModelLoadError(f"can't write {out}: its folder doesn't exist")
    tokenizer = sources.locate_tokenizer(options.get("tokenizer"))
    path = sources.locate(source, options.get("revision"), progress=progress.visible)
    with closing(progress):
        return _core.convert(path, out, recipe, tokenizer, threads, progress.report)
