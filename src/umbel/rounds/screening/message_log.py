"""Remembers which arrays each client was sent to train, and which client sent which reply."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property

from flwr.app import Message, RecordDict

from umbel.flower.app.identity import client_of
from umbel.flower.app.strategies import LEGACY_WEIGHT_KEY
from umbel.flower.codec.content import arrays_in
from umbel.flower.codec.legacy import is_fit_result
from umbel.flower.codec.updates import Tensors, Update, UpdateReader
from umbel.rounds.screening.checks import Layout, layout_of
from umbel.rounds.statistics import category


class SentArrays:
    """The array records in one training message. They are summarized when first needed."""

    def __init__(self, content: RecordDict, reader: UpdateReader) -> None:
        self._sources = [dict(record.items()) for record in arrays_in(content).values()]
        self._reader = reader

    @cached_property
    def records(self) -> list[Tensors]:
        """The model, and any other array records that were sent with it."""
        return [self._reader.tensors(record) for record in self._sources]

    @cached_property
    def layouts(self) -> list[Layout]:
        """The layout of each record."""
        return [layout_of(record) for record in self.records]

    def model_for(self, tensors: Tensors) -> Tensors:
        """Return the record that a reply most likely updates: the one that shares most keys."""
        return max(self.records, key=lambda record: len(record.keys() & tensors.keys()), default={})


class MessageLog:
    """What screening must know of a run's recent messages and replies.

    To save memory, it holds a reply only until the next send, and a model until the next round.
    """

    def __init__(self) -> None:
        self.reader = UpdateReader()
        """The reader for the replies to the latest messages."""
        self.message_types = {"train": "train", "evaluate": "evaluate"}
        """The full type of the last message in each category, such as "train.finetune"."""
        self._round = 0
        self._sent: dict[int, SentArrays] = {}
        self._last_sent = SentArrays(RecordDict(), self.reader)
        self._senders: dict[int, tuple[weakref.ref[RecordDict], int]] = {}
        self._fingerprints: list[tuple[Hashable, int]] = []

    def sent(self, messages: Sequence[Message], round_number: int) -> None:
        """Record messages that are about to go out."""
        self.reader, models = UpdateReader(), UpdateReader()
        shared: dict[int, SentArrays] = {}
        for message in messages:
            kind, content = category(message.metadata.message_type), message.content
            self.message_types[kind] = message.metadata.message_type
            if kind != "train":
                continue
            if round_number != self._round:
                self._round, self._sent, self._fingerprints = round_number, {}, []
                self._senders = {key: s for key, s in self._senders.items() if s[0]() is not None}
            if id(content) not in shared:
                shared[id(content)] = self._last_sent = SentArrays(content, models)
            self._sent[client_of(message.metadata.dst_node_id)] = shared[id(content)]

    def received(self, client: int, content: RecordDict, *, may_be_unpacked: bool) -> None:
        """Record who sent a reply.

        With `may_be_unpacked`, the app's own legacy code may give Flower the reply's bare arrays,
        so the reply is also remembered by a fingerprint of them.
        """
        self._senders[id(content)] = weakref.ref(content), client
        if may_be_unpacked and is_fit_result(content):
            update = self.reader.update(client, content, LEGACY_WEIGHT_KEY, True)
            self._fingerprints.append((_fingerprint(update), client))

    def sent_to(self, client: int) -> SentArrays:
        """Return what a client was sent to train in this round, or else what was sent last."""
        return self._sent.get(client, self._last_sent)

    def sender_of(self, content: RecordDict) -> int | None:
        """Return the client that sent this very object, or None."""
        known = self._senders.get(id(content))
        return known[1] if known and known[0]() is content else None

    def identify_senders(self, updates: Sequence[Update]) -> dict[int, Update]:
        """Return, by index, the updates that match a client's reply, with that client filled in."""
        senders = defaultdict(list)
        for fingerprint, client in reversed(self._fingerprints):
            senders[fingerprint].append(client)
        return {
            index: update._replace(client=clients.pop())
            for index, update in enumerate(updates)
            if (clients := senders[_fingerprint(update)])
        }


def _fingerprint(update: Update) -> Hashable:
    summary = (
        tensor.summary for tensor in update.tensors.values() if tensor.summary.shape is not None
    )
    return str(update.weight), *summary
