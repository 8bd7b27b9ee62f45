"""What /metrics reports. No label holds anything that a client chose."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..engine import Engine

SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
STATUSES = (200, 400, 401, 403, 404, 405, 408, 413, 429, 500, 503)
REASONS = ("stop", "length", "cancelled", "error")
WAITS = ("read", "write")


class Metrics:
    def __init__(self, engine: Engine | None) -> None:
        self.registry = CollectorRegistry()
        if engine is not None:
            self.registry.register(_EngineStats(engine))
        self.responses = self._labelled("responses", "HTTP responses.", "status", STATUSES)
        self.sequences = self._labelled("sequences", "Sequences that ended.", "reason", REASONS)
        self.timeouts = self._labelled("timeouts", "Clients that stalled.", "during", WAITS)
        self.prompt_tokens = self._counter(
            "prompt_tokens", "Prompt tokens of sequences that began."
        )
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens found in the cache.")
        self.generated_tokens = self._counter("generated_tokens", "New tokens.")
        self.drafted_tokens = self._counter("drafted_tokens", "Guesses that were given a row.")
        self.accepted_tokens = self._counter("accepted_tokens", "Drafts that saved a step.")
        self.first_token = self._histogram("first_token_seconds", "Time to the first token.")
        self.duration = self._histogram("request_seconds", "Time to the last token.")

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, "rooftop", registry=self.registry)

    def _labelled(self, name: str, meaning: str, label: str, values: Sequence[object]) -> Counter:
        """Starts every series at zero, or a rate would miss the first time that it happens."""
        counter = self._counter(name, meaning, label)
        for value in values:
            counter.labels(value)
        return counter

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, (), "rooftop", registry=self.registry, buckets=SECONDS)


class _EngineStats(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        pages = GaugeMetricFamily("rooftop_kv_pages", "Pages of the KV pool.", labels=["state"])
        pages.add_metric(["free"], stats.free_pages)
        pages.add_metric(["cached"], stats.cached_pages)
        pages.add_metric(["used"], stats.used_pages)
        yield pages
        yield GaugeMetricFamily("rooftop_running", "Sequences that are running.", stats.running)
        yield GaugeMetricFamily("rooftop_waiting", "Sequences that are waiting.", stats.waiting)
        yield CounterMetricFamily(
            "rooftop_preemptions", "Sequences sent back to the queue.", stats.preemptions
        )
        yield CounterMetricFamily(
            "rooftop_late_masks", "Steps that a constrained sequence took again.", stats.late_masks
        )
