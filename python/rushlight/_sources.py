"""Tells a local path from a hub id."""

import os
import sys
from pathlib import Path, PureWindowsPath


def locate(
    source: str | os.PathLike[str],
    revision: str | None = None,
    *,
    weights: bool = True,
    progress: bool = False,
) -> Path:
    """The file or folder that `source` means, downloaded first if it is on the hub."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (`Path.expanduser` can raise)
    if not os.fspath(source):
        raise ValueError("the source is empty; give a file, a folder or a hub id")
    if isinstance(source, str) and not _is_local(source):
        from ._hub import download  # huggingface_hub takes a while to import.

        return download(source, revision, weights=weights, progress=progress)
    if revision is not None:
        raise ValueError(f"revision is for hub ids, but {path} is a local path")
    return path


def _is_local(source: str) -> bool:
    named_like_a_path = source.startswith((".", "/", "~")) or source.lower().endswith(".gguf")
    if sys.platform == "win32" and ("\\" in source or PureWindowsPath(source).drive):
        return True
    return named_like_a_path or os.path.exists(source)  # noqa: PTH110 (`Path.exists` can raise)
