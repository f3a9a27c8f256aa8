"""Carries the Grid's messages to clients, and reports every call to the round tracker.

The simulator's transport runs the calls on a pool of workers. The cluster's sends them to nodes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

from flwr.app import Message, Metadata, RecordDict

from umbel.flower.calls import Fault
from umbel.flower.codec.compression.scheme import CallCompression
from umbel.flower.codec.content import wire_size
from umbel.flower.patches.internals import copy_metadata
from umbel.rounds.network import Arrival
from umbel.rounds.options import RoundOptions, refuse_target, refuse_without_loop
from umbel.rounds.statistics import category
from umbel.rounds.tracker import CallKey, RoundTracker
from umbel.runtime.compression import CompressedContent, MessageCompressor
from umbel.selection.stragglers import Cutoff

_Content = TypeVar("_Content")


class PendingReply(Future[Arrival | None]):
    """Its result is None if the sender's timeout has passed, since Flower then gives no reply."""

    def __init__(self, number: int, key: CallKey) -> None:
        super().__init__()
        self.round = number
        self.key = key
        self.client, self.message_type = key[:2]
        self.arrived_at = 0.0
        """When the reply arrived, if there is a simulated clock."""


@dataclass(slots=True, eq=False)
class OpenCall:
    """A call, from the send of its message until the Grid has its reply."""

    client: int
    metadata: Metadata
    round: int
    seed_key: tuple[int, int, str, int, int]
    """The run's seed and the call's `CallKey`. Both transports seed the client with this."""
    is_in_phase: bool
    """Whether the round loop makes the call, and not the app itself."""
    pending: PendingReply | None
    compression: CallCompression | None = None

    def deliver(self, arrival: Arrival | None) -> None:
        """Give the Grid the reply, and keep no reference that would hold its arrays in memory."""
        if pending := self.pending:
            self.pending = None
            pending.set_result(arrival)


class Transport(ABC, Generic[_Content]):
    """What both transports share. `_Content` is the form in which a message's content travels."""

    def __init__(self, options: RoundOptions, seed: int, tracker: RoundTracker) -> None:
        self._options = options
        self._seed = seed
        self._tracker = tracker
        self._has_own_loop = False
        scheme = options.compression
        self._compressor = MessageCompressor(scheme, tracker) if scheme else None

    def send(
        self, messages: Sequence[Message], timeout: float | None, cutoff: Cutoff | None
    ) -> list[PendingReply]:
        """Start a call for each message.

        Args:
            messages: One or more messages that are sent together.
            timeout: How long each call may take, unless its TTL is shorter.
            cutoff: When the round loop stops waiting. None if the app sends these by itself.
        """
        compressed = self.compress(messages)
        forms = [
            (id(m.content), c and c.compression) for m, c in zip(messages, compressed, strict=True)
        ]
        distinct = dict(zip(forms, zip(messages, compressed, strict=True), strict=True))
        encoded = {form: self._encode(m.content, c) for form, (m, c) in distinct.items()}
        self._check_for_own_loop(messages)
        number, keys = self._tracker.sent(messages)
        replies = [PendingReply(number, key) for key in keys]
        calls = [
            OpenCall(
                key[0], copy_metadata(m.metadata), number, (self._seed, *key), bool(cutoff), reply
            )
            for m, key, reply in zip(messages, keys, replies, strict=True)
        ]
        for call, content in zip(calls, compressed, strict=True):
            call.compression = content.compression if content else None
        self._start(calls, messages, [encoded[form] for form in forms], timeout, cutoff)
        return replies

    def compress(self, messages: Sequence[Message]) -> Sequence[CompressedContent | None]:
        """Apply `--compress`, after which `wire_size` is right for these messages.

        The messages keep their content. To compress the same arrays again costs next to nothing.
        """
        return self._compressor.compress(messages) if self._compressor else [None] * len(messages)

    @abstractmethod
    def _encode(self, content: RecordDict, compressed: CompressedContent | None) -> _Content:
        """Take a snapshot of a content. Messages that share a content share its snapshot."""

    @abstractmethod
    def _start(
        self,
        calls: Sequence[OpenCall],
        messages: Sequence[Message],
        contents: Sequence[_Content],
        timeout: float | None,
        cutoff: Cutoff | None,
    ) -> None:
        """Start the calls. Each must end with `_record_end`, and then `OpenCall.deliver`."""

    @abstractmethod
    def _on_own_loop(self) -> None:
        """Called when the app first trains outside Umbel's loop, to say what it then lacks."""

    def _record_end(self, call: OpenCall, reply: Message, fault: Fault | None) -> None:
        """Report a call that has ended, with its fault if it has failed.

        The Grid reports the reply to a call of the app's own, when it hands that to the app.
        """
        message_type = call.metadata.message_type
        if fault:
            self._tracker.failed(call.round, call.client, message_type, fault)
        self._tracker.call_ended(call.round)
        if call.is_in_phase:
            self._tracker.answered(
                call.round, call.client, message_type, usable=not fault, size_bytes=wire_size(reply)
            )

    def _check_for_own_loop(self, messages: Sequence[Message]) -> None:
        if self._has_own_loop or self._tracker.has_looped:
            return
        if any(category(message.metadata.message_type) == "train" for message in messages):
            refuse_without_loop(self._options.strategy_flags)
            refuse_target(self._options)
            self._on_own_loop()
            self._has_own_loop = True
