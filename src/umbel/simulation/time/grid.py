"""The Grid of a simulation with a fleet, where calls take simulated time."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from flwr.app import Message
from flwr.serverapp import Grid

from umbel.flower.app.identity import client_of, describe_run, node_of
from umbel.flower.app.project import Project
from umbel.rounds.network import Arrival
from umbel.rounds.tracker import RoundTracker
from umbel.runtime.grid import UmbelGrid
from umbel.runtime.transport import PendingReply, Transport
from umbel.selection.stragglers import Cutoff
from umbel.simulation.time.network import VirtualNetwork, sizes_by_client


class _Departure(NamedTuple):
    """A message that the app has sent by itself, as far as the time of its reply depends on it."""

    send: int
    at: float
    size_bytes: int
    recipients: int


class FleetGrid(UmbelGrid):
    """Hides the nodes that are offline, and gives each reply a simulated time of arrival.

    The round loop gets those times, and decides when its phase ends. For messages that the app
    sends by itself, the clock moves on to a reply's arrival when the app is handed that reply.
    """

    def __init__(
        self,
        project: Project,
        transport: Transport[Any],
        network: VirtualNetwork,
        tracker: RoundTracker,
    ) -> None:
        super().__init__(describe_run(project), network.clients, transport)
        self._network = network
        self._tracker = tracker
        self._departures: dict[str, _Departure] = {}

    def get_node_ids(self) -> list[int]:
        """The online nodes within Umbel's loop, which can wait for the others, and else all."""
        everyone = super().get_node_ids()
        if not self._tracker.is_looping:
            return everyone
        return [node_of(client) for client in self._network.online().tolist()]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies that have come. Each is handed out once."""
        return self._advance_clock(super().pull_messages(message_ids), None)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Make the calls and wait. A reply that would come after `timeout` is dropped."""
        return self._advance_clock(super().send_and_receive(messages, timeout=timeout), timeout)

    def send_phase(
        self, app_grid: Grid, messages: Sequence[Message], timeout: float | None, cutoff: Cutoff
    ) -> list[Arrival]:
        """Run all of the phase's calls to their end, and work out when each reply would come."""
        sizes = sizes_by_client(messages)
        self._network.remember_states(sizes)
        replies = [a.reply for a in super().send_phase(app_grid, messages, timeout, cutoff)]
        return self._network.arrivals(messages, sizes, replies)

    def _send(self, messages: Iterable[Message], timeout: float | None) -> dict[str, PendingReply]:
        batch = list(messages)
        started = super()._send(batch, timeout)
        if not self._present_phase():
            # Only now is the clock right: the send may have ended a round, which takes time.
            send, at, sizes = self._network.next_send(), self._network.now, sizes_by_client(batch)
            self._departures |= {
                m.message_id: _Departure(send, at, sizes[client_of(m.dst_node_id)], len(batch))
                for m in (message.metadata for message in batch)
            }
        return started

    def _advance_clock(self, replies: list[Message], timeout: float | None) -> list[Message]:
        """Move the clock on to the replies to the app's own sends, and drop the late ones."""
        network, in_time = self._network, []
        for reply in replies:
            if departure := self._departures.pop(reply.metadata.reply_to_message_id, None):
                send, at, size_bytes, recipients = departure
                seconds = network.call_seconds(send, reply, size_bytes, recipients)
                waited = seconds if timeout is None else min(seconds, timeout)
                network.now = max(network.now, at + waited)
                if waited < seconds:
                    self._tracker.dropped(reply, None, has_arrived=False)
                    continue
            in_time.append(reply)
        return in_time
