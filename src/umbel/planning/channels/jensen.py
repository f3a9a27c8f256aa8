"""The paper's channel: a transfer goes at the rate of one fade, however deep that is.

The mean time is then infinite, and Jensen's inequality gives a figure below it (eq. 19).
"""

from typing import Any

import numpy as np

from umbel.arrays import Floats
from umbel.planning.channels.fading import Channel, Leg, Transfer, capacity, rate_at

# The fade of the unluckiest device, as a share of its mean. The deepest stands for all below it.
_EDGES = np.geomspace(1e-18, 40, 6000)
_FADES = np.sqrt(_EDGES[1:] * _EDGES[:-1])
_CHANCES = np.diff(-np.expm1(-_EDGES))


class Jensen(Channel):
    """The least of K SNRs is exponential too, with a Kth of the mean."""

    def mean_seconds(self, loads: Any, snr: Any, devices: Any) -> Floats:
        """Eqs. 13 to 15, with eq. 19 applied to the slowest device."""
        seconds: Floats = loads / capacity(snr / devices)
        return seconds

    def transfer(self, leg: Leg) -> Transfer:
        """The true times, beside Jensen's figure for their mean."""
        load, weakest = leg.load, leg.snr / leg.devices
        return Transfer(load / rate_at(weakest * _FADES), _CHANCES, float(load / capacity(weakest)))
