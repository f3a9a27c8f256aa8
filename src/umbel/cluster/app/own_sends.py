"""Keeps a new leader from sending a second version of the messages that the app sends itself.

Umbel's round loop commits the messages that it sends. But a loop or a phase of the app's own, or a
strategy that uses the Grid directly, makes its messages anew after a failover. So the hashes of
those that train, evaluate or carry arrays are committed before they go out, and a new leader must
send the same ones or stop. Any other query that differs is simply a new question.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence

from flwr.app import Message

from umbel.errors import RunError
from umbel.flower.codec.content import arrays_in
from umbel.rounds.statistics import category

_MAX_DIGESTS = 1000  # the key-value store holds only small records
_DIGITS = 16
_AND_MORE = "..."  # ends a full list; no send matches it, so a new leader stops there


def subject_of(message: Message, content_sha256: str, checkpoint_id: str) -> str:
    """A hash that tells a message from its client's others, whichever clients are sampled with it.

    `checkpoint_id` is the same for all messages that are sent between two commits of a round.
    """
    metadata = message.metadata
    return _digest((checkpoint_id, metadata.message_type, metadata.group_id, content_sha256))


def digests_of(messages: Sequence[Message], subjects: Sequence[str]) -> list[str]:
    """The hashes that a new leader must repeat for one send. For training they cover who trains."""
    trainers: dict[str, list[int]] = defaultdict(list)
    for message, subject in zip(messages, subjects, strict=True):
        kind = category(message.metadata.message_type)
        if kind == "train":
            trainers[subject].append(message.metadata.dst_node_id)
        elif kind == "evaluate" or arrays_in(message.content):
            trainers.setdefault(subject, [])
    return [_digest((subject, sorted(nodes))) for subject, nodes in trainers.items()]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:_DIGITS]


class OwnSends:
    """The hashes of the app's own sends, starting with those that earlier leaders committed."""

    def __init__(self, digests: Collection[str] = ()) -> None:
        self.digests = tuple(digests)
        self._unrepeated = set(digests)

    def add(self, sent: Collection[str]) -> bool:
        """Record the hashes of one send, and return whether `digests` must be committed first.

        Raises `RunError` if the send is new while an earlier leader's sends have not all been
        repeated.
        """
        new = sorted(set(sent).difference(self.digests))
        self._unrepeated.difference_update(sent)
        if new and self._unrepeated:
            raise RunError(
                "the aggregator was lost, and the app cannot go on from where it was: run again "
                "from its last checkpoint, or from its start if it has none, it sends other "
                "messages than before. Clients would answer the same rounds twice, which could "
                "give their data away; --retry allows that, and sends those messages anew"
            )
        if not new or _AND_MORE in self.digests:
            return False
        self.digests += tuple(new) if len(self.digests) + len(new) <= _MAX_DIGESTS else (_AND_MORE,)
        return True

    def caught_up(self) -> None:
        """Note that the run has come further than under any earlier leader."""
        self._unrepeated.clear()
