"""Block fading: a transfer spans blocks of one coherence time, each at the rate of its own fade.

If F(t) is the probability that one device is done by t, the mean time of the last of K devices is
the integral of 1 - F^K. In this file, time is counted in blocks, and a `payload` in units of what
one block carries at 1 bit/s/Hz.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from umbel.arrays import Floats
from umbel.planning.channels.fading import (
    FadingChannel,
    LinkLoad,
    TransferTime,
    capacity,
    outage,
    rate_at,
)

_MAX_EXACT_BLOCKS = 32
_BINS_PER_BLOCK = 40
_DAMPING = 20.0


@dataclass(frozen=True, slots=True)
class BlockFadingChannel(FadingChannel):
    """In each block, a multicast goes at the rate of the device with the deepest fade (eq. 15)."""

    coherence_seconds: float

    def mean_seconds(self, loads: Any, snr: Any, devices: Any) -> Floats:
        """Compute one integral for each count of devices."""
        links = np.column_stack(np.broadcast_arrays(loads, snr, devices)).tolist()
        return np.array([self.transfer(LinkLoad(*link)).mean for link in links])

    def transfer(self, link: LinkLoad) -> TransferTime:
        """Assume that the transfer starts at the beginning of a block."""
        times, done = _done_by(link.load / self.coherence_seconds, link.snr)
        middles = (times[1:] + times[:-1]) / 2
        return TransferTime.of(self.coherence_seconds * middles, np.diff(done**link.devices))

    def multicast_link(self, snr: float, devices: Any) -> tuple[Any, Any]:
        """The minimum of K exponential SNRs is exponential too, with a Kth of the mean."""
        return snr / devices, 1


def _done_by(payload: float, snr: float) -> tuple[Floats, Floats]:
    """Return a grid of times in blocks, and F at each of them, rising from 0 to 1."""
    blocks = payload / float(capacity(snr))
    times, done = (_convolved if blocks < _MAX_EXACT_BLOCKS else _fitted)(payload, snr, blocks)
    done = np.maximum.accumulate(np.clip(done, 0, 1))
    return np.r_[times[0], times, times[-1]], np.r_[0, done, 1]


def _convolved(payload: float, snr: float, blocks: float) -> tuple[Floats, Floats]:
    """For few blocks, convolve what the whole blocks carry, and then add a part of one more."""
    bins = _BINS_PER_BLOCK * math.ceil(blocks + 3)
    carried = (np.arange(bins) + 0.5) * payload / bins
    one_block = np.diff(outage(np.linspace(0, payload, bins + 1), snr))
    # Sums past the payload would wrap around in the transform; the damping makes them vanish.
    damping = np.exp(-_DAMPING * np.arange(bins) / (4 * bins))
    # A bin stands for its middle, so each block is half a bin more than its index.
    spectrum = np.fft.rfft(np.convolve(one_block, [0.5, 0.5])[:bins] * damping, 4 * bins)
    whole = math.ceil(blocks + 8 * math.sqrt(blocks) + 16)
    later = np.cumprod(np.broadcast_to(spectrum, (whole, len(spectrum))), axis=0)
    spectra = np.fft.rfft(one_block * damping, 4 * bins) * np.vstack(
        [np.ones_like(spectrum), later]
    )
    sums = np.fft.irfft(spectra)[:, :bins] / damping
    earliest = min(payload / float(rate_at(40 * snr)), 0.5)
    parts = np.linspace(0, 1, 33)[1:]
    if blocks < 4:  # then a small part of a good block can be enough
        parts = np.union1d(parts, np.geomspace(earliest / 8, 1, 400))
    waiting = np.vstack(
        [outage(payload / parts, snr), sums @ outage((payload - carried)[:, None] / parts, snr)]
    )
    return (np.arange(len(waiting))[:, None] + parts).ravel(), 1 - waiting.ravel()


def _fitted(payload: float, snr: float, blocks: float) -> tuple[Floats, Floats]:
    """For many blocks, approximate their sum by a gamma distribution with the same 3 moments."""
    from scipy.stats import pearson3

    deviation, skewness = _shape(snr)
    reach = deviation * math.sqrt(blocks)
    times = np.linspace(max(blocks - 8 * reach, 1), blocks + 9 * reach + 10, 300)
    whole, part = np.divmod(times, 1)
    variance, third = whole + part**2, whole + part**3
    shortfall = (blocks - times) / (deviation * np.sqrt(variance))
    return times, pearson3.sf(shortfall, skewness * third / variance**1.5)


def _shape(snr: float) -> tuple[float, float]:
    """Return the relative standard deviation and the skewness of what one block carries."""
    fades = np.geomspace(1e-12, 50, 300)
    weights = fades * np.exp(-fades)
    errors = rate_at(snr * fades) / capacity(snr) - 1
    variance, third = (np.average(errors**power, weights=weights) for power in (2, 3))
    return math.sqrt(variance), third / variance**1.5
