"""Kinds of device, and the individual devices that are drawn at random from them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats
from umbel.fleet.schedules import Schedule


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceKind:
    """One `[[device]]` of a fleet file. docs/fleet.md explains the fields."""

    name: str
    count: int = 1
    is_counted: bool = False
    """Whether the section has a `count`. Only such kinds scale with `--clients`."""
    example_seconds: float | None = None
    evaluation_seconds: float | None = None
    overhead_seconds: float | None = None
    warmup_seconds: float | None = None
    speed: float = 1.0
    compute_spread: float = 0.0
    ram_bytes: int | None = None
    flash_bytes: int | None = None
    uplink_bps: float = math.inf
    downlink_bps: float = math.inf
    link_spread: float = 0.0
    snr_up_db: float | None = None
    snr_down_db: float | None = None
    """Only `umbel plan` uses the two SNRs."""
    latency_steps: tuple[tuple[float, float], ...] = ((0.0, 0.0),)
    """Pairs of (simulated start time, round trip), both in seconds and sorted by time."""
    latency_spread: float = 0.0
    jitter_seconds: float = 0.0
    loss: float = 0.0
    availability: float = 1.0
    """The chance of being online. With a schedule, its mean over the time and the devices."""
    schedule: Schedule | None = None
    dropout: float = 0.0
    traits: Mapping[str, object] = field(default_factory=dict)

    def latency_at(self, moment: float) -> float:
        """The round trip of the device's own link at a simulated time."""
        return max(step for step in self.latency_steps if step[0] <= moment)[1]

    def summary(self, moment: float) -> dict[str, object]:
        """The fields for `FleetSummary`, at a simulated time. An unlimited rate is None."""
        shown = self.figures() | {"latency_seconds": self.latency_at(moment)}
        shown["schedule"] = self.schedule and self.schedule.summary()
        del shown["is_counted"], shown["latency_steps"]
        return {name: None if value == math.inf else value for name, value in shown.items()}

    def figures(self) -> dict[str, object]:
        """The fields by name, with a schedule as its description."""
        values = {part.name: getattr(self, part.name) for part in fields(self)}
        return values | {"schedule": self.schedule and self.schedule.description()}


@dataclass(frozen=True, slots=True, kw_only=True)
class Devices:
    """The figures of every node, as arrays that are indexed by partition id."""

    kind: NDArray[np.intp]
    example_seconds: Floats
    """NaN where the fleet gives a `speed` instead."""
    evaluation_seconds: Floats
    """The time to evaluate one example. NaN where it is to be derived from the training time."""
    overhead_seconds: Floats
    warmup_seconds: Floats
    speed: Floats
    uplink_bps: Floats
    downlink_bps: Floats
    latency_factor: Floats
    jitter_seconds: Floats
    loss: Floats
    availability: Floats
    dropout: Floats

    @classmethod
    def draw(cls, kinds: Sequence[DeviceKind], seed: int) -> Self:
        """Draw each kind's devices. A spread is the sigma of a lognormal around the given value."""
        kind = np.repeat(np.arange(len(kinds)), [k.count for k in kinds])

        def each(name: str) -> Floats:
            return np.array([getattr(k, name) for k in kinds], float)[kind]

        normal = np.random.default_rng(seed).standard_normal((len(kind), 3))
        slowness = np.exp(each("compute_spread") * normal[:, 0])
        bandwidth = np.exp(each("link_spread") * normal[:, 1])
        return cls(
            kind=kind,
            example_seconds=each("example_seconds") * slowness,
            evaluation_seconds=each("evaluation_seconds") * slowness,
            overhead_seconds=np.nan_to_num(each("overhead_seconds")),
            warmup_seconds=np.nan_to_num(each("warmup_seconds")),
            speed=each("speed") / slowness,
            uplink_bps=each("uplink_bps") * bandwidth,
            downlink_bps=each("downlink_bps") * bandwidth,
            latency_factor=np.exp(each("latency_spread") * normal[:, 2]),
            jitter_seconds=each("jitter_seconds"),
            loss=each("loss"),
            availability=each("availability"),
            dropout=each("dropout"),
        )


def snr_both_ways(fields: dict[str, Any]) -> dict[str, Any]:
    """Replace the field `snr` with `snr_up_db` and `snr_down_db`, unless those are given too."""
    snr = fields.pop("snr", None)
    return fields if snr is None else {"snr_up_db": snr, "snr_down_db": snr} | fields


def apportion(counts: Sequence[int], total: int) -> list[int]:
    """Scale counts to a new total, by the largest remainder method."""
    before = sum(counts)
    shares = [divmod(count * total, before) for count in counts]
    by_remainder = sorted(range(len(counts)), key=lambda i: -shares[i][1])
    raised = set(by_remainder[: total - sum(whole for whole, _ in shares)])
    return [whole + (i in raised) for i, (whole, _) in enumerate(shares)]
