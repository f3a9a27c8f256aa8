"""Finds the metrics that cannot be averaged with the others, and averages without them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import numpy as np
from flwr.app import RecordDict

from umbel.flower.codec.content import is_valid_weight, metrics_in
from umbel.flower.codec.legacy import legacy_metrics_in
from umbel.flower.patches.aggregation.interface import ClientMetrics
from umbel.rounds.screening.checks import (
    OUTLIER_RATIO,
    most_common_of,
    outliers_among,
)
from umbel.rounds.tracker import RoundTracker

_T = TypeVar("_T")
Metrics = Mapping[str, Any]

_ABSENT = "absent"
_NUMBER = "a number"


class MetricScreen:
    """Leaves a client's faulty metric out of the mean, and keeps the client's update."""

    def __init__(self, tracker: RoundTracker) -> None:
        self._tracker = tracker

    def warn_of_not_finite(self, contents: Iterable[tuple[int, RecordDict]]) -> None:
        """Warn of the clients that have NaN or infinity among their metrics."""
        senders = defaultdict(list)
        for client, content in contents:
            for key, value in (*metrics_in(content).items(), *legacy_metrics_in(content).items()):
                if _is_not_finite(value):
                    senders[key].append(client)
        for key, clients in senders.items():
            self._tracker.name_clients(clients, f'sent NaN or infinity in the metric "{key}"')

    def robust_metrics_mean(self, replies: ClientMetrics, weight_key: str) -> dict[str, Any] | None:
        """Average the usable metrics, or return None if Flower's function can average all."""
        weights = {index: metrics.get(weight_key) for index, (_, metrics) in enumerate(replies)}
        if all(weight is None for weight in weights.values()):
            return None  # the app never sends a weight, which Flower reports itself
        faulty = {
            i for i, w in weights.items() if replies[i][0] is not None and not is_valid_weight(w)
        }
        counts = {
            i: w for i, w in weights.items() if isinstance(w, int | float) and i not in faulty
        }
        faulty |= {i for i in outliers_among(counts) if counts[i] > OUTLIER_RATIO}
        self._warn(replies, {f'gave an unusable "{weight_key}"': sorted(faulty)})
        weighted = [
            replies[index] for index, count in counts.items() if count and index not in faulty
        ]
        metrics = [values for _, values in weighted]
        self._warn(weighted, problems := _mismatches(metrics))
        if len(weighted) == len(replies) and not (problems or any(map(_any_not_finite, metrics))):
            return None
        return _mean_of_usable(metrics, weight_key)

    def combine(self, replies: ClientMetrics, combine: Callable[[list[int]], _T]) -> _T:
        """Call the app's function for metrics. `combine` takes the indices of the replies.

        It gets all replies first. If it raises, or returns NaN or infinity, it is called again
        without the faulty ones.
        """
        all_indices, metrics = list(range(len(replies))), [values for _, values in replies]
        try:
            result = combine(all_indices)
        except Exception:
            problems = _mismatches(metrics)
            faulty = {index for indices in problems.values() for index in indices}
            faulty |= {index for index in all_indices if _any_not_finite(metrics[index])}
            if not 0 < len(faulty) < len(replies):
                raise
            self._warn(replies, problems)
            return combine([index for index in all_indices if index not in faulty])
        if isinstance(result, MutableMapping) and _any_not_finite(result):
            usable = [index for index in all_indices if not _any_not_finite(metrics[index])]
            second = combine(usable) if 0 < len(usable) < len(replies) else None
            if isinstance(second, Mapping):
                result.update({k: v for k, v in second.items() if _is_not_finite(result.get(k))})
        return result

    def _warn(self, replies: ClientMetrics, problems: Mapping[str, Sequence[int]]) -> None:
        """Warn of each problem, and name the clients whose replies have it."""
        for problem, indices in problems.items():
            clients = [client for index in indices if (client := replies[index][0]) is not None]
            self._tracker.name_clients(clients, problem)


def _any_not_finite(metrics: Metrics) -> bool:
    return any(map(_is_not_finite, metrics.values()))


def _is_not_finite(value: object) -> bool:
    """Whether a metric is NaN or infinite, or is a list with such a number in it."""
    if isinstance(value, list | tuple):
        return any(map(_is_not_finite, value))
    return isinstance(value, float | np.floating) and not math.isfinite(value)


def _mismatches(replies: Sequence[Metrics]) -> dict[str, list[int]]:
    """Find missing, extra and mistyped metrics. Map each problem to the replies' indices."""
    problems: dict[str, list[int]] = {}
    for key in _keys(replies):
        kinds = [_kind(metrics.get(key)) for metrics in replies]
        if len(set(kinds)) == 1:
            continue
        usual = most_common_of(sorted(kinds, key=lambda kind: kind == _ABSENT))
        for index, kind in enumerate(kinds):
            if kind != usual:
                problems.setdefault(_describe(key, kind, usual), []).append(index)
    return problems


def _mean_of_usable(replies: Sequence[Metrics], weight_key: str) -> dict[str, Any]:
    """Take each metric's weighted mean over its finite values of the most common kind."""
    means = {}
    for key in _keys(replies):
        having = [metrics for metrics in replies if key in metrics]
        usual = most_common_of(_kind(metrics[key]) for metrics in having)
        alike = [metrics for metrics in having if _kind(metrics[key]) == usual]
        values = np.array([metrics[key] for metrics in alike], float).T
        is_finite = np.isfinite(values)
        # If no value is finite, all count, and the mean shows that.
        counts = is_finite | ~is_finite.any(axis=-1, keepdims=True)
        weights = counts * np.array([metrics[weight_key] for metrics in alike], float)
        with np.errstate(all="ignore"):
            total = np.where(counts, values * weights, 0).sum(axis=-1)
            means[key] = (total / weights.sum(axis=-1)).tolist()
    means.pop(weight_key, None)
    return means


def _keys(replies: Sequence[Metrics]) -> list[str]:
    return list(dict.fromkeys(key for metrics in replies for key in metrics))


def _kind(value: object) -> str:
    if isinstance(value, list):
        return f"a list of {len(value):,}"
    if isinstance(value, str | bytes):
        return "text"
    return _ABSENT if value is None else _NUMBER


def _describe(key: str, kind: str, usual: str) -> str:
    if kind == _ABSENT:
        return f'left out the metric "{key}"'
    if usual == _ABSENT:
        return f'sent a metric "{key}" that the others do not'
    return f'sent the metric "{key}" as {kind} in place of {usual}'
