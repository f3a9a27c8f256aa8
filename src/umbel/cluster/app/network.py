"""Shows the cluster's nodes and measured links to the round loop and to the ServerApp."""

import math
import statistics
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from umbel.arrays import Floats
from umbel.cluster.app.ipc import ClusterSnapshot, TransferLeadership, Waiting
from umbel.cluster.app.transport import ClusterTransport
from umbel.flower.app.identity import describe_run, node_of
from umbel.flower.app.project import Project
from umbel.rounds.network import Network
from umbel.rounds.tracker import RoundTracker
from umbel.runtime.grid import OpenPhase, UmbelGrid
from umbel.runtime.transport import PendingReply
from umbel.selection.history import ClientHistory, Clients
from umbel.units import format_some


class ClusterNetwork(Network):
    """The real network, as the node's latest snapshot has it.

    A node that is online when a phase begins counts as online until the next phase. Otherwise a
    strategy could count the nodes, and then find fewer to sample from.

    Args:
        me: This node's partition.
        tell_node: Passes a message to the node's own process.
        ask_node: Does the same, and waits for its `Ack`.
    """

    clients_outlive_server = True

    def __init__(
        self, me: int, tell_node: Callable[[object], None], ask_node: Callable[[object], None]
    ) -> None:
        super().__init__(0)
        self.aggregator = me
        self.while_waiting: Callable[[], object] = int
        """Is called now and then while too few nodes are online."""
        self._tell_node = tell_node
        self._ask_node = ask_node
        self._online_in_phase: frozenset[int] = frozenset()

    def connect(self, transport: ClusterTransport) -> None:
        """Start to follow the cluster, once this node has become the aggregator."""
        self.transport = transport
        self.clients = len(transport.snapshot.names)

    def describe(self, client: int) -> tuple[str, Mapping[str, object]]:
        """A node's name."""
        return self.transport.snapshot.names[client], {}

    def online(self) -> Clients:
        """The nodes that are online, or were when this phase began."""
        online = self._online_in_phase | self.transport.snapshot.online
        return np.array(sorted(client for client in online if client < self.clients), np.intp)

    def possible_aggregators(self) -> Clients:
        """The voters that could take the role."""
        successors = self.transport.snapshot.successors
        if not self.transport.may_hand_over:
            successors &= {self.aggregator}
        return np.array(sorted(successors), np.intp)

    def begin_phase(self, min_nodes: int) -> None:
        """Wait for the nodes now, or a strategy that takes them all would count too few."""
        self.transport.min_nodes, self._online_in_phase = min_nodes, frozenset()
        self.await_nodes(max(min_nodes, 1))

    def await_nodes(self, count: int) -> None:
        """Return once this many nodes are online."""
        transport, told = self.transport, None
        while len(self._online_in_phase | (snapshot := transport.snapshot).online) < count:
            if (text := _describe_shortage(snapshot, count)) != told:
                self._tell_node(Waiting(told := text))
            with transport.changed:
                transport.changed.wait_for(lambda: transport.snapshot is not snapshot)
            if transport.snapshot.online == snapshot.online:
                self.while_waiting()
        if told:
            transport.stopwatch.discard_lap()
            self._tell_node(Waiting(None))
        self._online_in_phase |= snapshot.online
        self.clients = len(snapshot.names)

    def probed(self, history: ClientHistory, number: int) -> ClientHistory:
        """The history, with the latency to the aggregator that each client has measured."""
        figures = [
            (link.rtt_seconds, link.jitter_seconds, link.loss)
            if link and link.loss < 1
            else (math.nan,) * 3
            for link in self.transport.snapshot.links[: self.clients]
        ]
        return history.with_links(*np.array(figures).T)

    def mean_latencies(self) -> Floats:
        """Each node's mean round trip to the others."""
        return np.array(self.transport.snapshot.mean_seconds)

    def guess_busy_seconds(self, model_bytes: int, count: int) -> Floats:
        """Each node's measured training time, or the median for one that has not trained yet."""
        seconds = self.transport.snapshot.train_seconds[: self.clients]
        usual = statistics.median([known for known in seconds if known] or [1.0])
        return np.array([known or usual for known in seconds])

    def hand_over(self, node: int, size_bytes: int, reason: str) -> None:
        """Offer the role to a node. This returns only if that node does not take it."""
        self._ask_node(TransferLeadership(node, reason))
        self.transport.stopwatch.discard_lap()

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep."""
        return {"clients": self.clients, "folds": self.folds}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
        with self.transport.changed:  # a newer roster is on its way
            self.transport.changed.wait_for(
                lambda: len(self.transport.snapshot.names) >= state["clients"]
            )
        self.clients = len(self.transport.snapshot.names)
        self.folds = state.get("folds", False)  # optional in format 1


class ClusterGrid(UmbelGrid):
    """Lists the nodes that are online, as Flower does."""

    def __init__(self, project: Project, network: ClusterNetwork, tracker: RoundTracker) -> None:
        super().__init__(describe_run(project), 0, network.transport, tracker)
        self._network = network

    def _online_nodes(self) -> list[int]:
        network = self._network
        if self._tracker.is_in_custom_phase:
            network.await_nodes(0)  # the app may itself be waiting for a node that is being added
        online = (
            network.online().tolist()
            if self._tracker.is_looping
            else network.transport.snapshot.online
        )
        return [node_of(client) for client in sorted(online)]

    def _present_phase(self) -> OpenPhase | None:
        """What another thread of the app sends is its own, and must be committed as such."""
        phase = super()._present_phase()
        return phase if phase and phase.thread is threading.current_thread() else None

    def _withdraw(self, pending: PendingReply) -> None:
        self._network.transport.withdraw(pending)

    def _collecting(self) -> AbstractContextManager[None]:
        return self._network.transport.waiting()

    def _has_client(self, client: int) -> bool:
        return 0 <= client < len(self._network.transport.snapshot.names)


def _describe_shortage(snapshot: ClusterSnapshot, count: int) -> str:
    text = f"for nodes: the strategy needs {count}, and has {len(snapshot.online)}"
    if away := [snapshot.names[client] for client in sorted(snapshot.members - snapshot.online)]:
        text += f" (not {format_some(away)})"
    if count > len(snapshot.members):
        text += "; add more with `umbel cluster add`"
    return text
