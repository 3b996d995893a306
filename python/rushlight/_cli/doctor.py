"""Show what this machine offers, and check each device against the CPU."""

from __future__ import annotations

import argparse
import platform
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import DeviceError, Model, __version__, _checks, _core
from .._load import system
from . import bench

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_KL = 5e-3
_TOKENS = range(3, 73)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", metavar="NAME", help="check this one alone, and fail if it is absent")
    add("--speed", action="store_true", help="also check and time a random model of 1B weights")
    add("--layers", type=int, default=16, metavar="N", help="of that model")


def execute(args: argparse.Namespace) -> None:
    from .random_model import RandomLlama  # NumPy takes a while to import.

    _checks.integer("--layers", args.layers, low=1)
    kernels = _core.available_kernels()
    print(f"rushlight {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(f"CPU features  {' '.join(_core.cpu_features()) or 'none that the kernels use'}")
    print(f"kernels       {' '.join(kernels)}")
    print(f"threads       {system.default_threads()}")
    print(f"memory        {system.memory_limit() / 2**30:.1f} GiB")
    print(f"GPU support   {' '.join(_core.Device.built_in()) or 'none in this build'}")
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        models = {"a tiny model": RandomLlama("Q8_0", 2, 256, 256)}
        if args.speed:
            models["a large model"] = RandomLlama("Q4_0", args.layers, 2048, 32_000)
        paths = {name: model.write(Path(folder, f"{name}.gguf")) for name, model in models.items()}
        expected = {name: _logits(path) for name, path in paths.items()}

        for name in (
            [args.device] if args.device else ["cpu", *_core.Device.built_in(), "candle-cpu"]
        ):
            print(f"\n{name}")
            try:
                device = None if name == "cpu" else _core.Device(name)
            except DeviceError as error:
                if args.device:
                    raise
                print(f"  not available: {error}")
                continue
            checks = [*device.check(), *device.check_fast_paths()] if device else []
            rows = [(check["name"], check["error"], check["problem"]) for check in checks]
            for model, path in paths.items():
                if device:
                    kl = _divergence(expected[model], _logits(path, device=name))
                    problem = None if kl <= MAX_KL else f"the KL may be at most {MAX_KL}"
                    rows.append((f"KL of {model}", kl, problem))
                    continue
                for kind in kernels[1:] if model == "a tiny model" else []:
                    most = float(abs(expected[model] - _logits(path, kernels=kind)).max())
                    problem = None if most == 0 else "the bits must be the same"
                    rows.append((f"{kind} against {kernels[0]}", most, problem))
            for what, difference, problem in rows:
                print(f"  {what:28}{difference:9.1e}  {f'FAILED: {problem}' if problem else 'ok'}")
            failed += [name] * any(problem for *_, problem in rows)
            if args.speed:
                bench.configure(parser := argparse.ArgumentParser())
                bench.execute(parser.parse_args([str(paths["a large model"]), "--device", name]))
    if failed:
        raise DeviceError(f"checks failed on {', '.join(failed)}; please report this output")


def _logits(path: Path, **options: Any) -> NDArray[np.float32]:
    """Returns logits computed in large batches, as in prefill, and one by one, as in decoding."""
    import numpy as np

    rows = []
    for batch, tokens in ((64, _TOKENS), (1, _TOKENS[:6])):
        with Model.load(path, batch_tokens=batch, progress=False, **options) as model:
            rows.append(model.logits(tokens))
    return np.concatenate(rows)


def _divergence(expected: NDArray[np.float32], found: NDArray[np.float32]) -> float:
    """Returns the mean KL divergence between two sets of logits."""
    import numpy as np

    p, q = (x - np.logaddexp.reduce(x, 1, float, keepdims=True) for x in (expected, found))
    return float((np.exp(p) * (p - q)).sum(1).mean())
