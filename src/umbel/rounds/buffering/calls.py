"""The calls of buffered rounds, and what those rounds need of the Grid to make them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from flwr.app import Message, RecordDict

from umbel.flower.adapter import Phase
from umbel.flower.app.identity import client_of, node_of
from umbel.flower.codec.packing import pack, unpack
from umbel.rounds.client_states import HeldState
from umbel.rounds.network import Arrival
from umbel.rounds.tracker import CallKey

Timing = Mapping[str, Any]
"""What a simulation has drawn for a call in flight, as plain JSON.

A call that is sent again after a resume then arrives when it would have.
"""


class Draft(NamedTuple):
    """A message that the strategy has made, kept until its client is called."""

    client: int
    content: RecordDict
    message_type: str
    group_id: str
    ttl: float

    @classmethod
    def of_all(cls, messages: Sequence[Message]) -> list[Self]:
        """Copy the messages, since a strategy changes its config for the next round.

        The copies share the arrays' bytes with the originals, and their contents as those did.
        """
        distinct = {id(message.content): message.content for message in messages}
        copies = {key: unpack(pack(content)) for key, content in distinct.items()}
        return [
            cls(
                client_of((metadata := message.metadata).dst_node_id),
                copies[id(message.content)],
                metadata.message_type,
                metadata.group_id,
                metadata.ttl,
            )
            for message in messages
        ]

    def message(self) -> Message:
        """The message as the strategy has made it."""
        node = node_of(self.client)
        return Message(self.content, node, self.message_type, ttl=self.ttl, group_id=self.group_id)


def drafts_state(drafts: Iterable[Draft]) -> dict[str, object]:
    """What a checkpoint must keep of drafts. There may be thousands, but with few contents."""
    forms: dict[tuple[object, ...], tuple[int, tuple[object, ...]]] = {}
    rows = [
        (d.client, forms.setdefault((id(d.content), *d[2:]), (len(forms), d[1:]))[0])
        for d in drafts
    ]
    return {"forms": [form for _, form in forms.values()], "rows": np.array(rows, np.int64)}


def drafts_in(state: Mapping[str, Any]) -> list[Draft]:
    """The reverse of `drafts_state`."""
    return [Draft(client, *state["forms"][form]) for client, form in state["rows"].tolist()]


@dataclass(slots=True, eq=False)
class BufferedCall:
    """A call that may last for several rounds."""

    draft: Draft
    phase: Phase
    round: int
    """The round in which it was sent."""
    is_started: bool = False
    """Whether this process has sent it. After a restore, it is sent again under the same key."""
    timing: Timing | None = None

    @property
    def key(self) -> CallKey:
        """Its training is seeded as in an unbuffered round, where turns count from 1.

        Its evaluation has turn 0, since the last round evaluates the final model as well.
        """
        turn = 1 if self.phase == "train" else 0
        return self.draft.client, self.draft.message_type, self.round, turn


class CallCollector(Protocol):
    """Starts calls, at most one for each client, and hands out their ends one at a time."""

    @property
    def states_before(self) -> Mapping[int, HeldState]:
        """For each simulated client with a call in flight, its state from before that call."""

    def has_later_states(self) -> bool:
        """Whether the app's own calls have changed a state since its entry in `states_before`."""

    def start(self, calls: Sequence[BufferedCall], timeout: float | None) -> None:
        """Send calls that were made in the same round."""

    def collect(self) -> tuple[int, Arrival | None]:
        """Wait for the next call to end. Returns its client, and None if its time ran out."""

    def cancel(self, client: int) -> float:
        """Give up a client's call, and return how long it has been in flight."""

    def timing_of(self, client: int) -> Timing | None:
        """What a checkpoint must keep of the times of a client's call."""
