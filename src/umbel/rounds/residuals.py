"""Decides when a client must forget the residual that it keeps under `--compress topN%`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from flwr.app import ArrayRecord

from umbel.flower.calls import Fault


class ResidualGenerations:
    """Each call names its client's generation, and a residual of another generation is void.

    A number that only rises needs no acknowledgement: if a call is lost, the next says the same.
    """

    def __init__(self) -> None:
        self.is_in_use = False
        self._models = 0
        self._screened: Counter[int] = Counter()
        self._last_model: list[bytes] | None = None

    def of(self, client: int) -> int:
        """The generation to name in a call to this client."""
        return self._models + self._screened[client]

    def rejected(self, client: int, kind: str, fault: Fault | None) -> None:
        """Void the residual of a client whose update screening has dropped.

        Most of that update is still in the residual. It would come in over the next rounds, in
        pieces that become small enough to pass.
        """
        if self.is_in_use and kind == "train" and fault and fault.cause == "screened":
            self._screened[client] += 1

    def begin_loop(self, arrays: ArrayRecord) -> None:
        """Void all residuals, unless a loop over rounds goes on with the last one's weights.

        Otherwise one fold of a cross-validation would leak into the next.
        """
        if self.is_in_use and self._last_model != [array.data for array in arrays.values()]:
            self._models += 1
        self._last_model = None

    def end_loop(self, arrays: ArrayRecord) -> None:
        """Remember the weights with which a loop over rounds has ended."""
        if self.is_in_use:
            self._last_model = [array.data for array in arrays.values()]

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep."""
        return {"residuals": (self._models, self._screened)} if self.is_in_use else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
        self._models, self._screened = state.get("residuals", (0, Counter()))
        self._last_model = None
