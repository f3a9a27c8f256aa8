"""Lets a new aggregator repeat a phase in which the app's own code makes the messages.

The round loop commits the messages that a strategy makes, and a new aggregator sends those. That
cannot be done in the middle of the app's own `fit_round`, workflow or `resumable` loop. So such
code runs again from the last checkpoint, and is given what it was given before: the same random
numbers, the same online nodes, and the same choice of the selector. These are committed before
anything is sent. The cluster's transport then checks that the messages are indeed the same.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

from flwr.app import Message

from umbel.flower.app.identity import node_of
from umbel.flower.app.seeding import draw_from_secret, use_system_entropy, uses_system_entropy
from umbel.flower.codec.content import arrays_in
from umbel.flower.patches.sampling import Sample
from umbel.rounds.network import Network
from umbel.rounds.statistics import category

Entries = dict[str, Any]
"""What a journal commits, as plain JSON."""


class Journal:
    """Sees what a phase's code is given and what it sends. This one keeps nothing.

    It serves a simulation, in which clients go back to the checkpoint with the server.
    """

    def nodes(self, online: list[int]) -> list[int]:
        """The nodes that the app is to see as online."""
        return online

    def sample(self, chosen: Sample | None) -> Sample | None:
        """The nodes that the app is to get, given those that the selector has now chosen."""
        return chosen

    def sent(self, messages: Sequence[Message]) -> None:
        """Called before messages go out."""

    def close(self) -> None:
        """Called when the phase ends."""


class ReplayJournal(Journal):
    """Records the inputs of one phase, or plays back the `earlier` ones, until its first training.

    Whatever is drawn after that, such as noise for the aggregate, is not kept.
    """

    def __init__(
        self, network: Network, commit: Callable[[Entries], None], earlier: Entries | None
    ) -> None:
        self._network = network
        self._commit = commit
        self._is_committed = earlier is not None
        self._is_open = True
        self._entries = earlier or {"secret": secrets.token_hex(32), "nodes": None, "samples": []}
        self._samples_left = list(self._entries["samples"])
        if uses_system_entropy():
            draw_from_secret(bytes.fromhex(self._entries["secret"]))

    def nodes(self, online: list[int]) -> list[int]:
        """The nodes that the app is to see as online."""
        if not self._is_committed:
            self._entries["nodes"] = list(online)
        return list(self._entries["nodes"]) if self._is_open else online

    def sample(self, chosen: Sample | None) -> Sample | None:
        """The nodes that the app is to get, given those that the selector has now chosen."""
        if chosen and self._samples_left:
            return self._samples_left.pop(0), chosen[1]
        if chosen and not self._is_committed:
            self._entries["samples"].append(list(chosen[0]))
        return chosen

    def sent(self, messages: Sequence[Message]) -> None:
        """Called before messages go out."""
        if not self._is_committed:
            if self._entries["nodes"] is None:
                self.nodes([node_of(client) for client in self._network.online().tolist()])
            self._commit(self._entries)
            self._is_committed = True
        if category(messages[0].metadata.message_type) in ("train", "query"):
            self.close()

    def close(self) -> None:
        """Stop recording or playing back."""
        if self._is_open and uses_system_entropy():
            use_system_entropy()
        self._is_open = False


class SecureJournal(Journal):
    """For secure aggregation, whose keys are never the same twice.

    Its exchange of keys is simply begun anew. Once the model has gone out, masked updates may have
    come back, so a new aggregator abandons the round.
    """

    def __init__(self, commit: Callable[[Entries], None]) -> None:
        self._commit = commit
        self._has_sent_model = False
        commit({"attempt": secrets.token_hex(16)})  # clients then take the calls for new ones

    @staticmethod
    def must_abandon(earlier: Entries | None) -> bool:
        """Whether an earlier aggregator has come too far for the round to be repeated."""
        return bool(earlier and earlier.get("has_sent_model"))

    def sent(self, messages: Sequence[Message]) -> None:
        """Called before messages go out."""
        if not self._has_sent_model and arrays_in(messages[0].content):
            self._commit({"has_sent_model": True})
            self._has_sent_model = True
