"""An evaluation on clients that goes on beside the training of later rounds."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from flwr.app import Error, Message, RecordDict

from umbel.flower.calls import reply_with
from umbel.rounds.buffering.calls import Draft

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
        """What a checkpoint must keep."""
        bodies = {
            client: (body.code, body.reason) if isinstance(body, Error) else body
            for client, body in self.bodies.items()
        }
        drafts = [tuple(draft) for draft in self.drafts.values()]
        return {"round": self.round, "drafts": drafts, "unsent": self.unsent, "bodies": bodies}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """The reverse of `state`."""
        drafts = {fields[0]: Draft(*fields) for fields in state["drafts"]}
        bodies = {c: Error(*b) if isinstance(b, tuple) else b for c, b in state["bodies"].items()}
        return cls(state["round"], drafts, state["unsent"], bodies)
