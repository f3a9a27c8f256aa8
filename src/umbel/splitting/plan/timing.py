"""The time and the energy of one inference, from each device's speed and radio.

All nodes share one channel, and a stage begins when the one before has ended everywhere.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field

from umbel.splitting.arrays import Floats, Ints
from umbel.validation import InputModel

OPERATIONS_PER_SECOND = 1e9
"""The multiply-accumulates that a device with a `speed` of 1 does in a second."""

_Positive = Annotated[float, Field(gt=0)]
_NotNegative = Annotated[float, Field(ge=0)]


class SplitDevice(InputModel):
    """What a fleet says of a node's processor and radio. A rate of None is unlimited."""

    speed: _Positive
    uplink_bps: _Positive | None
    downlink_bps: _Positive | None
    latency_seconds: _NotNegative
    loss: Annotated[float, Field(ge=0, le=1)]
    cpu_mw: _NotNegative
    tx_mw: _NotNegative
    rx_mw: _NotNegative


class StageLoads(NamedTuple):
    """Tables with a row for each stage, and a column for each node and then the sink."""

    operations: Ints
    rx_bytes: Ints
    tx_bytes: Ints


@dataclass(frozen=True, slots=True, eq=False)
class DeviceRates:
    """What each node, and then the sink, spends on an operation and on a byte."""

    operation_seconds: Floats
    rx_seconds: Floats
    tx_seconds: Floats
    latency_seconds: Floats
    watts: Floats
    """A row each for computing, receiving and sending."""

    @classmethod
    def of(cls, devices: Sequence[SplitDevice]) -> Self:
        """Work out the rates. The sink is on mains, and sends as fast as all nodes can receive."""

        def each(key: str, missing: float = 0) -> Floats:
            return np.array([getattr(device, key) or missing for device in devices], float)

        # A lost packet is sent again. A link that loses nearly all is as good as down.
        bits = 8 / np.maximum(1 - each("loss"), 1e-3)
        rx_seconds = bits / each("downlink_bps", math.inf)
        return cls(
            operation_seconds=np.append(1 / (OPERATIONS_PER_SECOND * each("speed")), 0),
            rx_seconds=np.append(rx_seconds, 0),
            tx_seconds=np.append(bits / each("uplink_bps", math.inf), rx_seconds.max()),
            latency_seconds=np.append(each("latency_seconds"), 0),
            watts=np.pad([each("cpu_mw"), each("rx_mw"), each("tx_mw")], ((0, 0), (0, 1))) / 1000,
        )

    def seconds(self, loads: StageLoads) -> float:
        """Add up, for each stage: the slowest computation, the time on air, and one round trip."""
        computing = (loads.operations * self.operation_seconds).max(axis=1)
        receiving = (loads.rx_bytes * self.rx_seconds).max(axis=1)
        on_air = np.maximum(loads.tx_bytes @ self.tx_seconds, receiving)
        waiting = ((loads.rx_bytes + loads.tx_bytes > 0) * self.latency_seconds).max(axis=1)
        return float((computing + on_air + waiting).sum())

    def joules(self, loads: StageLoads) -> Floats:
        """Return each node's energy for computing, receiving and sending. Waiting is free."""
        rates = self.operation_seconds, self.rx_seconds, self.tx_seconds
        return np.asarray((np.sum(loads, axis=1) * rates * self.watts).sum(axis=0))
