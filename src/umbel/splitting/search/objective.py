"""What a search minimises, for dense networks and for graphs alike."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.options import ObjectiveName
from umbel.splitting.plan.timing import DeviceRates, StageLoads
from umbel.units import format_joules, format_seconds

_WORTH_A_REMARK = 0.95


@dataclass(frozen=True, slots=True, eq=False)
class Objective:
    """One of the choices of --objective, with the rates that time and energy need."""

    name: ObjectiveName = "values"
    rates: DeviceRates | None = None

    def terms(
        self, count_loads: Callable[[], StageLoads], values: Ints, memory_cost: Floats
    ) -> Floats:
        """Return the numbers whose maximum is minimised: one for each node, or one in all.

        `values` is each node's Rx + Tx, and `memory_cost` what its memory adds to its traffic.
        """
        if self.name == "values":
            return (values + memory_cost)[:-1]
        loads = count_loads()
        if self.name == "bytes":
            return np.asarray((loads.rx_bytes + loads.tx_bytes).sum(axis=0) + memory_cost)[:-1]
        assert self.rates
        is_time = self.name == "time"
        return np.array([self.rates.seconds(loads) if is_time else self.rates.joules(loads).sum()])

    def balance_remarks(self, balanced: float, unbalanced: float) -> list[str]:
        """Say so if a plan that ignores --imbalance would be clearly better than the one found."""
        if self.name == "values" or not unbalanced < _WORTH_A_REMARK * balanced:
            return []
        now, instead = map(self._describe, (balanced, unbalanced))
        what = "the worst node's bytes" if self.name == "bytes" else f"the {self.name}"
        return [
            f"the balance of the weights costs {self.name}: with --imbalance inf, {what} would "
            f"fall from {now} to {instead} or less"
        ]

    def _describe(self, cost: float) -> str:
        if self.name == "bytes":
            return f"{cost:,.0f}"
        return format_seconds(cost) if self.name == "time" else format_joules(cost)
