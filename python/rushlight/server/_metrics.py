"""The Prometheus metrics of `/metrics`: those of each model, and of its HTTP requests."""

from collections.abc import Iterable, Mapping

from prometheus_client import Counter, generate_latest, registry
from prometheus_client.metrics_core import Metric

from .. import AsyncModel
from ..metrics import Collector, _merged


class Metrics:
    """What the server counts for one model, beside what the model counts itself."""

    def __init__(self) -> None:
        self.answers = Counter(
            "rushlight_http_requests", "Requests, by outcome.", ["route", "status"], registry=None
        )

    def families(self, model: AsyncModel) -> list[Metric]:
        return [*self.answers.collect(), *Collector(model).collect()]


def render(families: Mapping[str, list[Metric]]) -> bytes:
    """Writes each named model's metrics. Of several, each sample has the label `model`."""
    return generate_latest(_Collected(_merged(families, is_labelled=len(families) > 1)))


class _Collected(registry.Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families
