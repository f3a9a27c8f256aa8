"""The 95th percentile of a whole run, from the distributions of its transfers."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import log1p, ndtri

from umbel.arrays import Floats
from umbel.planning.channels.fading import TransferTime

QUANTILE = 0.95

_BINS = 1 << 15
_MAX_EXACT_ROUNDS = 20_000
_DAMPING = 16.0


def percentile(transfers: Sequence[TransferTime], rounds: int, *, has_mean: bool = True) -> float:
    """Return the time within which `rounds` of each transfer end in 95% of runs."""
    if not has_mean:
        return _heavy_tailed(transfers, rounds)
    mean = rounds * sum(t.mean for t in transfers)
    deviation = math.sqrt(rounds * sum(t.chances @ (t.seconds - t.mean) ** 2 for t in transfers))
    if rounds > _MAX_EXACT_ROUNDS or deviation <= 1e-9 * mean:
        return float(mean + ndtri(QUANTILE) * deviation)
    return _within(transfers, rounds, max(mean - 12 * deviation, 0), mean + 30 * deviation)


def _heavy_tailed(transfers: Sequence[TransferTime], rounds: int) -> float:
    """Without a finite mean one long transfer dominates, so search for an upper limit first."""
    if all(len(transfer.seconds) == 1 for transfer in transfers):  # no device is a radio
        return rounds * sum(transfer.mean for transfer in transfers)
    high = 0.0
    for seconds, chances, _ in transfers:  # the longest come first
        rare = seconds[np.searchsorted(np.cumsum(chances), (1 - QUANTILE) / 2 / rounds)]
        high += float(rare + rounds * np.minimum(seconds, rare) @ chances)
    while (found := _within(transfers, rounds, 0, 2 * high, is_cut=True)) > 1.2 * high:
        high *= 2
    return found


def _within(
    transfers: Sequence[TransferTime], rounds: int, low: float, high: float, *, is_cut: bool = False
) -> float:
    """Find the percentile by a circular convolution over the times from `low` to `high`.

    Either all sums lie in that range, or `is_cut` damps those that would wrap around.
    """
    step = (high - low) / _BINS
    decay = _DAMPING / _BINS * is_cut
    exponent = np.zeros(_BINS // 2 + 1, complex)
    for transfer in transfers:
        exponent += _log_spectrum(transfer.seconds / step, transfer.chances, decay)
    chances = np.fft.irfft(np.exp(rounds * exponent)) * np.exp(decay * np.arange(_BINS))
    first = math.floor(low / step)
    reached = np.cumsum(np.roll(chances, -(first % _BINS))) >= QUANTILE
    return step * (first + int(reached.argmax())) if reached.any() else math.inf


def _log_spectrum(places: Floats, chances: Floats, decay: float) -> np.ndarray:
    """Return the log of a distribution's FFT. Each time goes to two bins, to keep the mean."""
    below, above = np.divmod(places, 1)
    bins, weights = np.r_[below, below + 1], np.r_[chances * (1 - above), chances * above]
    missing = weights @ -np.expm1(-decay * bins)
    moved = bins > 0
    # Computing the transform minus 1 directly keeps enough digits for 1e12 rounds.
    damped = (weights * np.exp(-decay * bins))[moved]
    spectrum = np.fft.rfft(np.bincount((bins[moved] % _BINS).astype(int), damped, _BINS))
    with np.errstate(divide="ignore"):
        logarithm: np.ndarray = log1p(spectrum - damped.sum() - missing)
    return logarithm
