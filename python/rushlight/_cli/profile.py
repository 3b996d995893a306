"""The time of each kind of operation, beside the least that memory or arithmetic would allow."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass

from .. import AsyncModel, ModelInfo, _core

Totals = Mapping[str, Mapping[str, float]]
"""For each kind of operation: `seconds`, `serial_seconds`, `bytes` and `multiply_adds`."""


@dataclass(frozen=True, slots=True)
class Phase:
    seconds: float
    before: Totals
    after: Totals


async def measure(model: AsyncModel, prompts: list[list[int]], steps: int) -> dict[str, Phase]:
    """Profiles the prompts' prefill, and then decoding from their cached prefixes.

    The engine's totals are exact only between requests, so each phase has requests of its own.
    """
    phases = {}
    for name, tokens in (("prefill", 1), ("decode", steps)):
        before, start = model._loaded.core.profile(), time.perf_counter()
        await asyncio.gather(
            *(model.generate(p, max_tokens=tokens, ignore_eos=True) for p in prompts)
        )
        phases[name] = Phase(time.perf_counter() - start, before, model._loaded.core.profile())
    return phases


def shares(phase: Phase, info: ModelInfo, bandwidth: float) -> list[dict[str, str | float]]:
    """Returns a row for each kind of operation: its seconds, their serial part, and its limit."""
    main = max(info.formats, key=info.formats.__getitem__)
    rates = {name: _core.multiply_rate(name, info.kernels, info.threads) for name in (main, "F16")}
    rows: list[dict[str, str | float]] = []
    outside = phase.seconds
    for kind, totals in phase.after.items():
        cost = {name: total - phase.before[kind][name] for name, total in totals.items()}
        seconds, work = cost["seconds"], cost["multiply_adds"]
        limits = {
            "memory": cost["bytes"] / bandwidth,
            "arithmetic": work / rates["F16" if kind == "attention" else main],
        }
        bound = max(limits, key=limits.__getitem__)
        outside -= seconds
        if seconds:
            rows.append({"operation": kind, "seconds": seconds, "serial": cost["serial_seconds"]})
        if work:
            rows[-1] |= {"limit": limits[bound], "bound": bound}
    return [*rows, {"operation": "sampling and Python", "seconds": outside, "serial": outside}]


def show(name: str, rows: list[dict[str, str | float]]) -> None:
    total, serial = (sum(float(row[key]) for row in rows) for key in ("seconds", "serial"))
    print(
        f"\n{name:20}{'ms':>9}{'share':>7}{'limit, ms':>11}   ({serial / total:.1%} on one thread)"
    )
    for row in rows:
        seconds = float(row["seconds"])
        limit = f"{1e3 * float(row['limit']):11.1f}   {row['bound']}" if "limit" in row else ""
        print(f"{row['operation']:20}{1e3 * seconds:9.1f}{seconds / total:7.1%}{limit}")
