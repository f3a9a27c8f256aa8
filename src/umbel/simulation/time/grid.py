"""The Grid of a simulated fleet."""

from collections.abc import Iterable
from typing import NamedTuple

from flwr.app import Message

from umbel.flower.app.identity import client_of, describe_run, node_of
from umbel.flower.app.project import Project
from umbel.rounds.tracker import RoundTracker
from umbel.runtime.grid import Courier, UmbelGrid
from umbel.simulation.time.network import VirtualNetwork, sizes_by_client


class _Departure(NamedTuple):
    send: int
    at: float
    size_bytes: int
    recipients: int


class FleetGrid(UmbelGrid):
    """Hides the nodes that are offline, and times the messages that an app sends by itself.

    For those, the clock moves on to a reply's arrival when the app is handed that reply.
    """

    def __init__(
        self, project: Project, courier: Courier, network: VirtualNetwork, tracker: RoundTracker
    ) -> None:
        super().__init__(describe_run(project), network.clients, courier)
        self._network = network
        self._tracker = tracker
        self._departures: dict[str, _Departure] = {}

    def get_node_ids(self) -> list[int]:
        """Within Umbel's loop, the nodes that are online. Only it can wait for the others."""
        everyone = super().get_node_ids()
        if not self._tracker.is_looping:
            return everyone
        return [node_of(client) for client in self._network.online().tolist()]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Start the calls, and return the ids with which to pull their replies."""
        batch, at = list(messages), self._network.now - self._network.own_seconds
        ids = super().push_messages(batch)
        self._departures |= self._depart(batch, at)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies that have come. Each is handed out once."""
        return self._arrive(super().pull_messages(message_ids), self._departures)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Make the calls and wait."""
        batch, at = list(messages), self._network.now - self._network.own_seconds
        replies = super().send_and_receive(batch, timeout=timeout)
        return self._arrive(replies, self._depart(batch, at), timeout)

    def _depart(self, messages: list[Message], at: float) -> dict[str, _Departure]:
        if self._network.is_exchanging:
            return {}
        at += self._network.own_seconds  # the send may have ended a round, and waits for that
        send, sizes = self._network.next_send(), sizes_by_client(messages)
        return {
            m.message_id: _Departure(send, at, sizes[client_of(m.dst_node_id)], len(messages))
            for m in (message.metadata for message in messages)
        }

    def _arrive(
        self,
        replies: list[Message],
        departures: dict[str, _Departure],
        timeout: float | None = None,
    ) -> list[Message]:
        network, in_time = self._network, []
        for reply in replies:
            if departure := departures.pop(reply.metadata.reply_to_message_id, None):
                send, at, size_bytes, recipients = departure
                seconds = network.call_seconds(send, reply, size_bytes, recipients)
                waited = seconds if timeout is None else min(seconds, timeout)
                network.now = max(network.now, at + waited)
                if waited < seconds:
                    self._tracker.dropped(reply, None, has_arrived=False)
                    continue
            in_time.append(reply)
        return in_time
