"""The cluster as the round loop's network."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from umbel.arrays import Floats
from umbel.cluster.app.ipc import ClusterSnapshot, TransferLeadership, Waiting
from umbel.cluster.app.transport import ClusterTransport
from umbel.flower.app.identity import describe_run, node_of
from umbel.flower.app.project import Project
from umbel.rounds.network import Arrival, Network
from umbel.rounds.tracker import RoundTracker
from umbel.runtime.grid import UmbelGrid
from umbel.selection.history import ClientHistory, Clients
from umbel.selection.stragglers import Cutoff
from umbel.units import format_some


class ClusterNetwork(Network):
    """It takes the cluster as it is when a phase begins, so a strategy counts what it samples."""

    clients_outlive_server = True

    def __init__(
        self, me: int, tell: Callable[[object], None], ask: Callable[[object], None]
    ) -> None:
        super().__init__(0)
        self.aggregator = me
        self.while_waiting: Callable[[], object] = int
        """Is called now and then while too few nodes are online."""
        self._tell = tell
        self._ask = ask
        self._counted: frozenset[int] = frozenset()

    def connect(self, courier: ClusterTransport) -> None:
        """Begin the term."""
        self.courier = courier
        self.clients = len(courier.scene.names)

    def describe(self, client: int) -> tuple[str, Mapping[str, object]]:
        """A node's name."""
        return self.courier.scene.names[client], {}

    def online(self) -> Clients:
        """The nodes that are online, or were when this phase began."""
        online = self._counted | self.courier.scene.online
        return np.array(sorted(client for client in online if client < self.clients), np.intp)

    def awake(self) -> Clients:
        """The voters that could take the role."""
        successors = self.courier.scene.successors
        if not self.courier.may_hand_over:
            successors &= {self.aggregator}
        return np.array(sorted(successors), np.intp)

    def begin_phase(self, min_nodes: int) -> None:
        """Wait first, or a strategy that takes all nodes would count too few, and leave one out."""
        self.courier.min_nodes, self._counted = min_nodes, frozenset()
        self.await_nodes(max(min_nodes, 1))

    def await_nodes(self, count: int) -> None:
        """Return once this many nodes are online."""
        courier, told = self.courier, None
        while len(self._counted | (scene := courier.scene).online) < count:
            if (text := _lack(scene, count)) != told:
                self._tell(Waiting(told := text))
            with courier.changed:
                courier.changed.wait_for(lambda: courier.scene is not scene)
            if courier.scene.online == scene.online:
                self.while_waiting()
        if told:
            courier.stopwatch.discard_lap()
            self._tell(Waiting(None))
        self._counted |= scene.online
        self.clients = len(scene.names)

    def probed(self, history: ClientHistory, number: int) -> ClientHistory:
        """What each client has measured to the aggregator: the aggregator's column of the table."""
        figures = [
            (link.rtt_seconds, link.jitter_seconds, link.loss)
            if link and link.loss < 1
            else (math.nan,) * 3
            for link in self.courier.scene.links[: self.clients]
        ]
        return history.with_links(*np.array(figures).T)

    def mean_latencies(self) -> Floats:
        """Each node's mean round trip to the others."""
        return np.array(self.courier.scene.mean_seconds)

    def guess_busy_seconds(self, model_bytes: int, count: int) -> Floats:
        """From the nodes' profiles. One that has not trained yet is taken to be usual."""
        seconds = self.courier.scene.train_seconds[: self.clients]
        usual = statistics.median([known for known in seconds if known] or [1.0])
        return np.array([known or usual for known in seconds])

    def hand_over(self, node: int, size_bytes: int, reason: str) -> None:
        """This returns only if the other node does not take the role."""
        self._ask(TransferLeadership(node, reason))
        self.courier.stopwatch.discard_lap()

    def exchange(
        self, grid: Grid, messages: Sequence[Message], timeout: float | None, cutoff: Cutoff
    ) -> list[Arrival]:
        """Send messages, and gather the replies that come before `cutoff`."""
        watched = self.courier.watched
        watched.cutoff, watched.errands = cutoff, []
        try:
            replies = grid.send_and_receive(messages, timeout=timeout)
        finally:
            watched.cutoff = None
        errands = {errand.metadata.message_id: errand for errand in watched.errands}
        return [
            Arrival(reply, errand.seconds, is_cut_off=errand.is_cut_off)
            if (errand := errands.get(reply.metadata.reply_to_message_id))
            else Arrival(reply, 0.0)  # the app's own Grid has made it up
            for reply in replies
        ]

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep."""
        return {"clients": self.clients}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
        with self.courier.changed:  # a newer roster is on its way
            self.courier.changed.wait_for(lambda: len(self.courier.scene.names) >= state["clients"])
        self.clients = len(self.courier.scene.names)


class ClusterGrid(UmbelGrid):
    """Lists the nodes that are online, as Flower does."""

    def __init__(self, project: Project, network: ClusterNetwork, tracker: RoundTracker) -> None:
        super().__init__(describe_run(project), 0, network.courier)
        self._network = network
        self._tracker = tracker

    def get_node_ids(self) -> list[int]:
        """In the order of their partitions."""
        network = self._network
        online = (
            network.online().tolist() if self._tracker.is_looping else network.courier.scene.online
        )
        return [node_of(client) for client in sorted(online)]

    def _has_client(self, client: int) -> bool:
        return 0 <= client < len(self._network.courier.scene.names)


def _lack(scene: ClusterSnapshot, count: int) -> str:
    text = f"for nodes: the strategy needs {count}, and has {len(scene.online)}"
    if away := [scene.names[client] for client in sorted(scene.members - scene.online)]:
        text += f" (not {format_some(away)})"
    return text + "; add more with `umbel cluster add`" * (count > len(scene.members))
