"""What /metrics reports. No label holds anything that a client chose."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..engine.scheduler.worker import Worker

SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics:
    def __init__(self, scheduler: Worker) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_EngineState(scheduler))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "rooftop", registry=self.registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, (), "rooftop", registry=self.registry, buckets=SECONDS)

        self.responses = counter("responses", "HTTP responses.", "status")
        self.sequences = counter("sequences", "Sequences that have ended.", "reason")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of sequences that began.")
        self.cached_tokens = counter("cached_tokens", "Those that the prefix cache held.")
        self.generated_tokens = counter("generated_tokens", "New tokens.")
        self.first_token = histogram("first_token_seconds", "From a request to its first token.")
        self.duration = histogram("request_seconds", "From a request to its last token.")


class _EngineState(Collector):
    def __init__(self, scheduler: Worker) -> None:
        self._pool, self._batch = scheduler.pool, scheduler.policy

    def collect(self) -> Iterator[Metric]:
        free, cached = len(self._pool.free), len(self._pool.idle)
        pages = GaugeMetricFamily("rooftop_kv_pages", "Pages of the KV pool.", labels=["state"])
        used = self._pool.size - free - cached
        for state, count in (("free", free), ("cached", cached), ("used", used)):
            pages.add_metric([state], count)
        yield pages
        for state, requests in (("running", self._batch.running), ("waiting", self._batch.waiting)):
            count = sum(not request.is_over for request in list(requests))
            yield GaugeMetricFamily(f"rooftop_{state}", f"Sequences that are {state}.", count)
        yield CounterMetricFamily(
            "rooftop_preemptions", "Sequences sent back for lack of pages.", self._batch.preemptions
        )
