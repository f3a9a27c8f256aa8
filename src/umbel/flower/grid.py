"""Flower's `Grid`, over anything that can carry messages to clients."""

import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Protocol

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from umbel.flower.client import set_message_id
from umbel.flower.identity import client_of, node_of
from umbel.flower.waiting import WaitDetector

PendingReply = Future[Message | None]
"""Comes to None if the sender's timeout passed."""


class Courier(Protocol):
    """Carries messages to clients."""

    def send(self, messages: Sequence[Message], timeout: float | None) -> list[PendingReply]:
        """Start the calls. Each is allowed `timeout` seconds, or its TTL if that is shorter."""


class UmbelGrid(Grid):
    """A thread-safe Grid that hands back replies in the order of their clients."""

    def __init__(self, run: Run, clients: int, courier: Courier) -> None:
        self._run = run
        self._courier = courier
        self._node_ids = [node_of(client) for client in range(clients)]
        self._numbers = itertools.count(1)
        self._pushed: dict[str, PendingReply] = {}
        self._waiting = WaitDetector(clients)

    def set_run(self, run: Run) -> None:
        """Set the run that `run` describes."""
        self._run = run

    @property
    def run(self) -> Run:
        """The run."""
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        """The older way to construct a message."""
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        """All nodes, in the order of their partitions."""
        self._waiting.asked_for_nodes()
        return self._node_ids.copy()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Start the calls, and return the ids with which to pull their replies."""
        started = self._send(messages, timeout=None)
        self._pushed.update(started)
        return list(started)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies that have come. Each is handed out once."""
        self._waiting.did_other_work()
        done = [key for key in message_ids if (p := self._pushed.get(key)) and p.done()]
        return _in_client_order(p for key in sorted(done) if (p := self._pushed.pop(key, None)))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Make the calls and wait. A client that runs for longer than `timeout` gives no reply."""
        pending = self._send(messages, timeout).values()
        wait(pending)
        return _in_client_order(pending)

    def _send(self, messages: Iterable[Message], timeout: float | None) -> dict[str, PendingReply]:
        self._waiting.did_other_work()
        batch = list(messages)
        for message in batch:
            self._check(message)
        ids = [f"{next(self._numbers):016d}" for _ in batch]
        for message, message_id in zip(batch, ids, strict=True):
            set_message_id(message, message_id)
        return dict(zip(ids, self._courier.send(batch, timeout), strict=True)) if batch else {}

    def _has_client(self, client: int) -> bool:
        return 0 <= client < len(self._node_ids)

    def _check(self, message: Message) -> None:
        metadata = message.metadata
        if not self._has_client(client_of(metadata.dst_node_id)):
            raise ValueError(
                f"there is no node {metadata.dst_node_id}; take ids from grid.get_node_ids()"
            )
        if metadata.reply_to_message_id or metadata.ttl <= 0 or not message.has_content():
            raise ValueError(
                f"the message for node {metadata.dst_node_id} must have content and a TTL above "
                "zero, and must not be a reply"
            )


def _in_client_order(pending: Iterable[PendingReply]) -> list[Message]:
    # A sum of floats depends on its order, so the order must not depend on who finished first.
    replies = [reply for item in pending if (reply := item.result()) is not None]
    return sorted(replies, key=lambda reply: reply.metadata.src_node_id)
