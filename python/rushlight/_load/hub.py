"""Chooses and downloads a model's files from the Hugging Face Hub."""

import glob
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypeAlias

import huggingface_hub as hub
from huggingface_hub import errors
from tqdm.auto import tqdm

from .._errors import ModelLoadError
from .._files import read_text
from .._log import log

Part: TypeAlias = Literal["model", "tokenizer", "adapter"]
"""What is wanted from a repository, which decides the files that are downloaded."""

_SETTINGS = {
    "1_Pooling/config.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
}
_ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_GGUF_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)


def download(source: str, revision: str | None, *, part: Part, progress: bool) -> Path:
    """Fetches what `repo` or `repo:tag` needs, and returns its folder or first GGUF file."""
    repo, _, tag = source.partition(":")

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **{**options, "disable": not progress, "leave": False})

    def fetch(files: Iterable[str]) -> Path:
        patterns = [glob.escape(file) for file in files]
        return Path(
            hub.snapshot_download(repo, revision=revision, allow_patterns=patterns, tqdm_class=Bar)
        )

    try:
        listing, cached = _list_files(repo, revision)
        files, target = _choose(repo, listing, tag, part)
        folder = cached or fetch(files)
        if _INDEX in files and not cached:
            # Shards may have any names.
            shards = json.loads(read_text(folder / _INDEX))["weight_map"].values()
            folder = fetch({*files, *shards})
    except ModelLoadError:
        raise
    # The client's errors have no common base: they come from it, its HTTP library and the disk.
    except Exception as error:
        raise ModelLoadError(
            f"{source} is not a local path, and can't be fetched from the Hugging Face Hub: {error}"
        ) from error
    return folder / target


def _list_files(repo: str, revision: str | None) -> tuple[list[str], Path | None]:
    """Lists a repository's files. If the hub fails, lists the cached copy and adds its folder."""
    try:
        return hub.list_repo_files(repo, revision=revision), None
    except (errors.HFValidationError, errors.RevisionNotFoundError):
        raise
    except Exception as error:
        try:
            # With no pattern that matches, a copy counts as whole whichever files it has.
            found = hub.snapshot_download(
                repo, revision=revision, local_files_only=True, allow_patterns=[]
            )
        except errors.LocalEntryNotFoundError:
            raise error from None
        if not isinstance(error, errors.OfflineModeIsEnabled):
            log("warning", f"using the cached copy of {repo}, because the hub failed: {error}")
        folder = Path(found)
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*")], folder


def _choose(repo: str, listing: list[str], tag: str, part: Part) -> tuple[list[str], str]:
    """Returns the files to download, less any shards, and the one to open ("" for the folder)."""
    safetensors = [file for file in (_WHOLE, _INDEX) if file in listing][:1]
    needed = {"model": safetensors, "tokenizer": ["tokenizer.json"], "adapter": _ADAPTER}[part]
    if not tag and needed and set(needed) <= set(listing):
        return sorted(
            {*needed, *(_SETTINGS.intersection(listing) if part != "adapter" else ())}
        ), ""

    # The parts of a split file are one model. An mmproj file is an image encoder.
    models: dict[str, list[str]] = {}
    for file in sorted(listing):
        if _GGUF_ENDING.search(file) and "mmproj" not in file.lower():
            models.setdefault(_GGUF_ENDING.sub("", file), []).append(file)
    ending = re.compile(rf"(^|[-._/]){re.escape(tag)}$" if tag else "", re.IGNORECASE)
    matches = [name for name in models if ending.search(name)]
    if len(matches) == 1:
        return models[matches[0]], models[matches[0]][0]
    if not models:
        fix = f"; leave out :{tag} and pass quantize=" if safetensors else " and no safetensors"
        raise ModelLoadError(f"{repo} has no GGUF files{fix}")
    count = "several GGUF files" if matches else "no GGUF file"
    raise ModelLoadError(
        f"{repo} has {count}{f' for {tag}' if tag else ''}; after a colon, "
        f"give the ending of one of: {', '.join(matches or models)}"
    )
