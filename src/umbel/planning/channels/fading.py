"""The formulas of Rayleigh fading, in which the SNR is exponential, and the channels' base class.

In this package, `snr` is a mean ratio of powers, not decibels. A `load` is a number of bits divided
by the whole bandwidth, which gives the seconds that a transfer takes at 1 bit/s/Hz.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from scipy.special import exp1

from umbel.arrays import Floats as Floats

_MAX_EXPONENT = 500.0  # exp() overflows a little above 700
_ASYMPTOTIC_SERIES = [(-1) ** n * math.factorial(n) for n in range(8)]


def power_ratio(decibels: Any) -> Any:
    """Convert decibels to a ratio of powers: 10 dB is 10, and 20 dB is 100."""
    return 10 ** (decibels / 10)


def capacity(snr: Any) -> Any:
    """The mean of log2(1 + SNR), in bit/s/Hz: exp(1/m) E1(1/m) / ln 2 for the mean m (eq. 8)."""
    inverse = np.minimum(1 / snr, _MAX_EXPONENT)
    low_snr_series = snr * np.polynomial.polynomial.polyval(snr, _ASYMPTOTIC_SERIES)
    return np.where(
        inverse < _MAX_EXPONENT, np.exp(inverse) * exp1(inverse), low_snr_series
    ) / math.log(2)


def outage(rate: Any, snr: Any) -> Any:
    """Return the probability that a fade cannot carry `rate` bit/s/Hz."""
    return -np.expm1(-snr_for(rate) / snr)


def snr_for(rate: Any) -> Any:
    """The SNR that just carries `rate` bit/s/Hz (eq. 6)."""
    return np.expm1(np.minimum(rate, 500) * math.log(2))


def rate_at(snr: Any) -> Any:
    """The bit/s/Hz that an SNR carries (eq. 6)."""
    return np.log1p(snr) / math.log(2)


class TransferTime(NamedTuple):
    """The probability distribution of the time of one upload or multicast."""

    seconds: Floats
    chances: Floats
    mean: float
    """The mean that a plan uses. On Jensen's channel it is a lower bound on the true one."""

    @classmethod
    def of(cls, seconds: Any, chances: Any) -> "TransferTime":
        """Build a distribution, and compute its mean."""
        return cls(np.asarray(seconds), np.asarray(chances), float(np.dot(seconds, chances)))

    def with_fixed_delays(self, latency: float, other_seconds: float) -> "TransferTime":
        """Add a latency, and also wait for wired devices, which take `other_seconds`."""
        return TransferTime.of(np.maximum(self.seconds + latency, other_seconds), self.chances)


class LinkLoad(NamedTuple):
    """One direction of a round: equal devices each transfer `load`, and the last one decides."""

    load: float
    snr: float
    devices: int


class FadingChannel(ABC):
    """Devices upload in separate bands, and receive a multicast in the whole band."""

    @abstractmethod
    def transfer(self, link: LinkLoad) -> TransferTime:
        """Return the distribution of the time until the last device is done."""

    @abstractmethod
    def mean_seconds(self, loads: Any, snr: Any, devices: Any) -> Floats:
        """Return the mean times of many link loads at once, given as arrays."""

    def multicast_link(self, snr: float, devices: Any) -> tuple[Any, Any]:
        """Return the SNR and the count of devices of a `LinkLoad` that models a multicast."""
        return snr, devices
