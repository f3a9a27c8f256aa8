"""Repeats timed runs, and summarises their results."""

import statistics
import sys
from collections.abc import Callable, Mapping

from benchmarks.runners import Timing

Samples = dict[str, list[Timing]]


def in_turn(runs: Mapping[str, Callable[[], Timing]], repeats: int) -> Samples:
    """Alternate the runs, so that changes in the machine's speed affect all of them alike."""
    samples: Samples = {label: [] for label in runs}
    for _ in range(repeats):
        for label, run in runs.items():
            samples[label].append(timing := run())
            print(f"{label}: {timing.whole:.1f} s, {timing.steady:.2f} s a round", file=sys.stderr)
    return samples


def median(runs: list[Timing], figure: str) -> float:
    """Return the median of the attribute named `figure` over the runs."""
    return float(statistics.median(getattr(run, figure) for run in runs))


def spread(runs: list[Timing], figure: str) -> str:
    """Format the median and the range of the attribute named `figure` as a table cell."""
    values = [getattr(run, figure) for run in runs]
    digits = 1 if min(values) >= 5 else 2
    if len(values) == 1:
        return f"{values[0]:.{digits}f} (one run)"
    return (
        f"{median(runs, figure):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
    )
