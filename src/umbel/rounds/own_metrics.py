"""Finds the metrics of the rounds of a custom loop, which returns none to Umbel."""

import math
from collections import defaultdict
from collections.abc import Mapping

from flwr.app import Context, MetricRecord, RecordDict

from umbel.flower.codec.content import EXAMPLE_KEYS, examples_in, metrics_in
from umbel.rounds.statistics import category

_STATE_KEY = "metrics"


class OwnMetrics:
    """Takes what the app has aggregated itself, or if it gives nothing, means of the replies."""

    def __init__(self) -> None:
        self.context: Context | None = None
        """The ServerApp's, in whose state the app may leave its metrics."""
        self.initial: dict[str, object] = {}
        """What `report_initial` has been given."""
        self._in_state: tuple[object, dict[str, object]] = None, {}
        self._reported: dict[str, Mapping[str, object]] = {}
        self._has_reported = False
        self._values: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
        """The weight and the value in each of the round's replies, by source and name."""

    def report(self, source: str, metrics: object) -> None:
        """Record what a strategy with a `start` of its own has aggregated or evaluated."""
        if isinstance(metrics, Mapping) and metrics:
            self._reported[source] = dict(metrics)

    def report_initial(self, metrics: object) -> None:
        """Record the server's evaluation of a model that is not trained yet."""
        if isinstance(metrics, Mapping):
            self.initial.update(metrics)

    def add_reply(self, message_type: str, content: RecordDict) -> None:
        """Record the numbers in a reply. One without a number of examples has a weight of 1."""
        source = category(message_type)
        if self._has_reported or source not in ("train", "evaluate", "query"):
            return
        weight = examples_in(content, "")
        for name, value in metrics_in(content).items():
            if name not in EXAMPLE_KEYS and isinstance(value, int | float) and math.isfinite(value):
                self._values[source, name].append((1.0 if weight is None else weight, value))

    def take(self) -> dict[str, Mapping[str, object]]:
        """Return the metrics of the round that ends, by their source."""
        found, self._reported = self._reported, {}
        values, self._values = self._values, defaultdict(list)
        if fresh := self.take_from_state():
            found["server"] = {**found.get("server", {}), **fresh}
        self._has_reported |= bool(found)
        return found if self._has_reported else _weighted_means(values)

    def take_from_state(self) -> dict[str, object]:
        """The metrics in the app's state, unless they are those that were taken last."""
        record = self.context.state.get(_STATE_KEY) if self.context else None
        last_record, last_values = self._in_state
        values: dict[str, object] = dict(record) if isinstance(record, MetricRecord) else {}
        self._in_state = record, values
        self._has_reported |= bool(values)
        return {} if record is last_record and values == last_values else values


def _weighted_means(
    values: Mapping[tuple[str, str], list[tuple[float, float]]],
) -> dict[str, Mapping[str, object]]:
    means: dict[str, dict[str, object]] = defaultdict(dict)
    for (source, name), pairs in values.items():
        if total := sum(weight for weight, _ in pairs):
            means[source][name] = sum(weight * value for weight, value in pairs) / total
    return dict(means)
