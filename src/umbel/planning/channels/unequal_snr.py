"""The Jensen and retransmit channels, for devices whose mean SNRs differ.

For the upload, the band is shared so that no device is likelier than another to finish last. With
equal SNRs, each function here agrees with the channel's own class.
"""

from functools import lru_cache

import numpy as np

from umbel.arrays import Floats
from umbel.planning.channels import retransmit
from umbel.planning.channels.fading import TransferTime, capacity, rate_at, snr_for

_RATES_TRIED = 6
_TIMES = np.geomspace(1e18, 1e-2, 6000)


def upload(channel: str, load: float, snrs: Floats) -> tuple[TransferTime, Floats]:
    """Return the time of the upload, and each device's share of the band."""
    if channel == "jensen":
        alone = load / capacity(snrs / len(snrs))
        return TransferTime.of([alone.sum()], [1]), alone / alone.sum()
    slowness = (1 / rate_at(snrs[:, None] * retransmit.MARGINS)).sum(axis=0)
    margin = retransmit.cheapest_margins(_attempts(len(snrs)) * slowness[None])
    alone = load / rate_at(snrs * margin)
    return retransmit.repeated_transfer(alone.sum(), margin, len(snrs)), alone / alone.sum()


def multicast(channel: str, load: float, snrs: Floats) -> TransferTime:
    """Return the time of the multicast. The lowest SNR is exponential with mean 1 / sum(1/snr)."""
    if channel == "jensen":
        return TransferTime.of([load / capacity(1 / (1 / snrs).sum())], [1])
    # The best rate lies between that for the weakest device alone and that for K as weak.
    weakest = snrs.min()
    margins = retransmit.cheapest_margins(
        _attempts_up_to(len(snrs)) / rate_at(weakest * retransmit.MARGINS)
    )
    transfers = (
        retransmit.repeated_transfer(load / rate_at(snr), snr / snrs) for snr in weakest * margins
    )
    return min(transfers, key=lambda transfer: transfer.mean)


def single_fade_time(loads: Floats, snrs: Floats, typical_seconds: float) -> TransferTime:
    """Return the true distribution of times on Jensen's channel, with the longest first."""
    edges = typical_seconds * _TIMES
    later = -np.expm1(-(snr_for(loads[:, None] / edges) / snrs[:, None]).sum(axis=0))
    return TransferTime(np.sqrt(edges[1:] * edges[:-1]), np.diff(later), typical_seconds)


@lru_cache(maxsize=1000)
def _attempts(devices: int) -> Floats:
    return retransmit.attempts_on_grid(np.array([devices], float))


@lru_cache(maxsize=1000)
def _attempts_up_to(devices: int) -> Floats:
    return retransmit.attempts_on_grid(np.unique(np.geomspace(1, devices, _RATES_TRIED)))
