"""The completion time of equal devices, phase by phase (eqs. 9 to 17)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from umbel.arrays import Floats
from umbel.errors import InputError
from umbel.planning.channels.blocks import BlockFadingChannel
from umbel.planning.channels.fading import (
    FadingChannel,
    LinkLoad,
    TransferTime,
    capacity,
    power_ratio,
)
from umbel.planning.channels.jensen import JensenChannel
from umbel.planning.channels.retransmit import RetransmitChannel
from umbel.planning.completion.percentile import percentile
from umbel.planning.results import Timing
from umbel.planning.scenario import Scenario


def channel_of(scenario: Scenario) -> FadingChannel:
    """Return the channel model that the scenario names."""
    if scenario.channel == "blocks":
        return BlockFadingChannel(scenario.coherence_seconds)
    return JensenChannel() if scenario.channel == "jensen" else RetransmitChannel()


class EqualDevices:
    """The time of each phase of a round on equal devices, for each of `counts`."""

    def __init__(self, scenario: Scenario, counts: Sequence[int]) -> None:
        self.scenario = scenario
        self.counts = np.array(counts, float)
        self._channel = channel_of(scenario)
        shard = -(-scenario.examples // np.array(counts))
        band, snr = scenario.bandwidth_hz / self.counts, power_ratio(scenario.snr_down_db)
        self.distribute = shard * scenario.example_bits / (band * capacity(snr))
        self.compute = scenario.compute_cost_seconds * shard / scenario.local_accuracy
        self.upload, self.multicast = (
            self._channel.mean_seconds(*link) for link in self.links(self.counts)
        )

    def seconds(self, rounds: Floats) -> Floats:
        """Return the completion time (eq. 17), given the rounds at each count."""
        total: Floats = self.distribute + rounds * (self.compute + self.upload + self.multicast)
        return total

    def curve(self, rounds: Floats) -> tuple[Timing, ...]:
        """Return the completion time and its phases, given the rounds at each count."""
        phases = (rounds * phase for phase in (self.compute, self.upload, self.multicast))
        return tuple(timings(self.counts, rounds, self.distribute, *phases))

    def transfers(self, devices: int) -> list[TransferTime]:
        """Return the distributions of one round's upload and multicast."""
        return [self._channel.transfer(link) for link in self.links(devices)]

    def links(self, devices: Any) -> tuple[LinkLoad, LinkLoad]:
        """Return the loads of the upload and the multicast, for one count or an array of them."""
        scenario = self.scenario
        up, down = power_ratio(scenario.snr_up_db), power_ratio(scenario.snr_down_db)
        return (
            LinkLoad(scenario.update_bits * devices / scenario.bandwidth_hz, up, devices),
            LinkLoad(
                scenario.model_bits / scenario.bandwidth_hz,
                *self._channel.multicast_link(down, devices),
            ),
        )


@contextmanager
def refusing_overflow() -> Iterator[None]:
    """Turn an error that follows an overflow into an InputError. Overflows alone do no harm."""
    overflows: list[str] = []
    try:
        with np.errstate(all="call", under="ignore", call=lambda kind, _: overflows.append(kind)):
            yield
    except (ValueError, ArithmeticError) as error:
        if overflows or isinstance(error, ArithmeticError):
            raise InputError(
                "these figures are too large or too small to compute with; look at their units"
            ) from None
        raise


def timings(counts: Floats, rounds: Floats, *phases: Floats) -> Iterator[Timing]:
    """Yield a `Timing` for each count, from the total time of each of the four phases."""
    totals = np.sum(phases, axis=0)
    if not np.all(totals < 1e100):
        raise InputError("these figures give a time of over 1e100 s; look at their units")
    for count, number, *seconds in np.column_stack([counts, rounds, totals, *phases]).tolist():
        yield Timing(int(count), int(number) if number.is_integer() else number, *seconds)


def p95_seconds_of(timing: Timing, transfers: Sequence[TransferTime], scenario: Scenario) -> float:
    """Return the 95th percentile of the completion time. Only the rounds' transfers are random."""
    rounds = max(round(timing.rounds), 1)
    varying = percentile(transfers, rounds, has_mean=scenario.channel != "jensen")
    return timing.distribute_seconds + timing.compute_seconds + varying * timing.rounds / rounds
