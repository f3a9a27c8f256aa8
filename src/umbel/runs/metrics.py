"""What a metric's name says of it: which way is better, and how much it tells of a run."""

import re
from collections import Counter
from collections.abc import Iterable

from umbel.runs.target import SOURCES

Metric = tuple[str, str]
"""A metric's source, such as "train", and its name."""

_RISING = {"accuracy", "acc", "auc", "auroc", "f1", "precision", "recall", "r2", "iou", "dice"}
_FALLING = {"loss", "error", "mse", "rmse", "mae", "gap", "perplexity", "wer"}


def direction(metric: Metric) -> int:
    """Return 1 if higher is better, -1 if lower is, and 0 if the metric's name does not tell."""
    words = set(re.split(r"[^a-z0-9]+", metric[1].lower()))
    return bool(words & _RISING) - bool(words & _FALLING)


def rank_metrics(reported: Iterable[Iterable[Metric]]) -> list[Metric]:
    """Return the metrics that some runs report, with the most informative first.

    That is one which most runs report, whose direction is known, and which is not from training.
    """
    runs = Counter(metric for metrics in reported for metric in metrics)

    def rank(metric: Metric) -> tuple[int, bool, bool, int, int]:
        source, sign = metric[0], direction(metric)
        return -runs[metric], not sign, source == "train", -sign, source_rank(source)

    return sorted(runs, key=rank)


def source_rank(source: str) -> int:
    """The place of a source in the order of preference."""
    return SOURCES.index(source) if source in SOURCES else len(SOURCES)
