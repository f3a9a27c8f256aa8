"""`--check`: verifies the formulas of the retransmit and blocks channels by drawing every fade."""

import math

import numpy as np

from umbel.arrays import Floats
from umbel.errors import InputError
from umbel.planning.channels.fading import LinkLoad, capacity, power_ratio, rate_at
from umbel.planning.channels.retransmit import best_margins
from umbel.planning.completion.equal import EqualDevices
from umbel.planning.completion.percentile import QUANTILE
from umbel.planning.results import MonteCarlo, Timing

_FADES = 20_000_000
_MIN_ROUNDS, _MAX_ROUNDS = 100, 1_000_000
_RUNS = 4000
_MAX_RESAMPLED = 5000


def monte_carlo(devices: EqualDevices, timing: Timing, seed: int) -> MonteCarlo:
    """Simulate many single rounds, and resample whole runs from them."""
    scenario, count = devices.scenario, timing.devices
    if scenario.channel == "jensen":
        raise InputError("--check needs --channel retransmit or blocks; jensen's mean is infinite")
    rng = np.random.default_rng(seed)
    links, block = devices.links(count), scenario.coherence_seconds
    is_blocks = scenario.channel == "blocks"
    fades = count * sum(
        2 + (link.load / block / capacity(link.snr) if is_blocks else 0) for link in links
    )
    if (size := min(int(_FADES / fades), _MAX_ROUNDS)) < _MIN_ROUNDS:
        raise InputError(f"--check would draw {fades:.2g} fades for one round, which is too many")
    upload, multicast = links
    if is_blocks:
        down = power_ratio(scenario.snr_down_db)
        sent = _blocks(rng, size * count, upload.load / block, upload.snr, 1)
        heard = _blocks(rng, size, multicast.load / block, down, count)
        rounds = block * (sent.reshape(size, count).max(axis=1) + heard)
    else:
        rounds = _retransmitted(rng, size, upload) + _retransmitted(rng, size, multicast)
    fixed, mean = timing.distribute_seconds + timing.compute_seconds, float(rounds.mean())
    length = min(max(round(timing.rounds), 1), _MAX_RESAMPLED)
    runs = [rng.choice(rounds, length).mean() for _ in range(_RUNS)]
    excess = (float(np.quantile(runs, QUANTILE)) - mean) * math.sqrt(length / timing.rounds)
    return MonteCarlo(
        rounds=size,
        seconds=fixed + timing.rounds * mean,
        standard_error_seconds=timing.rounds * float(rounds.std()) / math.sqrt(size),
        p95_seconds=fixed + timing.rounds * (mean + excess),
    )


def _retransmitted(rng: np.random.Generator, size: int, link: LinkLoad) -> Floats:
    """Draw the seconds of `size` transfers on the retransmit channel."""
    rate = float(rate_at(link.snr * best_margins(np.array([link.devices]), link.snr)[0]))
    attempts, waiting = np.zeros(size * link.devices), np.arange(size * link.devices)
    while len(waiting):
        attempts[waiting] += 1
        waiting = waiting[rate_at(rng.exponential(link.snr, len(waiting))) < rate]
    seconds: Floats = link.load / rate * attempts.reshape(size, -1).max(axis=1)
    return seconds


def _blocks(
    rng: np.random.Generator, size: int, payload: float, snr: float, receivers: int
) -> Floats:
    """Draw the blocks that `size` transfers take, each at the rate of its worst receiver."""
    blocks, left, waiting = np.zeros(size), np.full(size, payload), np.arange(size)
    while len(waiting):
        carried = rate_at(rng.exponential(snr, (receivers, len(waiting))).min(axis=0))
        blocks[waiting] += np.minimum(left / carried, 1)
        is_short = carried < left
        waiting, left = waiting[is_short], (left - carried)[is_short]
    return blocks
