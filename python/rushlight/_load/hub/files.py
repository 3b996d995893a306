"""Chooses one model's files among those of a repository."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal, TypeAlias

from ..._errors import ModelLoadError
from ..references import HubReference

Part: TypeAlias = Literal["model", "tokenizer", "adapter"]
"""What is wanted from a repository, which decides the files that are downloaded."""

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_SETTINGS = {
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
    "chat_template.jinja",
    "config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
}
# sentence-transformers saves each step after the transformer in a folder such as `2_Dense`.
_MODULE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)")
_ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]
_GGUF = re.compile(r"(?P<stem>.*?)(-\d{5}-of-(?P<parts>\d{5}))?\.gguf", re.IGNORECASE)
# Image encoders and importance matrices are no models. A model that was quantized with such a
# matrix may have the word in its name too, but then its quantization follows.
_NO_MODEL = re.compile(r"mmproj|(^|[-._/])imatrix(?!.*[-._](i?q\d|b?f\d\d))", re.IGNORECASE)
_DRAFT = re.compile(r"(^|[-._/])(draft|eagle3?|dflash)([-._/]|$)|(^|/)mtp[-._/]", re.IGNORECASE)
# Publishers put these before a quantization's name, for their own variants of it.
_VARIANT = re.compile(r"(?<=[-._])(UD|i1)-")
_USUAL_TAG = "Q4_K_M"


@dataclass(frozen=True, slots=True)
class Choice:
    """The files of one model."""

    settings: list[str]
    """The small files."""
    weights: list[str]
    """The large ones, but for any shards that an index names."""
    target: str
    """The file to open, or "" for the folder."""


@dataclass(frozen=True, slots=True)
class _GgufModel:
    stem: str
    files: list[str]


def choose(reference: HubReference, listing: Collection[str], part: Part) -> Choice:
    """Returns the files that `reference` means, or raises an error that lists the choices."""
    safetensors = [file for file in (WHOLE, INDEX) if file in listing][:1]
    old = _old_tokenizer(listing)
    model, tokenizer = safetensors and safetensors + old, old or ["tokenizer.json"]
    needed = {"model": model, "tokenizer": tokenizer, "adapter": _ADAPTER}[part]
    names_gguf = reference.tag or reference.file.lower().endswith(".gguf")
    if not names_gguf and "/" not in reference.file and needed and set(needed) <= set(listing):
        files = {*needed, *(_SETTINGS.intersection(listing) if part != "adapter" else ())}
        files.update(filter(_MODULE_FILE.fullmatch, listing if part == "model" else ()))
        return Choice(sorted(files - {WHOLE}), [WHOLE] * (WHOLE in files), "")
    if not (models := _gguf_models(listing)):
        advice = f"leave out :{reference.tag}" if reference.tag else "name the repository alone"
        fix = f"; {advice} and pass quantize=" if safetensors else " and no safetensors"
        raise ModelLoadError(f"{reference.repo} has no GGUF files{fix}")
    parts = _one_of(models, reference).files
    return Choice([], parts, parts[0])


def _old_tokenizer(listing: Collection[str]) -> list[str]:
    """Returns the files that stand in for `tokenizer.json`, if the repository lacks that one."""
    if "tokenizer.json" not in listing:
        for files in (["vocab.txt"], ["vocab.json", "merges.txt"]):
            if all(file in listing for file in files):
                return files + ["added_tokens.json"] * ("added_tokens.json" in listing)
    return []


def _gguf_models(listing: Collection[str]) -> list[_GgufModel]:
    """Groups the parts of split files. A model that is there in several cuts comes fewest first."""
    groups: dict[tuple[int, str], list[str]] = {}
    for file in sorted(listing):
        if (found := _GGUF.fullmatch(file)) and not _NO_MODEL.search(found["stem"]):
            groups.setdefault((int(found["parts"] or 1), found["stem"]), []).append(file)
    # One that lacks a part comes last. If it is all there is, opening it names the part.
    order = sorted(groups, key=lambda key: (len(groups[key]) != key[0], key))
    return [_GgufModel(stem, groups[parts, stem]) for parts, stem in order]


def _one_of(models: list[_GgufModel], reference: HubReference) -> _GgufModel:
    if path := reference.file:
        inside = [it for it in models if path in it.files or it.stem.startswith(path + "/")]
        if not (models := inside):
            raise ModelLoadError(f"{reference.repo} has no GGUF model at {path}")
    tag = reference.tag
    matches = _distinct(models, tag)
    if len(matches) > 1 and not tag:
        matches = _distinct(models, _USUAL_TAG) or matches
    if len(matches) == 1:
        return matches[0]
    count = "several GGUF files" if matches else "no GGUF file"
    stems = dict.fromkeys(sorted(it.stem for it in matches or models))
    raise ModelLoadError(
        f"{reference.repo} has {count}{f' for {tag}' if tag else ''}; after a colon, "
        f"give the ending of one of: {', '.join(stems)}"
    )


def _distinct(models: list[_GgufModel], tag: str) -> list[_GgufModel]:
    """Returns the models whose names end with `tag`, each once, and no draft unless all are."""
    ending = re.compile(rf"(^|[-._/]){re.escape(tag)}$" if tag else "", re.IGNORECASE)
    matches = [it for it in models if ending.search(it.stem)]
    matches = [it for it in matches if not _DRAFT.search(it.stem)] or matches
    by_name: dict[tuple[str, str], _GgufModel] = {}
    for model in sorted(matches, key=lambda it: bool(_VARIANT.search(it.stem))):
        path = PurePosixPath(_VARIANT.sub("", model.stem).lower())
        # A split copy often lies in a folder that is named after its quantization.
        folder = path.parent.name.removeprefix("ud-")
        is_copy = folder in ("split", "splits") or path.name.endswith(folder)
        by_name.setdefault(("" if is_copy else str(path.parent), path.name), model)
    return list(by_name.values())
