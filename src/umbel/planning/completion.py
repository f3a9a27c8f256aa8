"""The completion time of equal devices, phase by phase (eqs. 9 to 17)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from umbel.arrays import Floats
from umbel.errors import InputError
from umbel.planning.channels.blocks import Blocks
from umbel.planning.channels.fading import Channel, Leg, Transfer, capacity, power_ratio
from umbel.planning.channels.jensen import Jensen
from umbel.planning.channels.retransmit import Retransmit
from umbel.planning.percentile import percentile
from umbel.planning.results import Timing
from umbel.planning.scenario import Scenario


def channel_of(scenario: Scenario) -> Channel:
    """The model that the scenario names."""
    if scenario.channel == "blocks":
        return Blocks(scenario.coherence_seconds)
    return Jensen() if scenario.channel == "jensen" else Retransmit()


class EqualDevices:
    """What a round costs at each of these counts, however many rounds there are."""

    def __init__(self, scenario: Scenario, counts: Sequence[int]) -> None:
        self.scenario = scenario
        self.counts = np.array(counts, float)
        self._channel = channel_of(scenario)
        shard = -(-scenario.examples // np.array(counts))
        band, snr = scenario.bandwidth_hz / self.counts, power_ratio(scenario.snr_down_db)
        self.distribute = shard * scenario.example_bits / (band * capacity(snr))
        self.compute = scenario.compute_cost_seconds * shard / scenario.local_accuracy
        self.upload, self.multicast = (
            self._channel.mean_seconds(*leg) for leg in self.legs(self.counts)
        )

    def seconds(self, rounds: Floats) -> Floats:
        """Eq. 17, given the rounds at each count."""
        total: Floats = self.distribute + rounds * (self.compute + self.upload + self.multicast)
        return total

    def curve(self, rounds: Floats) -> tuple[Timing, ...]:
        """The same, with its phases."""
        phases = (rounds * phase for phase in (self.compute, self.upload, self.multicast))
        return tuple(timings(self.counts, rounds, self.distribute, *phases))

    def transfers(self, devices: int) -> list[Transfer]:
        """The upload and the multicast of one round."""
        return [self._channel.transfer(leg) for leg in self.legs(devices)]

    def legs(self, devices: Any) -> tuple[Leg, Leg]:
        """The upload and the multicast, for one count or for many."""
        scenario = self.scenario
        up, down = power_ratio(scenario.snr_up_db), power_ratio(scenario.snr_down_db)
        return (
            Leg(scenario.update_bits * devices / scenario.bandwidth_hz, up, devices),
            Leg(
                scenario.model_bits / scenario.bandwidth_hz, *self._channel.audience(down, devices)
            ),
        )


@contextmanager
def refusing_overflow() -> Iterator[None]:
    """Blame the figures for a failure that follows an overflow. Many overflows do no harm."""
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
    """One for each count, from the whole time of each of the four phases."""
    totals = np.sum(phases, axis=0)
    if not np.all(totals < 1e100):
        raise InputError("these figures give a time of over 1e100 s; look at their units")
    for count, number, *seconds in np.column_stack([counts, rounds, totals, *phases]).tolist():
        yield Timing(int(count), int(number) if number.is_integer() else number, *seconds)


def slow_run_seconds(timing: Timing, transfers: Sequence[Transfer], scenario: Scenario) -> float:
    """The 95th percentile of the completion time. Only the transfers in its rounds vary."""
    rounds = max(round(timing.rounds), 1)
    varying = percentile(transfers, rounds, has_mean=scenario.channel != "jensen")
    return timing.distribute_seconds + timing.compute_seconds + varying * timing.rounds / rounds
