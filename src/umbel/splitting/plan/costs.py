"""What a placement costs each node, counted in values as in Section V of the paper."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from umbel.splitting.arrays import Ints
from umbel.splitting.plan.placement import WeightPlacement


@dataclass(frozen=True, slots=True, eq=False)
class ValueCosts:
    """The costs of one forward pass. Each array has an entry for each node, and then the sink."""

    rx: Ints
    tx: Ints
    weights: Ints
    neurons: Ints

    @classmethod
    def of(cls, placement: WeightPlacement) -> Self:
        """Count the costs of a placement."""
        stages = [stage for level in placement.levels for stage in (level.sums, level.values)]
        return cls(
            rx=np.sum([stage.rx for stage in stages], axis=0),
            tx=np.sum([stage.tx for stage in stages], axis=0),
            weights=placement.held.sum(axis=0),
            neurons=np.sum([level.touches.sum(axis=1) for level in placement.levels], axis=0),
        )

    @property
    def communication(self) -> Ints:
        """The values that each node receives and sends: the paper's Cost_comm(p)."""
        return self.rx + self.tx

    @property
    def memory(self) -> Ints:
        """The weights and neurons that each node keeps: the paper's Cost_mem(p)."""
        return self.weights + self.neurons

    def objective(self, memory_weight: float) -> float:
        """Return the cost of the worst node, as in Section III. The sink is not counted."""
        return float((self.communication + memory_weight * self.memory)[:-1].max())


def round_cost(number: float) -> float:
    """Prepare a cost for display: an int if it is whole, and otherwise without rounding noise."""
    return int(number) if float(number).is_integer() else round(number, 9)
