"""A transfer goes at a fixed rate, and is sent again until a fade lets it through.

At r bit/s/Hz an attempt fails with p = 1 - exp(-(2^r - 1) / snr). The last of K devices needs M
attempts, where P(M > n) = 1 - (1 - p^n)^K. The rate is the one with the least E[M] / r. Below, a
rate is given by its `margin`, (2^r - 1) / snr, since that fixes p whatever the SNR.
"""

import math
from typing import Any

import numpy as np

from umbel.arrays import Floats
from umbel.planning.channels.fading import Channel, Leg, Transfer, rate_at

# E[M] / r can have a minimum for each number of attempts, so it is searched on a grid. The best
# margin is at most 1, which it reaches for one faint device.
_STEP = 0.1
MARGINS = np.exp(np.arange(-20, 0.25, _STEP))
_NEGLIGIBLE = 1e-11
_CHUNK = 2000


class Retransmit(Channel):
    """A multicast is repeated until every device has heard it once."""

    def mean_seconds(self, loads: Any, snr: Any, devices: Any) -> Floats:
        """The length of an attempt, times the attempts of the last device."""
        means = []
        for part in np.array_split(devices, math.ceil(len(devices) / _CHUNK)):
            margins = best_margins(part, snr)
            means.append(mean_attempts(margins, part) / rate_at(snr * margins))
        seconds: Floats = loads * np.concatenate(means)
        return seconds

    def transfer(self, leg: Leg) -> Transfer:
        """A whole number of attempts."""
        load, snr, devices = leg
        (margin,) = best_margins(np.array([devices]), snr)
        return repeated(load / rate_at(snr * margin), np.array([margin]), devices)


def best_margins(devices: Floats, snr: float) -> Floats:
    """For each count of equal devices."""
    return least(attempts_on_grid(devices) / rate_at(snr * MARGINS))


def attempts_on_grid(devices: Floats) -> Floats:
    """E[M], with a row for each count and a column for each margin of the grid."""
    return np.column_stack([mean_attempts(margin, devices) for margin in MARGINS])


def mean_attempts(margins: Any, devices: Floats) -> Floats:
    """E[M], the sum of P(M > n)."""
    powers = _failure_powers(margins, devices.max())
    attempts: Floats = 1 - np.expm1(devices[:, None] * np.log1p(-powers)).sum(axis=1)
    return attempts


def least(costs: Floats) -> Floats:
    """The margin where each row is least, by a parabola through the three nearest of the grid."""
    middle = np.clip(costs.argmin(axis=1), 1, len(MARGINS) - 2)
    left, centre, right = (costs[np.arange(len(costs)), middle + side] for side in (-1, 0, 1))
    shift = (left - right) / np.maximum(2 * (left - 2 * centre + right), 1e-300)
    margins: Floats = MARGINS[middle] * np.exp(_STEP * np.clip(shift, -1, 1))
    return margins


def repeated(attempt_seconds: float, margins: Floats, devices_each: int = 1) -> Transfer:
    """Attempts until the last device is through, where each margin is that of some devices."""
    powers = _failure_powers(margins, len(margins) * devices_each)
    done = np.exp(devices_each * np.log1p(-powers).sum(axis=0))
    return Transfer.of(attempt_seconds * np.arange(1, len(done) + 1), np.diff(done, prepend=0))


def _failure_powers(margins: Any, devices: float) -> Floats:
    """p^n for n from 1 on, until no device is likely to be left."""
    failure = -np.expm1(-np.atleast_1d(margins))
    terms = math.ceil(math.log(_NEGLIGIBLE / devices) / math.log(failure.max()))
    powers: Floats = failure[:, None] ** np.arange(1, terms + 1)
    return powers
