"""The paper's Section V: what any assignment costs each node, in values."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from umbel.splitting.arrays import Ints
from umbel.splitting.plan.placement import WeightPlacement


@dataclass(frozen=True, slots=True, eq=False)
class ValueCosts:
    """For one forward pass. Each array has an entry for each node, and a last for the sink."""

    rx: Ints
    tx: Ints
    weights: Ints
    neurons: Ints

    @classmethod
    def of(cls, placement: WeightPlacement) -> Self:
        """Count them."""
        stages = [stage for level in placement.levels for stage in (level.sums, level.values)]
        return cls(
            rx=np.sum([stage.rx for stage in stages], axis=0),
            tx=np.sum([stage.tx for stage in stages], axis=0),
            weights=placement.held.sum(axis=0),
            neurons=np.sum([level.touches.sum(axis=1) for level in placement.levels], axis=0),
        )

    @property
    def communication(self) -> Ints:
        """Cost_comm(p)."""
        return self.rx + self.tx

    @property
    def memory(self) -> Ints:
        """Cost_mem(p)."""
        return self.weights + self.neurons

    def objective(self, memory_weight: float) -> float:
        """The cost of Section III: that of the worst node. The sink is not a node."""
        return float((self.communication + memory_weight * self.memory)[:-1].max())


def round_cost(number: float) -> float:
    """A cost as it is shown: whole if it can be, and without the noise of rounding."""
    return int(number) if float(number).is_integer() else round(number, 9)
