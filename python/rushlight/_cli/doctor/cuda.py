"""The doctor's examination of an NVIDIA GPU, where every result must equal the CPU's."""

import argparse
import contextlib
import functools
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from ... import DeviceError, Model, Snapshot, _core
from ..._load import devices, system
from ..._load.random_model import RandomModel
from ..._types import Device
from .. import bench
from ..random_families import Sizes, gemma4, llama, tiny_models
from .worker import Worker, WorkerError

STREAMS = (1, 8, 32)
BENCH_FLAGS = ("--prompt-tokens", "512", "--max-tokens", "64")
# Past a window, and past a span of attention.
_PROMPT = [(7 * index + index // 9) % 256 for index in range(280)]


def kernel_checks() -> list[str]:
    return _core.Device.cuda_checks()


def timed_models(layers: int | None) -> dict[str, RandomModel]:
    """The shapes that other engines publish figures for, perhaps cut to so many `layers`."""
    e4b = Sizes("Q8_0", layers or 42, 2560, 10_240, 8, 2, 256, 262_144)
    shared = 0 if layers else 18
    return {
        "Gemma 4 E4B": gemma4(e4b, period=6, shared_layers=shared, window=512),
        "Llama 3.1 8B": llama(Sizes("Q8_0", layers or 32, 4096, 14_336, 32, 8, 128, 128_256)),
    }


@dataclass(slots=True)
class Examination:
    """Prints a line for each check, and goes on after a failure."""

    device: str
    folder: Path
    worker: Worker
    failed: list[str]

    def check_kernels(self) -> None:
        self._check("compiling the kernels", _prepare)
        for name in kernel_checks():
            self._check(name, _check_kernel, name)

    def check_families(self) -> None:
        for name, model in tiny_models().items():
            self._check(f"a tiny {name}", _check_model, model.write(self.folder / "tiny.gguf"))

    def check_large_model(self, path: Path) -> None:
        self._check("a large model", _check_logits, path)

    def time(self, name: str, model: Path | RandomModel) -> None:
        """Prints prefill and decoding beside the card's bandwidth, for each number of streams."""
        path = self.folder / "timed.gguf"
        try:
            written = model if isinstance(model, Path) else model.write(path)
            for streams in STREAMS:
                print(f"\n{name}, {streams} at a time", flush=True)
                flags = [*BENCH_FLAGS, "--streams", str(streams)]
                print(self.worker.run(_bench, self.device, written, flags), end="", flush=True)
        except (OSError, WorkerError) as error:
            # A card or a disk that is too small for this model has no fault.
            lacks_room = isinstance(error, OSError) or "bytes free" in str(error)
            print(f"{name} {'was left out' if lacks_room else 'FAILED'}: {error}")
            self.failed += [] if lacks_room else [f"the speed of {name}"]
        finally:
            path.unlink(missing_ok=True)

    def _check(self, name: str, check: Callable[..., None], *arguments: object) -> None:
        try:
            self.worker.run(check, self.device, *arguments)
        except WorkerError as error:
            self.failed.append(name)
            print(f"  {name:48}FAILED: {error}", flush=True)
        else:
            print(f"  {name:48}ok", flush=True)


# What follows runs in the worker. The device stays open there, and with it CUDA's context.
_open = functools.cache(devices.open_device)


def _prepare(device: str) -> None:
    _open(device).prepare_checks(system.default_threads())


def _check_kernel(device: str, name: str) -> None:
    (check,) = _open(device).check(name)
    if check["problem"]:
        raise DeviceError(check["problem"])


def _check_model(device: str, path: Path) -> None:
    _open(device)
    _compare(device, path, _exercise, context_length=len(_PROMPT) + 8)


def _check_logits(device: str, path: Path) -> None:
    def observe(model: Model) -> dict[str, object]:
        return {"logits": [model.logits(_PROMPT[:count]).tolist() for count in (1, 20, 70)]}

    _compare(device, path, observe, context_length=128)


def _compare(
    device: str, path: Path, observe: Callable[[Model], dict[str, object]], context_length: int
) -> None:
    results = []
    for name in ("cpu", device):
        with Model.load(
            path, device=cast(Device, name), context_length=context_length, progress=False
        ) as model:
            results.append(observe(model))
    if different := [what for what in results[0] if results[0][what] != results[1][what]]:
        raise DeviceError(f"these differ from the CPU's: {', '.join(different)}")


def _exercise(model: Model) -> dict[str, object]:
    """Runs prefill, a batch of streams with cache hits, a snapshot, and an embedding."""
    snapshot = Snapshot.from_buffer(model.prefill(_PROMPT[:270], cache_salt="first").to_bytes())
    streams = [
        model.stream(_PROMPT, snapshot=snapshot, max_tokens=6, seed=1, logprobs=2),
        model.stream(_PROMPT[:275], cache_salt="first", max_tokens=6, seed=2),
        model.stream(_PROMPT[:5], max_tokens=6, temperature=0),
    ]
    replies = [stream.result() for stream in [stream.start() for stream in streams]]
    return {
        "logits": model.logits(_PROMPT[:45]).tolist(),
        "sampled tokens": [reply.tokens for reply in replies],
        "logprobs after a snapshot": replies[0].logprobs,
        "embeddings": model.embed([_PROMPT[:9]]).tolist(),
    }


def _bench(device: str, path: Path, flags: list[str]) -> str:
    bench.configure(parser := argparse.ArgumentParser())
    with contextlib.redirect_stdout(io.StringIO()) as report:
        bench.execute(parser.parse_args([str(path), "--device", device, *flags]))
    return report.getvalue()
