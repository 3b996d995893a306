"""The time of each kind of operation, beside the least that memory or arithmetic would allow."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .. import AsyncModel, ModelInfo, _core

Totals = Mapping[str, Mapping[str, Any]]
"""For each kind of operation: the `_SUMS` since the load, and the last pass's `fewest_tasks`."""
_SUMS = ("seconds", "serial_seconds", "bytes", "multiply_adds")
Row = dict[str, str | float]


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


def shares(phase: Phase, info: ModelInfo, bandwidth: float) -> list[Row]:
    """Returns a row for each kind of operation: its seconds, their serial part, and its limit."""
    main = max(info.formats, key=info.formats.__getitem__)
    rates = {it: _core.peak_rate(it, info.kernels, info.threads) for it in (main, "attention")}
    rows: list[Row] = []
    outside = phase.seconds
    for kind, totals in phase.after.items():
        cost = {name: totals[name] - phase.before[kind][name] for name in _SUMS}
        seconds, work = cost["seconds"], cost["multiply_adds"]
        limits = {
            "memory": cost["bytes"] / bandwidth,
            "arithmetic": work / rates[kind if kind == "attention" else main],
        }
        bound = max(limits, key=limits.__getitem__)
        outside -= seconds
        if seconds:
            rows.append({"operation": kind, "seconds": seconds, "serial": cost["serial_seconds"]})
        if work:
            rows[-1] |= {"limit": limits[bound], "bound": bound}
        if work and totals["fewest_tasks"] is not None:
            rows[-1]["fewest_tasks"] = totals["fewest_tasks"]
    return [*rows, {"operation": "sampling and Python", "seconds": outside, "serial": outside}]


def serial_share(rows: list[Row]) -> float:
    """The share of the time in which only one thread had work."""
    return sum(float(row["serial"]) for row in rows) / sum(float(row["seconds"]) for row in rows)


def fewest_tasks(rows: list[Row]) -> int:
    """The threads that the last pass's narrowest matmul or attention could have kept busy."""
    return min(int(row["fewest_tasks"]) for row in rows if "fewest_tasks" in row)


def show(name: str, rows: list[Row]) -> None:
    total, serial = sum(float(row["seconds"]) for row in rows), serial_share(rows)
    print(f"\n{name:20}{'ms':>9}{'share':>7}{'tasks':>7}{'limit, ms':>11}", end="")
    print(f"   ({serial:.1%} on one thread)")
    for row in rows:
        seconds, tasks = float(row["seconds"]), row.get("fewest_tasks", "")
        limit = f"{1e3 * float(row['limit']):11.1f}   {row['bound']}" if "limit" in row else ""
        print(f"{row['operation']:20}{1e3 * seconds:9.1f}{seconds / total:7.1%}{tasks:7}{limit}")
