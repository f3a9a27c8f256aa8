"""What many plausible curves say about the count that is recommended."""

from collections.abc import Sequence

import numpy as np

from umbel.arrays import Floats
from umbel.planning.results import NEAR_BEST, Evidence, Pilot

DRAWS = 400
_MIDDLE = (0.05, 0.95)


def ladder(most: int, step: float) -> list[int]:
    """Counts from 1 to `most`, each about `step` times the one before."""
    counts = {round(step**power) for power in range(int(np.log(most) / np.log(step)) + 1)}
    return sorted({count for count in counts if count * step**0.4 < most} | {1, most})


def between(counts: Floats, rungs: Sequence[int], values: Floats) -> Floats:
    """Join the values at the rungs by power laws."""
    joined: Floats = np.exp(np.interp(np.log(counts), np.log(rungs), np.log(values)))
    return joined


def weigh(pilots: Sequence[Pilot], counts: Sequence[int], seconds: Floats, best: int) -> Evidence:
    """`seconds` has a row for each draw, and `best` is the column that is recommended."""
    fewest, most = np.quantile(seconds.argmin(axis=1), _MIDDLE, method="nearest").tolist()
    low, high = np.quantile(seconds[:, best], _MIDDLE).tolist()
    return Evidence(
        pilots=tuple(sorted(pilots, key=lambda pilot: (pilot.devices, pilot.seed))),
        devices_range=(counts[min(fewest, best)], counts[max(most, best)]),
        seconds_range=(low, high),
        confidence=float(np.mean(seconds[:, best] <= NEAR_BEST * seconds.min(axis=1))),
    )
