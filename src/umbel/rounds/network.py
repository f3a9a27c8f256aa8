"""What the round loop knows of the network between the server and its clients."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Message

from umbel.arrays import Floats
from umbel.flower.app.identity import client_of
from umbel.flower.calls import Fault
from umbel.selection.history import ClientHistory, Clients


class Arrival(NamedTuple):
    """A reply, and how long after its message was sent it reaches the server."""

    reply: Message
    seconds: float = 0.0
    lost: Fault | None = None
    """Set if the client dropped out or its TTL passed, so that the server gets only an error."""
    is_cut_off: bool = False
    """Whether the wait ended after `seconds` with the call still running. `reply` is an error."""

    @property
    def client(self) -> int:
        """The client that was called."""
        return client_of(self.reply.metadata.src_node_id)


class Network:
    """A network on which every node is online and nothing takes time.

    The simulator's subclass has a fleet's devices and links, and the cluster's has the real ones.
    """

    clients_outlive_server = False
    """Whether the clients remember their calls when the ServerApp has to go on from a checkpoint.
    A round must then be repeated with the very same messages."""

    def __init__(self, clients: int) -> None:
        self.clients = clients
        self.aggregator: int | None = None
        """The node that runs the ServerApp, or None for a server that is not a node."""
        self.folds = True
        """Whether replies are added up in fixed point. A run that began without goes on without."""

    @property
    def now(self) -> float | None:
        """The simulated time in seconds, if there is one."""
        return None

    @property
    def is_timed(self) -> bool:
        """Whether calls take the time of devices and links, simulated or real."""
        return self.now is not None or self.clients_outlive_server

    def describe(self, client: int) -> tuple[str, Mapping[str, object]]:
        """A node's name and traits."""
        return str(client), {}

    def online(self) -> Clients:
        """The nodes that the aggregator can reach now."""
        return np.arange(self.clients)

    def possible_aggregators(self) -> Clients:
        """The nodes that could take the aggregator's role, even if it cannot reach them."""
        return self.online()

    def pause(self, count: int) -> None:
        """Let time pass for other nodes to come online, of which `count` are needed."""

    def begin_phase(self, min_nodes: int) -> None:
        """Called before a strategy that needs this many nodes chooses among them."""

    def probed(self, history: ClientHistory, number: int) -> ClientHistory:
        """The history, updated with each client's latency to the aggregator in this round."""
        return history

    def mean_latencies(self) -> Floats:
        """Each node's mean round trip to the others."""
        return np.zeros(self.clients)

    def guess_busy_seconds(self, model_bytes: int, count: int) -> Floats:
        """How long each node should take to train and transfer, if `count` clients are called."""
        return np.ones(self.clients)

    def hand_over(self, node: int, size_bytes: int, reason: str) -> None:
        """Send the model and the strategy's state to a node, which then is the aggregator."""
        self.aggregator = node

    def end_phase(self, seconds: float, unfinished: Collection[int]) -> None:
        """Called when the server stops waiting, `seconds` after it sent the phase's messages."""

    def take_link_share(self) -> dict[str, float]:
        """If known, the "link_share": how much of this round's training calls was transfers."""
        return {}

    def end_round(self) -> None:
        """Called when a round's work is done, and only its commit is left."""

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
