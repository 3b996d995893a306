"""Decides which of the load options that several models share apply to one of them."""

import logging
import os
from contextlib import nullcontext
from typing import cast

from .. import LoadOptions, _core
from .._load import sources

_log = logging.getLogger("rushlight")
# An encoder would refuse these, or be spoilt by them. Each has the value that asks for nothing.
_FOR_DECODERS = {
    **dict.fromkeys(["context_length", "lora", "lora_scale", "draft_model", "kv_type"]),
    **dict.fromkeys(["tokenizer", "rope_freq_base", "rope_freq_scale"]),
    "device": "cpu",
}


def options_for(source: sources.Source, shared: LoadOptions) -> LoadOptions:
    """Leaves out a decoder's options if `source` is an encoder. That reads the model's headers."""
    given = [name for name, off in _FOR_DECODERS.items() if shared.get(name, off) != off]
    if not (given and _is_encoder(source, shared.get("revision"))):
        return shared
    _log.info("%s is an encoder, so it is loaded without %s", os.fspath(source), ", ".join(given))
    return cast(LoadOptions, {name: it for name, it in shared.items() if name not in given})


def _is_encoder(source: sources.Source, revision: str | None) -> bool:
    is_named = isinstance(source, str)
    with (
        sources.previewed(str(source), revision, progress=False)
        if is_named
        else nullcontext(sources.expanded(source))
    ) as path:
        memory = _core.inspect(path)["memory"]
    # Only an encoder has no KV cache.
    return memory is not None and memory["kv"] == 0
