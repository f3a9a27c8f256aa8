"""Remembers what each client was sent to train, and whose reply is whose."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property

from flwr.app import Message, RecordDict

from umbel.flower.app.identity import client_of
from umbel.flower.app.strategies import LEGACY_WEIGHT_KEY
from umbel.flower.codec.updates import Examiner, Tensors, Update
from umbel.flower.patches.arrays import arrays_in
from umbel.flower.patches.legacy_server import is_fit_result
from umbel.rounds.screening.checks import Layout, layout_of
from umbel.rounds.statistics import category


class SentArrays:
    """The records of arrays in one message to train. They are examined when first needed."""

    def __init__(self, content: RecordDict, examiner: Examiner) -> None:
        self._sources = [dict(record.items()) for record in arrays_in(content).values()]
        self._examiner = examiner

    @cached_property
    def records(self) -> list[Tensors]:
        """The model, and whatever else went with it."""
        return [self._examiner.tensors(record) for record in self._sources]

    @cached_property
    def layouts(self) -> list[Layout]:
        """That of each record."""
        return [layout_of(record) for record in self.records]

    def model_for(self, tensors: Tensors) -> Tensors:
        """The record of which a reply's arrays are most likely an update."""
        return max(self.records, key=lambda record: len(record.keys() & tensors.keys()), default={})


class Traffic:
    """It keeps no reply alive beyond the next send, and no model beyond the next round."""

    def __init__(self) -> None:
        self.examiner = Examiner()
        """For the replies to the last send."""
        self.message_types = {"train": "train", "evaluate": "evaluate"}
        """The last that was sent of each category."""
        self._round = 0
        self._sent: dict[int, SentArrays] = {}
        self._last_sent = SentArrays(RecordDict(), self.examiner)
        self._senders: dict[int, tuple[weakref.ref[RecordDict], int]] = {}
        self._traced: list[tuple[Hashable, int]] = []

    def sent(self, messages: Sequence[Message], round_number: int) -> None:
        """Note messages that are about to go out."""
        self.examiner, models = Examiner(), Examiner()
        shared: dict[int, SentArrays] = {}
        for message in messages:
            kind, content = category(message.metadata.message_type), message.content
            self.message_types[kind] = message.metadata.message_type
            if kind != "train":
                continue
            if round_number != self._round:
                self._round, self._sent, self._traced = round_number, {}, []
                self._senders = {key: s for key, s in self._senders.items() if s[0]() is not None}
            if id(content) not in shared:
                shared[id(content)] = self._last_sent = SentArrays(content, models)
            self._sent[client_of(message.metadata.dst_node_id)] = shared[id(content)]

    def received(self, client: int, content: RecordDict, *, may_be_unpacked: bool) -> None:
        """Note a reply. The app's own legacy code may unpack it, and give Flower bare arrays."""
        self._senders[id(content)] = weakref.ref(content), client
        if may_be_unpacked and is_fit_result(content):
            update = self.examiner.update(client, content, LEGACY_WEIGHT_KEY, True)
            self._traced.append((_fingerprint(update), client))

    def sent_to(self, client: int) -> SentArrays:
        """What it was sent to train. For a call of an earlier round, the newest stands in."""
        return self._sent.get(client, self._last_sent)

    def sender_of(self, content: RecordDict) -> int | None:
        """The client that sent this very object."""
        known = self._senders.get(id(content))
        return known[1] if known and known[0]() is content else None

    def trace(self, updates: Sequence[Update]) -> dict[int, Update]:
        """Those that are as a client has sent them, by their index, each with that client."""
        senders = defaultdict(list)
        for fingerprint, client in reversed(self._traced):
            senders[fingerprint].append(client)
        return {
            index: update._replace(client=clients.pop())
            for index, update in enumerate(updates)
            if (clients := senders[_fingerprint(update)])
        }


def _fingerprint(update: Update) -> Hashable:
    facts = (tensor.facts for tensor in update.tensors.values() if tensor.facts.shape is not None)
    return str(update.weight), *facts
