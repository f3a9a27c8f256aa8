"""Rayleigh fading, in which each SNR is exponential, and what all channel models have in common.

An SNR here is a mean ratio of powers, not decibels. A load is bits divided by the whole band.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from scipy.special import exp1

from umbel.arrays import Floats as Floats

_OVERFLOWS = 500.0
_ASYMPTOTIC_SERIES = [(-1) ** n * math.factorial(n) for n in range(8)]


def power_ratio(decibels: Any) -> Any:
    """10 dB is 10, and 20 dB is 100."""
    return 10 ** (decibels / 10)


def capacity(snr: Any) -> Any:
    """The mean of log2(1 + SNR), in bit/s/Hz: exp(1/m) E1(1/m) / ln 2 for the mean m (eq. 8)."""
    inverse = np.minimum(1 / snr, _OVERFLOWS)
    faint = snr * np.polynomial.polynomial.polyval(snr, _ASYMPTOTIC_SERIES)
    return np.where(inverse < _OVERFLOWS, np.exp(inverse) * exp1(inverse), faint) / math.log(2)


def outage(rate: Any, snr: Any) -> Any:
    """The chance that a fade cannot carry `rate` bit/s/Hz."""
    return -np.expm1(-snr_for(rate) / snr)


def snr_for(rate: Any) -> Any:
    """The SNR that just carries `rate` bit/s/Hz (eq. 6)."""
    return np.expm1(np.minimum(rate, 500) * math.log(2))


def rate_at(snr: Any) -> Any:
    """The bit/s/Hz that an SNR carries (eq. 6)."""
    return np.log1p(snr) / math.log(2)


class Transfer(NamedTuple):
    """The times that a phase of a round can take, with their chances."""

    seconds: Floats
    chances: Floats
    mean: float
    """What a plan counts with."""

    @classmethod
    def of(cls, seconds: Any, chances: Any) -> "Transfer":
        """One whose mean is finite."""
        return cls(np.asarray(seconds), np.asarray(chances), float(np.dot(seconds, chances)))

    def beside(self, latency: float, other_seconds: float) -> "Transfer":
        """With a latency, and waiting also for devices that take a fixed time."""
        return Transfer.of(np.maximum(self.seconds + latency, other_seconds), self.chances)


class Leg(NamedTuple):
    """One direction of a round: equal devices each have this load, and the last decides."""

    load: float
    snr: float
    devices: int


class Channel(ABC):
    """Devices upload in bands of their own, and hear a multicast in the whole band."""

    @abstractmethod
    def transfer(self, leg: Leg) -> Transfer:
        """How long it can take."""

    @abstractmethod
    def mean_seconds(self, loads: Any, snr: Any, devices: Any) -> Floats:
        """The means of many legs at once."""

    def audience(self, snr: float, devices: Any) -> tuple[Any, Any]:
        """The SNR and the devices of the leg that a multicast amounts to."""
        return snr, devices
