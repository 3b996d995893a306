"""Downloads a model's files from the Hugging Face Hub, once their headers show that it can run."""

import glob
import json
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from tqdm.auto import tqdm

from ... import _core
from ..._errors import ModelLoadError
from ..._files import read_text
from ..._log import log
from ..references import HubReference
from .files import INDEX, Part, choose
from .headers import write_stand_in

# Windows would fill a stand-in's holes with zeros, as many as the model has bytes.
_HAS_SPARSE_FILES = sys.platform != "win32"
# How long a model that is cached waits for the hub to say whether it has a newer one.
_PATIENCE_SECONDS = 3


def download(reference: HubReference, *, part: Part, progress: bool) -> Path:
    """Fetches what `reference` needs, and returns its folder or its first GGUF file."""
    with _as_load_error(reference):
        model = _RemoteModel(reference, part, progress)
        if part == "model" and not model.is_cached():
            model.check()
        return model.download()


@contextmanager
def previewed(reference: HubReference, *, progress: bool) -> Iterator[Path]:
    """Yields the model if it has been downloaded, and else a stand-in that has no weights."""
    with tempfile.TemporaryDirectory() as folder:
        with _as_load_error(reference):
            model = _RemoteModel(reference, "model", progress)
            is_whole = model.is_cached() or not _HAS_SPARSE_FILES
            path = model.download() if is_whole else model.stand_in(Path(folder))
        yield path


@contextmanager
def _as_load_error(reference: HubReference) -> Iterator[None]:
    try:
        yield
    except ModelLoadError:
        raise
    # The client's errors have no common base: they come from it, its HTTP library and the disk.
    except Exception as error:
        name = reference.repo + f":{reference.tag}" * bool(reference.tag)
        raise ModelLoadError(
            f"{name} is not a local path, and can't be fetched from the Hugging Face Hub: {error}"
        ) from error


class _RemoteModel:
    """One model in a repository. Making it fetches its small files."""

    def __init__(self, reference: HubReference, part: Part, progress: bool) -> None:
        self._repo, self._revision, self._progress = reference.repo, reference.revision, progress
        listing, self._offline_copy = _list_files(reference, part)
        self._choice = choice = choose(reference, listing, part)
        self._weights = choice.weights
        self._folder = self._fetch(choice.settings) if choice.settings else None
        if self._folder and INDEX in choice.settings:
            self._weights = sorted(_shards(self._folder).intersection(listing))
        for file in self._weights:
            if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
                raise ModelLoadError(f"{self._repo} lists {file!r}, which is outside of it")

    def is_cached(self) -> bool:
        return self._offline_copy is not None or all(
            isinstance(hub.try_to_load_from_cache(self._repo, it, revision=self._revision), str)
            for it in self._weights
        )

    def download(self) -> Path:
        return self._fetch([*self._choice.settings, *self._weights]) / self._choice.target

    def check(self) -> None:
        """Raises if the model's settings or its tensors' headers show that it can't be run."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                if self._folder:
                    _core.check_config(self._folder)
                if not _HAS_SPARSE_FILES:
                    return
                found = _core.inspect(self.stand_in(Path(folder)))
                # The tokenizer isn't judged here, since the caller may bring another.
                if found["memory"] is None:
                    raise ModelLoadError(found["problem"])
            except ModelLoadError as error:
                cause = str(error).replace(folder, self._repo)
                message = f"{self._repo} can't be run, so its weights were not downloaded: {cause}"
                raise ModelLoadError(message) from None

    def stand_in(self, folder: Path) -> Path:
        def url_of(file: str) -> str:
            return hub.hf_hub_url(self._repo, file, revision=self._revision)

        if self._folder:
            for file in self._choice.settings:
                (folder / file).parent.mkdir(exist_ok=True)
                shutil.copyfile(self._folder / file, folder / file)
        write_stand_in(url_of, self._weights, folder)
        return folder / self._choice.target

    def _fetch(self, files: Iterable[str]) -> Path:
        is_hidden = not self._progress

        class Bar(tqdm):  # type: ignore[type-arg]
            def __init__(self, *args: Any, **options: Any) -> None:
                options.pop("name", None)
                super().__init__(*args, **{**options, "disable": is_hidden, "leave": False})

        patterns = [glob.escape(file) for file in files]
        return self._offline_copy or Path(
            hub.snapshot_download(
                self._repo, revision=self._revision, allow_patterns=patterns, tqdm_class=Bar
            )
        )


def _shards(folder: Path) -> set[str]:
    """Returns the files that a safetensors index names. They may have any names."""
    return set(json.loads(read_text(folder / INDEX))["weight_map"].values())


def _list_files(reference: HubReference, part: Part) -> tuple[list[str], Path | None]:
    """Lists a repository's files. If the hub fails, lists the cached copy and adds its folder."""
    folder = _cached_copy(reference)
    cached = [it.relative_to(folder).as_posix() for it in folder.rglob("*")] if folder else []
    is_whole = folder is not None and _has_model(reference, part, folder, cached)
    try:
        return _ask_for_files(reference, _PATIENCE_SECONDS if is_whole else None), None
    except (errors.HFValidationError, errors.RevisionNotFoundError):
        raise
    except Exception as error:
        if folder is None:
            raise
        if not isinstance(error, errors.OfflineModeIsEnabled):
            cause = f"because the hub failed: {error}"
            log("warning", f"using the cached copy of {reference.repo}, {cause}")
        return cached, folder


def _ask_for_files(reference: HubReference, seconds: float | None) -> list[str]:
    """Asks the hub. With `seconds`, it tries only once, and the limit holds for DNS too."""
    if seconds is None:
        return hub.list_repo_files(reference.repo, revision=reference.revision)
    answer: Future[list[str]] = Future()

    def run() -> None:
        try:
            info = hub.model_info(reference.repo, revision=reference.revision, timeout=seconds)
            answer.set_result([file.rfilename for file in info.siblings or ()])
        except Exception as error:
            answer.set_exception(error)

    # An executor's thread would keep the process from exiting.
    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(seconds)
    if not answer.done():
        raise TimeoutError(f"it gave no answer in {seconds} seconds")
    return answer.result()


def _cached_copy(reference: HubReference) -> Path | None:
    try:
        # With no pattern that matches, a copy counts as whole whichever files it has.
        found = hub.snapshot_download(
            reference.repo, revision=reference.revision, local_files_only=True, allow_patterns=[]
        )
    except errors.LocalEntryNotFoundError:
        return None
    return Path(found)


def _has_model(reference: HubReference, part: Part, folder: Path, files: list[str]) -> bool:
    """Whether a cached copy has all the weights that `reference` means."""
    try:
        choice = choose(reference, files, part)
    except ModelLoadError:
        return False
    return INDEX not in choice.settings or _shards(folder) <= set(files)
