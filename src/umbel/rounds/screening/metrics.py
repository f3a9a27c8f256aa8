"""Finds the metrics that cannot be averaged with the others, and averages without them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import numpy as np
from flwr.app import RecordDict

from umbel.flower.codec.content import legacy_metrics_in, metrics_in
from umbel.flower.patches.aggregation.intake import SentMetrics
from umbel.rounds.screening.checks import OUTLIER_RATIO, commonest, is_amount, outliers_among
from umbel.rounds.tracker import RoundTracker

_T = TypeVar("_T")
Metrics = Mapping[str, Any]

_ABSENT = "absent"
_NUMBER = "a number"


class MetricScreen:
    """An odd metric costs that metric of that client, and never its update or the run."""

    def __init__(self, tracker: RoundTracker) -> None:
        self._tracker = tracker

    def name_not_finite(self, contents: Iterable[tuple[int, RecordDict]]) -> None:
        """Warn of the clients that have NaN or infinity among their metrics."""
        senders = defaultdict(list)
        for client, content in contents:
            for key, value in (*metrics_in(content).items(), *legacy_metrics_in(content).items()):
                if _is_not_finite(value):
                    senders[key].append(client)
        for key, clients in senders.items():
            self._tracker.name_clients(clients, f'sent NaN or infinity in the metric "{key}"')

    def mean_despite_faults(self, replies: SentMetrics, weight_key: str) -> dict[str, Any] | None:
        """The weighted mean of the metrics, or None if Flower's own function will do."""
        weights = {index: metrics.get(weight_key) for index, (_, metrics) in enumerate(replies)}
        if all(weight is None for weight in weights.values()):
            return None  # the fault is the app's, and Flower says so
        odd = {i for i, w in weights.items() if replies[i][0] is not None and not is_amount(w)}
        counts = {i: w for i, w in weights.items() if isinstance(w, int | float) and i not in odd}
        odd |= {i for i in outliers_among(counts) if counts[i] > OUTLIER_RATIO}
        self._name(replies, {f'gave an unusable "{weight_key}"': sorted(odd)})
        weighed = [replies[index] for index, count in counts.items() if count and index not in odd]
        metrics = [values for _, values in weighed]
        self._name(weighed, problems := _unlike_the_others(metrics))
        if len(weighed) == len(replies) and not (problems or any(map(_any_not_finite, metrics))):
            return None
        return _mean_of_the_usable(metrics, weight_key)

    def combine(self, replies: SentMetrics, combine: Callable[[list[int]], _T]) -> _T:
        """Call the app's own function with all replies, and if that goes wrong, without the odd."""
        everyone, metrics = list(range(len(replies))), [values for _, values in replies]
        try:
            result = combine(everyone)
        except Exception:
            problems = _unlike_the_others(metrics)
            odd = {index for indices in problems.values() for index in indices}
            odd |= {index for index in everyone if _any_not_finite(metrics[index])}
            if not 0 < len(odd) < len(replies):
                raise
            self._name(replies, problems)
            return combine([index for index in everyone if index not in odd])
        if isinstance(result, MutableMapping) and _any_not_finite(result):
            sound = [index for index in everyone if not _any_not_finite(metrics[index])]
            second = combine(sound) if 0 < len(sound) < len(replies) else None
            if isinstance(second, Mapping):
                result.update({k: v for k, v in second.items() if _is_not_finite(result.get(k))})
        return result

    def _name(self, replies: SentMetrics, problems: Mapping[str, Sequence[int]]) -> None:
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


def _unlike_the_others(replies: Sequence[Metrics]) -> dict[str, list[int]]:
    """For each metric's problem, the replies that have it, by their index."""
    problems: dict[str, list[int]] = {}
    for key in _keys(replies):
        kinds = [_kind(metrics.get(key)) for metrics in replies]
        if len(set(kinds)) == 1:
            continue
        usual = commonest(sorted(kinds, key=lambda kind: kind == _ABSENT))
        for index, kind in enumerate(kinds):
            if kind != usual:
                problems.setdefault(_describe(key, kind, usual), []).append(index)
    return problems


def _mean_of_the_usable(replies: Sequence[Metrics], weight_key: str) -> dict[str, Any]:
    """Each metric's weighted mean over the replies that have its usual kind, and are finite."""
    means = {}
    for key in _keys(replies):
        having = [metrics for metrics in replies if key in metrics]
        usual = commonest(_kind(metrics[key]) for metrics in having)
        alike = [metrics for metrics in having if _kind(metrics[key]) == usual]
        values = np.array([metrics[key] for metrics in alike], float).T
        is_finite = np.isfinite(values)
        counts = is_finite | ~is_finite.any(axis=-1, keepdims=True)  # all, if none is finite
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
