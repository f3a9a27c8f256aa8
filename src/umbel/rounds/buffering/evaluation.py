"""An evaluation on clients that goes on beside the training of later rounds."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from flwr.app import Error, Message, RecordDict

from umbel.flower.calls import reply_with
from umbel.flower.codec.state import StateCodec
from umbel.rounds.buffering.calls import Draft, drafts_in, drafts_state
from umbel.runs.blobs import Document

_SHARE_OF_CLIENTS = 1 / 4


def evaluation_places(online: int, needed_for_training: int) -> int:
    """How many clients may evaluate at once: all that training can spare, or else a quarter."""
    return max(online - needed_for_training, int(_SHARE_OF_CLIENTS * online), 1)


@dataclass(slots=True)
class Evaluation:
    """The evaluation of one round's model."""

    round: int
    drafts: dict[int, Draft]
    """The strategy's messages, by client."""
    unsent: list[int]
    bodies: dict[int, RecordDict | Error] = field(default_factory=dict)
    """What each client has replied."""
    _saved: dict[int, tuple[str, Sequence[bytes]]] = field(default_factory=dict, init=False)

    def take(self, count: int, left_out: Collection[int]) -> list[Draft]:
        """Up to this many of the messages that have yet to be sent."""
        taken = [client for client in self.unsent if client not in left_out][: max(count, 0)]
        if gone := set(taken):
            self.unsent = [client for client in self.unsent if client not in gone]
        return [self.drafts[client] for client in taken]

    def add(self, client: int, reply: Message) -> None:
        """Keep a client's reply."""
        self.bodies[client] = reply.content if reply.has_content() else reply.error

    def replies(self) -> list[Message]:
        """The replies, in the order of their clients."""
        return [
            reply_with(self.drafts[client].message().metadata, body)
            for client, body in sorted(self.bodies.items())
        ]

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep. A reply may outlast many, and is encoded only once."""
        for client in self.bodies.keys() - self._saved.keys():
            body = self.bodies[client]
            plain = (body.code, body.reason) if isinstance(body, Error) else body
            tree, parts = StateCodec().save({"body": plain})
            self._saved[client] = json.dumps([client, tree]), parts
        return {
            "round": self.round,
            "drafts": drafts_state(self.drafts.values()),
            "unsent": np.array(self.unsent, np.int64),
            "trees": "\n".join(line for line, _ in self._saved.values()).encode(),
            "parts": {client: list(parts) for client, (_, parts) in self._saved.items() if parts},
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """The reverse of `state`."""
        drafts, bodies = {draft.client: draft for draft in drafts_in(state["drafts"])}, {}
        for client, tree in map(json.loads, state["trees"].splitlines()):
            body = StateCodec().restore(Document(tree, state["parts"].get(client, [])))["body"]
            bodies[client] = Error(*body) if isinstance(body, tuple) else body
        return cls(state["round"], drafts, state["unsent"].tolist(), bodies)
