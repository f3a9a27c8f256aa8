"""The paper's channel: a whole transfer goes at the rate of a single fade, however deep.

The true mean time is then infinite, and Jensen's inequality gives a lower bound on it (eq. 19).
"""

from typing import Any

import numpy as np

from umbel.arrays import Floats
from umbel.planning.channels.fading import FadingChannel, LinkLoad, TransferTime, capacity, rate_at

# A grid of the slowest device's SNR, as a share of its mean. Still deeper fades are left out.
_EDGES = np.geomspace(1e-18, 40, 6000)
_FADES = np.sqrt(_EDGES[1:] * _EDGES[:-1])
_CHANCES = np.diff(-np.expm1(-_EDGES))


class JensenChannel(FadingChannel):
    """The slowest of K devices has an exponential SNR too, with a Kth of the mean."""

    def mean_seconds(self, loads: Any, snr: Any, devices: Any) -> Floats:
        """Eqs. 13 to 15, with eq. 19 applied to the slowest device."""
        seconds: Floats = loads / capacity(snr / devices)
        return seconds

    def transfer(self, link: LinkLoad) -> TransferTime:
        """Return the true distribution, with Jensen's bound in place of its mean."""
        load, weakest = link.load, link.snr / link.devices
        return TransferTime(
            load / rate_at(weakest * _FADES), _CHANCES, float(load / capacity(weakest))
        )
