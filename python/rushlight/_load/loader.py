"""Checks the options of a load, and carries it out."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from .. import _checks, _core
from .._chat.syntax import Syntax
from .._errors import DeviceError
from .._grammar import Grammar
from .._log import log
from .._monitor.totals import RequestTotals
from .._progress import Progress
from .._results import CacheGroup, ModelInfo
from .._types import Device, Quantization
from . import devices, disk_cache, sources, system, topology
from .sources import Source
from .tokenizer import Tokenizer
from .topology import Numa

MAX_CONCURRENCY, MAX_QUEUE = 16, 256

Adapter: TypeAlias = Source | tuple[Source, float]


class LoadOptions(TypedDict, total=False):
    """The keyword arguments of `Model.load` and `AsyncModel.load`."""

    revision: str | None
    """A branch, tag or commit of a hub repository."""
    quantize: Quantization | None
    """The format to convert the weights to, such as `"q8_0"` or `"q4_k_m"`. The result is cached on
    disk. By default, the weights keep the format of their files."""
    lora: Adapter | Sequence[Adapter] | None
    """LoRA adapters: a PEFT folder, GGUF file or hub id, alone or with its scale; or a list."""
    lora_scale: float | None
    """A factor on the scale of every LoRA adapter."""
    tokenizer: Source | None
    """A `tokenizer.bin`, a `tokenizer.json` or another model, to use instead of the model's own."""
    rope_freq_base: float | None
    """The base of RoPE's frequencies, to use instead of the model's own."""
    rope_freq_scale: float | None
    """A factor on positions, to use instead of the model's own. 0.5 doubles the context."""
    context_length: int | None
    """The most tokens in a prompt and its reply together: by default the model's, up to 32,768."""
    device: Device
    """The device: `"cpu"` by default, `"cuda[:N]"`, `"metal"`, `"auto"` or `"candle-cpu"`."""
    threads: int | None
    """The number of CPU threads: by default, one for each physical core that the process may
    use."""
    numa: Numa | None
    """How to keep threads near their weights on a NUMA machine. `"distribute"` and `"numactl"` use
    all the nodes that the process may, and `"isolate"` only the one that it is running on."""
    kernels: str | None
    """The instruction set to use, such as `"avx2"`: by default the fastest. No answer depends on
    it."""
    mmap: bool | None
    """Whether to run from memory-mapped files, which worker processes share. By default, that
    happens only if the weights would take over half of the memory."""
    mlock: bool
    """Whether to lock the weights in memory, so that they are never paged out."""
    kv_type: str | None
    """The KV cache's format: `"f16"` by default, or `"q8_0"` for half the size."""
    kv_memory: int | None
    """The most bytes of KV cache, for all requests and the prefix cache together.

    On the CPU, the default is an eighth of the memory that remains after the weights. If one full
    context needs more, the default grows to fit it, up to half of what remains.
    """
    max_concurrency: int
    """How many requests run together: 16 by default."""
    max_queue: int | None
    """How many requests may wait for their turn: 256 by default, and any number for `None`."""
    batch_tokens: int
    """The most tokens in one forward pass: 256 by default. With fewer, streams stay smoother while
    a long prompt is read."""
    drafting: bool
    """Whether to use speculative decoding, which is faster and changes no answer. On by default."""
    draft_model: Source | None
    """A smaller model with the same vocabulary, which proposes tokens for speculative decoding."""
    chat_template: str | None
    """The Jinja source of a chat template, to use instead of the model's own."""
    progress: bool | None
    """Whether to show progress bars: by default, only on a terminal."""


ScriptedReply: TypeAlias = Callable[[Grammar | None, Syntax | None, str], str | None]
"""Gives a fake model's text, from a turn's grammar, its calls' syntax and the text it continues."""


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """What `Model` and `AsyncModel` wrap. Several of them may share one."""

    core: _core.Model
    tokenizer: Tokenizer
    info: ModelInfo
    queue_limit: int | None
    """The most requests that may run or wait, if there is a limit."""
    totals: RequestTotals
    script: Callable[[str | list[Any], Mapping[str, Any]], ScriptedReply] | None = None
    """In a fake model, takes the next reply for a prompt with its options."""


def load(
    source: Source, options: LoadOptions, progress: Progress, *, step_delay: float = 0
) -> LoadedModel:
    """Downloads a model if need be, loads it, and starts its engine thread."""
    _checks.known_options(options, LoadOptions.__annotations__)
    for name in ("revision", "quantize", "kernels", "kv_type", "chat_template", "numa"):
        if (text := options.get(name)) is not None:
            _checks.instance(name, text, str)
    if (mmap := options.get("mmap")) is not None:
        _checks.instance("mmap", mmap, bool)
    settings = _core_settings(options)
    settings["step_delay"] = timedelta(seconds=step_delay) or None
    draft = options.get("draft_model")
    needs_cpu = bool(mmap or settings["mlock"] or settings["numa_nodes"]) or draft is not None
    wanted = _checks.instance("device", options.get("device", "cpu"), str)
    device, settings["device"] = devices.choose(wanted, needs_cpu)

    settings["lora"] = _adapters(options, progress)
    settings["tokenizer"] = sources.locate_tokenizer(options.get("tokenizer"))
    path = sources.locate(source, options.get("revision"), progress=progress.visible)
    settings["packed_cache"] = None if mmap is False else disk_cache.packed_settings(source)
    settings["draft_model"] = None
    if draft is not None:
        draft_path = sources.locate(draft, progress=progress.visible)
        settings["draft_model"] = draft_path, disk_cache.label(draft)
    with closing(progress):
        try:
            core = _core.Model(path, settings, progress.report)
        except DeviceError as error:
            if wanted != "auto" or device == "cpu":
                raise
            log("warning", f"device auto is the CPU after all: {error}")
            device, settings["device"] = "cpu", None
            core = _core.Model(path, settings, progress.report)
    concurrency = options.get("max_concurrency", MAX_CONCURRENCY)
    groups = tuple(CacheGroup(**group) for group in core.cache_groups())
    tokenizer = Tokenizer(core.tokenizer(), options.get("chat_template"))
    info = ModelInfo(
        **core.info(),
        device=device,
        max_concurrency=concurrency,
        cache_groups=groups,
        chat_format=tokenizer._chat.format,
    )

    log("info", f"loaded {source} on {device}: {info.kernels} kernels, {info.threads} threads")
    for note in core.notes():
        log("info", note)
    for warning in core.warnings():
        log("warning", warning)
    if info.mmap and mmap is None:
        log("info", "the weights would crowd memory, so they are read from their file")
    if info.kernels == "scalar" and options.get("kernels") is None:
        log("warning", "there are no vector kernels for this CPU; the scalar ones are much slower")
    if (options.get("context_length") or 0) > info.trained_context_length:
        log("warning", f"the model was trained for only {info.trained_context_length} tokens")
    waiting = options.get("max_queue", MAX_QUEUE)
    queue_limit = None if waiting is None else concurrency + waiting
    return LoadedModel(core, tokenizer, info, queue_limit, RequestTotals(_name(source)))


def _name(source: Source) -> str:
    """What logs and spans call a model: its hub id, or the name of its file or folder."""
    if os.path.exists(source):  # noqa: PTH110 (Path.exists raises for a name that is too long.)
        source = Path(os.path.abspath(source)).name.removesuffix(".gguf")  # noqa: PTH100
    # A link's query may hold a token.
    return disk_cache.label(source).partition("?")[0]


def _adapters(options: LoadOptions, progress: Progress) -> list[tuple[Path, float]]:
    given, common = options.get("lora"), options.get("lora_scale")
    common = 1.0 if common is None else _checks.number("lora_scale", common)
    if given is None and common != 1:
        raise ValueError("lora_scale needs a lora")

    adapters = []
    for source, scale in _scaled(given):
        if not math.isfinite(scale := scale * common):
            raise ValueError(f"the scale of the adapter {source} is {scale}")
        adapters.append((sources.locate(source, part="adapter", progress=progress.visible), scale))
    return adapters


def _scaled(given: object, *, listed: bool = False) -> list[tuple[Source, float]]:
    """Turns any form of the `lora` option into a list of sources with their scales."""
    match given:
        case None if not listed:
            return []
        case str() | os.PathLike():
            return [(given, 1.0)]
        case (str() | os.PathLike() as source, int() | float() as scale):
            return [(source, scale)]
        case list() | tuple() if not listed:
            return [pair for each in given for pair in _scaled(each, listed=True)]
    raise TypeError("lora must be a source, a source and its scale, or a list of those")


def _core_settings(options: LoadOptions) -> dict[str, object]:
    """Checks the options that the extension reads, and fills in their defaults."""

    def optional(name: str, default: int | None = None) -> int | None:
        value = options.get(name, default)
        return None if value is None else _checks.integer(name, value)

    def number(name: str) -> float | None:
        return None if (value := options.get(name)) is None else _checks.number(name, value)

    nodes = [] if (numa := options.get("numa")) is None else topology.numa_nodes(numa)
    threads = optional("threads")
    return {
        "numa_nodes": nodes,
        "rope": (number("rope_freq_base"), number("rope_freq_scale")),
        "mlock": _checks.instance("mlock", options.get("mlock", False), bool),
        "quantize": options.get("quantize"),
        "cache": system.cache_folder(),
        "context_length": optional("context_length"),
        "threads": system.default_threads(nodes) if threads is None else threads,
        "kernels": options.get("kernels"),
        "mmap": options.get("mmap"),
        "kv_type": options.get("kv_type") or "f16",
        "kv_memory": optional("kv_memory"),
        "memory_limit": system.memory_limit(),
        "max_concurrency": _checks.integer(
            "max_concurrency", options.get("max_concurrency", MAX_CONCURRENCY)
        ),
        "drafting": _checks.instance("drafting", options.get("drafting", True), bool),
        "max_queue": optional("max_queue", MAX_QUEUE),
        "batch_tokens": _checks.integer("batch_tokens", options.get("batch_tokens", 256)),
    }
