"""The store's totals, for Prometheus.

All are gauges: a resume turns an error into a success, and a prune takes runs away.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dalsegno.journal.filters import KINDS
from dalsegno.outputs import ExitReason, FailureCount, Need, Status
from dalsegno.runs import Runs

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_MOST_SOURCES = 50


def exposition(runs: Runs) -> bytes:
    registry = CollectorRegistry()
    registry.register(_StoreCollector(runs))
    return generate_latest(registry)


class _StoreCollector(Collector):
    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    def collect(self) -> Iterator[Metric]:
        stats = self._runs.stats()
        spent = stats.known_usage
        yield _split("runs", "Runs by status.", "status", Status, stats.by_status)
        yield _split("finished_runs", "Runs by exit reason.", "exit_reason", ExitReason, stats.by_exit_reason)
        yield _split("held_up_runs", "Runs by what they wait for.", "need", Need, stats.by_need)
        yield _gauge("degraded_runs", "Runs that are degraded.", stats.degraded)
        yield _gauge("escalated_runs", "Runs that are escalated.", stats.by_need.get(Need.ATTENTION, 0))
        yield from _failures(stats.failures, stats.retrying)
        yield _gauge("model_calls", "Model calls, failed ones too.", spent.model_calls)
        tokens = {"input": spent.input_tokens or 0, "output": spent.output_tokens or 0}
        yield _split("tokens", "Tokens of the runs for which that is known.", "direction", tokens, tokens)
        yield _gauge("cost_dollars", "Cost of the runs for which that is known.", spent.cost or 0)
        for review in self._runs.pending(limit=1):
            if review.deadline:
                about = "When the next open review expires."
                yield _gauge("next_review_deadline_timestamp_seconds", about, review.deadline.timestamp())


def _failures(failures: Sequence[FailureCount], retrying: Mapping[str, int]) -> Iterator[Metric]:
    """Every kind has its series from the start, so that the first failure shows as a rise."""
    by_kind = Counter[tuple[str, ...]](
        {(kind, recovered): 0 for kind in KINDS for recovered in ("true", "false")}
    )
    by_source = Counter[tuple[str, ...]]()
    latest: dict[tuple[str, ...], float] = {}
    named = [*dict.fromkeys((each.origin, each.source) for each in failures)][:_MOST_SOURCES]
    for each in failures:
        source = each.source if (each.origin, each.source) in named else "other"
        for recovered, amount in ("true", each.recovered), ("false", each.unrecovered):
            by_kind[each.kind, recovered] += amount
            by_source[each.origin, source, recovered] += amount
        latest[each.origin, source] = max(latest.get((each.origin, source), 0), each.last_at.timestamp())
    yield _family("failures", "Failures by kind.", ["kind", "recovered"], by_kind)
    labels = ["origin", "source", "recovered"]
    yield _family("source_failures", "Failures by model, tool or task.", labels, by_source)
    yield _family("last_failure_timestamp_seconds", "When each source last failed.", labels[:2], latest)
    names = {source for _, source in named}
    by_retried = Counter[tuple[str, ...]]({(source,): 0 for source in [*sorted(names), "other"]})
    for source, amount in retrying.items():
        by_retried[source if source in names else "other",] += amount
    yield _family(
        "retrying_runs", "Running runs that have yet to get past a failure.", ["source"], by_retried
    )


def _gauge(name: str, about: str, value: float) -> Metric:
    return _family(name, about, [], {(): value})


def _split(name: str, about: str, label: str, values: Iterable[str], counts: Mapping[str, int]) -> Metric:
    return _family(name, about, [label], {(value,): counts.get(value, 0) for value in values})


def _family(name: str, about: str, labels: Sequence[str], samples: Mapping[tuple[str, ...], float]) -> Metric:
    family = GaugeMetricFamily(f"dalsegno_{name}", about, labels=labels)
    for values, amount in samples.items():
        family.add_metric([str(value) for value in values], amount)
    return family
