"""Prometheus metrics of a model, for any application. It needs `prometheus-client`."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import registry
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from ._model import AsyncModel, Model
from ._monitor.totals import BUCKET_SECONDS

__all__ = ["Collector"]

# Each table maps a field of `Stats` to the help text of its metric.
_GAUGES = {
    "running": "Requests in the batch.",
    "waiting": "Requests in the queue.",
    "waiting_for_mask": "Waiting requests whose grammar is computing a slow token mask.",
    "paused": "Streams that wait for their reader.",
    "kv_bytes": "KV memory that requests hold.",
    "cache_bytes": "KV memory that only the prefix cache holds.",
}
_COUNTERS = {
    "prompt_tokens": "Tokens in prompts.",
    "cached_tokens": "Prompt tokens that didn't have to be computed.",
    "generated_tokens": "Tokens generated.",
    "drafted_tokens": "Draft tokens that were verified.",
    "accepted_tokens": "Draft tokens that were accepted.",
    "prefill_seconds": "Time spent on prompts.",
    "decode_seconds": "Time spent decoding.",
}


class Collector(registry.Collector):
    """Reads a model's metrics at each scrape: `REGISTRY.register(Collector(model))`.

    Given several models by name, as `{"chat": a, "embed": b}`, it labels each sample with `model`.
    """

    def __init__(self, model: Model | AsyncModel | Mapping[str, Model | AsyncModel]) -> None:
        self._is_labelled = isinstance(model, Mapping)
        self._models = dict(model) if isinstance(model, Mapping) else {"": model}
        for each in self._models.values():
            if not isinstance(each, Model | AsyncModel):
                raise TypeError(f"Collector needs a loaded model, not {type(each).__name__}")

    def collect(self) -> Iterable[Metric]:
        """Returns the metrics as they are now. A registry calls this."""
        families = {name: list(_families(model)) for name, model in self._models.items()}
        return _merged(families, self._is_labelled)


def _merged(families: Mapping[str, Iterable[Metric]], is_labelled: bool) -> list[Metric]:
    """Joins the named models' families that have the same name."""
    merged: dict[str, Metric] = {}
    for name, own in families.items():
        label = {"model": name} if is_labelled else {}
        for family in own:
            samples = [it._replace(labels=it.labels | label) for it in family.samples]
            family.samples = []
            merged.setdefault(family.name, family).samples += samples
    return list(merged.values())


def _families(model: Model | AsyncModel) -> Iterator[Metric]:
    stats, totals = model.stats(), model._loaded.totals
    for kind, names in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, text in names.items():
            yield kind(f"rushlight_{name}", text, value=getattr(stats, name))

    with totals.lock:
        counters = [
            ("requests", "Requests that have ended.", totals.requests.copy()),
            ("request_prompt_tokens", "Their prompts' tokens.", totals.prompt_tokens.copy()),
            (
                "request_completion_tokens",
                "Their replies' tokens.",
                totals.completion_tokens.copy(),
            ),
        ]
        first_token, whole = totals.time_to_first_token.copy(), totals.generation_time.copy()
    for name, text, counts in counters:
        counter = CounterMetricFamily(f"rushlight_{name}", text, labels=["operation", "outcome"])
        for labels, count in counts.items():
            counter.add_metric(labels, count)
        yield counter
    for name, text, observed in (
        (
            "rushlight_time_to_first_token_seconds",
            "From the queue to the first token.",
            first_token,
        ),
        ("rushlight_generation_seconds", "From the queue to the last token.", whole),
    ):
        bounds = map(floatToGoString, BUCKET_SECONDS)
        buckets = list(zip(bounds, accumulate(observed.counts), strict=True))
        histogram = HistogramMetricFamily(name, text, buckets, observed.seconds)
        histogram.add_sample(f"{name}_created", {}, totals.created)
        yield histogram
