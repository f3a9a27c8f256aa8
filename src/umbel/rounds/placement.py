"""Applies the aggregator policy: moves the role to a better-placed node, and waits for nodes."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from umbel.errors import RunError
from umbel.rounds.network import Network
from umbel.rounds.tracker import RoundTracker
from umbel.selection.aggregator import AggregatorRole, review_aggregator
from umbel.units import format_seconds

_MAX_PAUSES = 1000


class AggregatorPlacement:
    """Keeps the aggregator where it reaches the others well. `on_move` is called after a move."""

    def __init__(
        self,
        threshold_seconds: float,
        network: Network,
        tracker: RoundTracker,
        on_move: Callable[[], None],
    ) -> None:
        self.handover_bytes: Callable[[], int] = int
        """Returns the size of the model and the strategy's state, which a successor is sent."""
        self._threshold_seconds = threshold_seconds
        self._network = network
        self._tracker = tracker
        self._on_move = on_move
        self._slow_looks = 0

    def review(self) -> bool:
        """Move the role if the latencies call for it, and say whether it has moved."""
        network, tracker = self._network, self._tracker
        if (present := network.aggregator) is None:
            return False
        means, role = network.mean_latencies(), AggregatorRole(present, self._slow_looks)
        node, self._slow_looks = review_aggregator(
            role, means, network.possible_aggregators(), self._threshold_seconds
        )
        if node == present:
            return False
        before, after = (
            f"{network.describe(n)[0]} ({_latency(means[n])})" for n in (present, node)
        )
        text = f"the aggregator moves from {before} to {after}"
        size_bytes = self.handover_bytes() if node in network.online() else 0
        network.hand_over(node, size_bytes, text)
        if network.aggregator != node:
            return False
        tracker.moved(size_bytes)
        self._on_move()
        tracker.notify(text, topic=(text, tracker.number), is_warning=False)
        return True

    def await_nodes(self, count: int) -> None:
        """Wait until this many nodes are online. In the loop, a cut-off aggregator is moved."""
        network, peak_online = self._network, 0
        for _ in range(_MAX_PAUSES):
            if (peak_online := max(peak_online, len(network.online()))) >= count:
                return
            if not (self._tracker.is_looping and self.review()):
                network.pause(count)
                self._tracker.notify(
                    f"fewer than the {count:,} nodes that the strategy needs are online, "
                    "so rounds wait for more",
                    is_warning=False,
                )
        raise RunError(
            f"the strategy waits for {count:,} nodes, but no more than {peak_online:,} are ever "
            "online at once; lower its minimum, or mend the fleet"
        )

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep."""
        return {"slow_looks": self._slow_looks}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
        self._slow_looks = state["slow_looks"]


def _latency(seconds: float) -> str:
    return f"mean latency {format_seconds(seconds)}" if seconds < math.inf else "cut off"
