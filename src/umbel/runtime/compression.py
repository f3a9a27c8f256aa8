"""The server's end of `--compress`, which both transports share."""

from collections.abc import Sequence
from typing import NamedTuple

from flwr.app import ConfigRecord, Message, RecordDict

from umbel.errors import InputError
from umbel.flower.app.identity import client_of
from umbel.flower.codec.compression import payloads
from umbel.flower.codec.compression.model import ModelCodec
from umbel.flower.codec.compression.scheme import CallCompression, CompressionScheme
from umbel.flower.codec.compression.vectors import BLOCK
from umbel.flower.codec.content import set_wire_size, size_of
from umbel.flower.patches.internals import CLIPPING_KEYS, RECORD_KEY_CONFIGS
from umbel.rounds.compression import NOT_FLOATS, SECURE_AGGREGATION, refuse_compression
from umbel.rounds.statistics import category
from umbel.rounds.tracker import RoundTracker


class CompressedContent(NamedTuple):
    """A message's content as it travels, and what its client is told."""

    records: RecordDict
    compression: CallCompression


class MessageCompressor:
    """Compresses the messages to train, and refuses those for which that would be unsound.

    It goes by the messages and not by the strategy, so it also covers an app's own loop.
    """

    def __init__(self, scheme: CompressionScheme, tracker: RoundTracker) -> None:
        self._scheme = scheme
        self._tracker = tracker
        self._codec = ModelCodec()
        self._has_compressed = False
        tracker.residuals.is_in_use = scheme.is_sparse

    def compress(self, messages: Sequence[Message]) -> list[CompressedContent | None]:
        """Note each message's size on the wire, and return its content if that is compressed."""
        done: dict[tuple[int, bool], tuple[RecordDict | None, int]] = {}
        contents = []
        for message in messages:
            content, is_training = message.content, _is_training(message)
            if (key := (id(content), is_training)) not in done:
                compressed = self._compress(content) if is_training else None
                done[key] = compressed, size_of(compressed or content)
            compressed, size_bytes = done[key]
            set_wire_size(message, size_bytes)
            contents.append(
                CompressedContent(compressed, self._for_call(message)) if compressed else None
            )
        return contents

    def _for_call(self, message: Message) -> CallCompression:
        client = client_of(message.metadata.dst_node_id)
        return CallCompression(self._scheme, self._tracker.residuals.of(client))

    def _compress(self, content: RecordDict) -> RecordDict | None:
        if RECORD_KEY_CONFIGS in content:
            refuse_compression(SECURE_AGGREGATION)
        for record in content.values():
            if isinstance(record, ConfigRecord) and (asked := CLIPPING_KEYS.intersection(record)):
                raise InputError(
                    f'the server asks its clients to clip their updates ("{min(asked)}"), and a '
                    "compressed update can exceed that norm, which voids the privacy guarantee; "
                    "leave out --compress, or use a wrapper that clips on the server"
                )
        compressed = self._codec.compress(content)
        if compressed:
            self._has_compressed = True
        elif not self._has_compressed:
            self._explain_uncompressed(content)
        return compressed

    def _explain_uncompressed(self, content: RecordDict) -> None:
        float_bytes = other_bytes = 0
        for array in payloads.arrays_by_place(content).values():
            if payloads.floats_of(array) is None:
                other_bytes += len(array.data)
            else:
                float_bytes += len(array.data)
        if other_bytes > float_bytes:
            refuse_compression(NOT_FLOATS)
        self._tracker.notify(
            "--compress has no effect while the model has no array of "
            f"{BLOCK} or more finite floats"
        )


def _is_training(message: Message) -> bool:
    return category(message.metadata.message_type) == "train"
