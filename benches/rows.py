"""A comparison with the peers, as a row of a table and as a bar of a chart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

LLAMA_CPP, OPENVINO = PEERS = "llama.cpp", "OpenVINO GenAI"
HEADER = (
    f"| work | model | Rushlight | {' | '.join(PEERS)} | ratio (range) | of the limit | target |\n"
    "| --- | --- | --- | --- | --- | --- | --- | --- |"
)


@dataclass(frozen=True, slots=True)
class Row:
    """Each sequence has a figure for each turn."""

    work: str
    model: str
    unit: str
    ours: Sequence[float]
    others: Mapping[str, Sequence[float]]
    """Those of each peer, or of another setting of our own."""
    target: float
    limits: Sequence[float] = ()
    """What the machine allows."""
    target_share: float = 0
    is_one_run: bool = False
    """Whether the turns are equal pieces of one run, whose rate counts and not their median."""

    def center(self, turns: Sequence[float]) -> float:
        return len(turns) / sum(1 / it for it in turns) if self.is_one_run else median(turns)

    def ratios(self, theirs: Sequence[float]) -> list[float]:
        """Above 1 where Rushlight is better."""
        is_rate = self.unit.endswith("/s")
        return [a / b if is_rate else b / a for a, b in zip(self.ours, theirs, strict=True)]

    def ratio_to(self, theirs: Sequence[float]) -> float:
        if self.is_one_run:
            return self.center(self.ours) / self.center(theirs)
        return median(self.ratios(theirs))

    @property
    def ratio(self) -> float:
        """To the better of the others."""
        return min(map(self.ratio_to, self.others.values()))

    @property
    def spread(self) -> tuple[float, float]:
        ratios = self.ratios(min(self.others.values(), key=self.ratio_to))
        return min(ratios), max(ratios)

    def __str__(self) -> str:
        def figure(turns: Sequence[float]) -> str:
            return f"{(x := self.center(turns)):,.{2 if x < 10 else 1 if x < 100 else 0}f}"

        peers = [
            f"{figure(turns)} ({self.ratio_to(turns):.2f}x)" if turns else ""
            for turns in map(self.others.get, PEERS)
        ]
        ratio = f"{self.ratio:.2f}x"
        if len(self.ours) > 1:
            ratio += " ({:.2f} to {:.2f})".format(*self.spread)
        share = self.ratio_to(self.limits) if self.limits else 0
        targets = [f"{self.target:g}x" + " **missed**" * (self.ratio < self.target)]
        if self.target_share:
            targets += [f"{self.target_share:.0%}" + " **missed**" * (share < self.target_share)]
        cells = [f"{self.work}, {self.unit}", self.model, figure(self.ours), *peers, ratio]
        cells += [f"{share:.0%}" if share else "", ", ".join(targets)]
        return f"| {' | '.join(cells)} |".replace("|  ", "| ")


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
    axes.set_ylabel("times as fast as the faster peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "rushlight"}):
        figure.savefig(path, metadata={"Date": None})
