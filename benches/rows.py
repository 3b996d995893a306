"""A comparison with llama.cpp, as a row of a table and as a bar of a chart."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

HEADER = (
    "| work | model | Rushlight | llama.cpp | ratio (range) | target | of bandwidth |\n"
    "| --- | --- | --- | --- | --- | --- | --- |"
)


@dataclass(frozen=True, slots=True)
class Row:
    work: str
    model: str
    unit: str
    ours: float
    theirs: float
    ratio: float
    """Above 1 where Rushlight is better."""
    spread: tuple[float, float]
    target: float
    limit: float | None = None
    """What memory bandwidth allows."""

    def __str__(self) -> str:
        ours, theirs = (f"{x:.{2 if x < 10 else 1}f}" for x in (self.ours, self.theirs))
        ratio = f"{self.ratio:.2f}x ({self.spread[0]:.2f} to {self.spread[1]:.2f})"
        target = f"{self.target:g}x" + ", **missed**" * (self.ratio < self.target)
        share = f"{self.ours / self.limit:.0%} " if self.limit else ""
        return (
            f"| {self.work}, {self.unit} | {self.model} | {ours} | {theirs} | {ratio} "
            f"| {target} | {share}|"
        )


def compare(
    work: str,
    model: str,
    unit: str,
    ours: Sequence[float],
    peers: Iterable[Sequence[float]],
    target: float,
    limit: float | None = None,
) -> Row:
    """From a figure for each turn. Of the peer's settings, that with the best median counts."""
    is_rate = unit.endswith("/s")
    theirs = (max if is_rate else min)(peers, key=median)
    ratios = [a / b if is_rate else b / a for a, b in zip(ours, theirs, strict=True)]
    spread = min(ratios), max(ratios)
    return Row(
        work, model, unit, median(ours), median(theirs), median(ratios), spread, target, limit
    )


def draw(rows: Sequence[Row], path: Path) -> None:
    """Bars for the ratios, grouped by work, with their ranges and their targets."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    works, models = (list(dict.fromkeys(getattr(r, f) for r in rows)) for f in ("work", "model"))
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(models)
    for index, model in enumerate(models):
        own = [row for row in rows if row.model == model]
        places = [works.index(row.work) + (index + 0.5) * width - 0.4 for row in own]
        ranges = [[abs(row.ratio - row.spread[side]) for row in own] for side in (0, 1)]
        whiskers = {"elinewidth": 0.7, "ecolor": "0.25"}
        axes.bar(places, [r.ratio for r in own], width, yerr=ranges, error_kw=whiskers, label=model)
        lefts, rights = ([place + side * width / 2 for place in places] for side in (-1, 1))
        label = "target" if model == models[-1] else ""
        axes.hlines([row.target for row in own], lefts, rights, "black", label=label)
    axes.axhline(1, color="0.4", linewidth=0.8, linestyle="dashed")
    axes.set_xticks(range(len(works)), [work.replace(" ", "\n", 1) for work in works])
    axes.set_ylabel("times as fast as llama.cpp")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(models) + 1, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "rushlight"}):
        figure.savefig(path, metadata={"Date": None})
