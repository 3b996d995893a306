"""Models for testing a service: a tiny random network, whose reply a grammar dictates."""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from .. import _checks
from .._load.loader import LoadedModel, LoadOptions, load
from .._load.random_model import RandomModel, Setting
from .._model import AsyncModel, Model
from .._progress import Progress
from .script import FakeRequest, Script

_SIZE = 32
_CONTEXT = 131_072
_LONGEST_DELAY = 3600
_TOKENS = [*(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "<|im_start|>", "<|im_end|>"]
_TOKENIZER: dict[str, Setting] = {
    "tokenizer.ggml.tokens": _TOKENS,
    # GGUF's numbers for a byte, an ordinary token and a control token.
    "tokenizer.ggml.token_type": [6] * 256 + [1, 3, 3],
    "tokenizer.ggml.eos_token_id": len(_TOKENS) - 1,
    "tokenizer.ggml.add_bos_token": False,
    "tokenizer.ggml.add_space_prefix": False,
    "tokenizer.chat_template": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
}


class FakeModel(Model):
    """A `Model` with scripted or random replies, for tests. Get one from `fake_model`."""

    requests: list[FakeRequest]
    """The generations that the model was asked for, oldest first."""


class FakeAsyncModel(AsyncModel):
    """An `AsyncModel` with scripted or random replies. Get one from `fake_async_model`."""

    requests: list[FakeRequest]
    """The generations that the model was asked for, oldest first."""


def fake_model(
    replies: Iterable[object] | None = None,
    *,
    seed: int = 0,
    delay: float = 0,
    **options: Unpack[LoadOptions],
) -> FakeModel:
    """Returns a real `Model` that gives `replies` in turn. It needs no file and no network.

    A reply is text, a value to write as JSON, a `ToolCall` or a list of those, or an exception to
    raise. Without `replies`, each is random, from `seed`, and satisfies the request's grammar,
    schema or tools. A token is a byte, and takes `delay` seconds.
    """
    script = _script(replies, seed)
    model = FakeModel(_loaded(script, delay, options))
    model.requests = script.requests
    return model


def fake_async_model(
    replies: Iterable[object] | None = None,
    *,
    seed: int = 0,
    delay: float = 0,
    **options: Unpack[LoadOptions],
) -> FakeAsyncModel:
    """Returns a real `AsyncModel` that gives `replies` in turn. It needs no file and no network.

    Don't await it. The arguments are those of `fake_model`.
    """
    script = _script(replies, seed)
    model = FakeAsyncModel(_loaded(script, delay, options))
    model.requests = script.requests
    return model


def _script(replies: Iterable[object] | None, seed: int) -> Script:
    if isinstance(replies, str | bytes | dict) or not isinstance(replies, Iterable | None):
        raise TypeError(f"replies must be a list, not {type(replies).__name__}")
    return Script(replies, _checks.integer("seed", seed, low=-(2**63)))


def _loaded(script: Script, delay: float, options: LoadOptions) -> LoadedModel:
    if not 0 <= _checks.number("delay", delay) <= _LONGEST_DELAY:
        raise ValueError(f"delay is {delay}, but must be from 0 to {_LONGEST_DELAY} seconds")
    # Without drafts, each token takes a forward pass, and a prompt of the usual size one more.
    usual: LoadOptions = {"threads": 1, "drafting": False, "batch_tokens": 4096}
    usual |= {"context_length": _CONTEXT, "mmap": False}
    with tempfile.TemporaryDirectory() as folder:
        path = _network().write(Path(folder, "fake.gguf"))
        loaded = load(path, usual | options, Progress(False), step_delay=delay)
    return replace(loaded, script=script.next_reply)


def _network() -> RandomModel:
    square, vocabulary = (_SIZE, _SIZE), (len(_TOKENS), _SIZE)
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes: dict[str, tuple[int, ...]] = {"token_embd.weight": vocabulary}
    shapes |= {f"blk.0.{name}.weight": square for name in matrices}
    norms = ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm")
    shapes |= {f"{name}.weight": (_SIZE,) for name in norms}
    settings: dict[str, Setting] = {
        "block_count": 1,
        "context_length": 2**24,
        "embedding_length": _SIZE,
        "feed_forward_length": _SIZE,
        "attention.head_count": 1,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    return RandomModel("llama", "Q8_0", settings, shapes, _TOKENIZER)
