"""What the round loop knows of the way to its clients."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from umbel.flower.app.identity import client_of
from umbel.flower.calls import Fault
from umbel.selection.history import ClientHistory, Clients, Floats
from umbel.selection.stragglers import Cutoff


class Arrival(NamedTuple):
    """A reply, and how long after the send it comes."""

    reply: Message
    seconds: float
    lost: Fault | None = None
    """Why the aggregator does not get the reply, but only learns that there is none."""
    is_cut_off: bool = False
    """The wait ended after `seconds` with this call still running, and `reply` is an error."""

    @property
    def client(self) -> int:
        """Its sender."""
        return client_of(self.reply.metadata.src_node_id)


class Network:
    """As it stands, a network on which all are online and nothing takes time.

    A subclass gives it a clock, and links that can be probed.
    """

    clients_outlive_server = False
    """Whether the clients remember their calls when the ServerApp has to go on from a checkpoint.
    A round must then be repeated with the very same messages."""

    def __init__(self, clients: int) -> None:
        self.clients = clients
        self.now: float | None = None
        self.aggregator: int | None = None
        """The node that has the role, or None for a server that is not a node."""

    def describe(self, client: int) -> tuple[str, Mapping[str, object]]:
        """A node's name and traits."""
        return str(client), {}

    def online(self) -> Clients:
        """The nodes that can be reached now."""
        return np.arange(self.clients)

    def awake(self) -> Clients:
        """The nodes that are running, whether or not the aggregator reaches them."""
        return self.online()

    def pause(self) -> None:
        """Let enough time pass for other nodes to come online."""

    def begin_phase(self, min_nodes: int) -> None:
        """Hear that a strategy, which needs this many nodes, is about to choose among them."""

    def probed(self, history: ClientHistory, number: int) -> ClientHistory:
        """The history, with what the probes of the aggregator gave for this round."""
        return history

    def mean_latencies(self) -> Floats:
        """Each node's mean round trip to the others."""
        return np.zeros(self.clients)

    def guess_busy_seconds(self, model_bytes: int, count: int) -> Floats:
        """How long each node's profile says that it would train and transfer, as one of `count`."""
        return np.ones(self.clients)

    def hand_over(self, node: int, size_bytes: int, reason: str) -> None:
        """Send the model and the strategy's state to a node. It has the role if that works."""
        self.aggregator = node

    def exchange(
        self, grid: Grid, messages: Sequence[Message], timeout: float | None, cutoff: Cutoff
    ) -> list[Arrival]:
        """Send messages and gather replies, at least until `cutoff`. `close` must follow."""
        return [Arrival(reply, 0.0) for reply in grid.send_and_receive(messages, timeout=timeout)]

    def close(self, seconds: float, stopped: Collection[int]) -> None:
        """End the exchange this long after its send. The `stopped` clients never finished."""

    def end_round(self) -> None:
        """Hear that a round's work is done, and that only its commit is left."""

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
