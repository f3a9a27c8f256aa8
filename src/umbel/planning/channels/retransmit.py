"""A transfer goes at a fixed rate, and is sent again until a fade lets it through.

At r bit/s/Hz an attempt fails with p = 1 - exp(-(2^r - 1) / snr). The last of K devices needs M
attempts, where P(M > n) = 1 - (1 - p^n)^K. The rate is the one that minimises E[M] / r. Below, a
rate is given by its `margin`, (2^r - 1) / snr, since that fixes p whatever the SNR.
"""

import math
from typing import Any

import numpy as np

from umbel.arrays import Floats
from umbel.planning.channels.fading import FadingChannel, LinkLoad, TransferTime, rate_at

# E[M] / r can have a minimum for each number of attempts, so it is searched on a grid. The best
# margin is at most 1, which it reaches for one device with a low SNR.
_STEP = 0.1
MARGINS = np.exp(np.arange(-20, 0.25, _STEP))
_NEGLIGIBLE = 1e-11
_CHUNK = 2000


class RetransmitChannel(FadingChannel):
    """A channel on which a multicast is repeated until every device has received it once."""

    def mean_seconds(self, loads: Any, snr: Any, devices: Any) -> Floats:
        """Return the length of one attempt times the mean attempts of the last device."""
        means = []
        for part in np.array_split(devices, math.ceil(len(devices) / _CHUNK)):
            margins = best_margins(part, snr)
            means.append(mean_attempts(margins, part) / rate_at(snr * margins))
        seconds: Floats = loads * np.concatenate(means)
        return seconds

    def transfer(self, link: LinkLoad) -> TransferTime:
        """The transfer takes a whole number of attempts, at the best rate."""
        load, snr, devices = link
        (margin,) = best_margins(np.array([devices]), snr)
        return repeated_transfer(load / rate_at(snr * margin), np.array([margin]), devices)


def best_margins(devices: Floats, snr: float) -> Floats:
    """Return the margin of the best rate, for each count of equal devices."""
    return cheapest_margins(attempts_on_grid(devices) / rate_at(snr * MARGINS))


def attempts_on_grid(devices: Floats) -> Floats:
    """Return E[M], with a row for each count of devices and a column for each of MARGINS."""
    return np.column_stack([mean_attempts(margin, devices) for margin in MARGINS])


def mean_attempts(margins: Any, devices: Floats) -> Floats:
    """Return E[M], the sum of P(M > n) over n."""
    powers = _failure_powers(margins, devices.max())
    attempts: Floats = 1 - np.expm1(devices[:, None] * np.log1p(-powers)).sum(axis=1)
    return attempts


def cheapest_margins(costs: Floats) -> Floats:
    """Return the margin that minimises each row, by a parabola through three points of the grid."""
    middle = np.clip(costs.argmin(axis=1), 1, len(MARGINS) - 2)
    left, centre, right = (costs[np.arange(len(costs)), middle + side] for side in (-1, 0, 1))
    shift = (left - right) / np.maximum(2 * (left - 2 * centre + right), 1e-300)
    margins: Floats = MARGINS[middle] * np.exp(_STEP * np.clip(shift, -1, 1))
    return margins


def repeated_transfer(
    attempt_seconds: float, margins: Floats, devices_each: int = 1
) -> TransferTime:
    """Return the time until the last device succeeds. Each margin is that of `devices_each`."""
    powers = _failure_powers(margins, len(margins) * devices_each)
    done = np.exp(devices_each * np.log1p(-powers).sum(axis=0))
    return TransferTime.of(attempt_seconds * np.arange(1, len(done) + 1), np.diff(done, prepend=0))


def _failure_powers(margins: Any, devices: float) -> Floats:
    """Return p^n for n = 1, 2..., up to where the chance that a device is left is negligible."""
    failure = -np.expm1(-np.atleast_1d(margins))
    terms = math.ceil(math.log(_NEGLIGIBLE / devices) / math.log(failure.max()))
    powers: Floats = failure[:, None] ** np.arange(1, terms + 1)
    return powers
