"""What both kinds of pilots share: the counts to try, interpolation, and ranges of uncertainty."""

from collections.abc import Sequence

import numpy as np

from umbel.arrays import Floats
from umbel.planning.results import NEAR_BEST, Evidence, Pilot

PLAUSIBLE_CURVES = 400
"""How many curves are drawn within the pilots' errors, to estimate the uncertainty."""
_RANGE_QUANTILES = (0.05, 0.95)


def geometric_counts(max_count: int, step: float) -> list[int]:
    """Return counts from 1 to `max_count`, each about `step` times the one before."""
    counts = {round(step**power) for power in range(int(np.log(max_count) / np.log(step)) + 1)}
    return sorted({count for count in counts if count * step**0.4 < max_count} | {1, max_count})


def interpolate(counts: Floats, tried_counts: Sequence[int], values: Floats) -> Floats:
    """Interpolate the values measured at `tried_counts` to all `counts`, by power laws."""
    joined: Floats = np.exp(np.interp(np.log(counts), np.log(tried_counts), np.log(values)))
    return joined


def summarize_evidence(
    pilots: Sequence[Pilot], counts: Sequence[int], seconds: Floats, best: int
) -> Evidence:
    """Summarise how sure the advice is.

    `seconds` has a row for each plausible curve, and `best` is the recommended column.
    """
    first, last = np.quantile(seconds.argmin(axis=1), _RANGE_QUANTILES, method="nearest").tolist()
    low, high = np.quantile(seconds[:, best], _RANGE_QUANTILES).tolist()
    return Evidence(
        pilots=tuple(sorted(pilots, key=lambda pilot: (pilot.devices, pilot.seed))),
        devices_range=(counts[min(first, best)], counts[max(last, best)]),
        seconds_range=(low, high),
        confidence=float(np.mean(seconds[:, best] <= NEAR_BEST * seconds.min(axis=1))),
    )
