"""Keeps a new aggregator from sending a second version of what the app sends by itself.

Umbel's loop commits the messages that it sends. Those of the legacy server, of a loop of the app's
own, or of a strategy that uses the Grid itself, are made again by the app's code after a failover.
So the hashes of those that train, evaluate or carry arrays are committed before they go out, and a
successor must send the same, or stop. Any other query that differs is simply a new question.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence

from flwr.app import Message

from umbel.errors import RunError
from umbel.flower.patches.arrays import arrays_in
from umbel.rounds.statistics import category

_MAX_DIGESTS = 1000  # the ledger holds only small records
_DIGITS = 16
_AND_MORE = "..."


def subject_of(message: Message, content_sha256: str, place: str) -> str:
    """What tells a message from others of its client's, whoever else a successor samples.

    `place` is the same for all that is sent between two commits of a round.
    """
    metadata = message.metadata
    return _digest((place, metadata.message_type, metadata.group_id, content_sha256))


def digests_of(messages: Sequence[Message], subjects: Sequence[str]) -> list[str]:
    """What a successor must repeat of one send. For training, that includes who trains."""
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
    """`digests` are those that an earlier aggregator has committed."""

    def __init__(self, digests: Collection[str] = ()) -> None:
        self.digests = tuple(digests)
        self._unrepeated = set(digests)

    def add(self, sent: Collection[str]) -> bool:
        """Take in the hashes of one send, and say whether `digests` must be committed first."""
        new = sorted(set(sent).difference(self.digests))
        self._unrepeated.difference_update(sent)
        if new and self._unrepeated:
            raise RunError(
                "the aggregator was lost, and the app cannot go on from where it was: outside "
                "Strategy.start it has no checkpoint, and run again, it sends other messages than "
                "before. Clients would answer the same rounds twice, which could give their data "
                "away; --retry allows that, and sends those messages anew"
            )
        if not new or _AND_MORE in self.digests:
            return False
        self.digests += tuple(new) if len(self.digests) + len(new) <= _MAX_DIGESTS else (_AND_MORE,)
        return True

    def caught_up(self) -> None:
        """Hear that the run is further than any earlier aggregator had come."""
        self._unrepeated.clear()
