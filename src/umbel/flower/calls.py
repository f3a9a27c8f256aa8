"""A call to a client, the two ways in which it can end, and the reply that the server gets."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from flwr.app import Error, Message, Metadata, RecordDict, UserConfig
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.constant import SYSTEM_MESSAGE_TYPE

from umbel.flower.app.identity import RUN_ID
from umbel.flower.codec.packing import Packed, unpack
from umbel.flower.codec.spill import Extent
from umbel.runs.events import Cause

_ERROR_CODES: dict[Cause, int] = {
    "raised": ErrorCode.CLIENT_APP_RAISED_EXCEPTION,
    "crashed": ErrorCode.CLIENT_APP_CRASHED,
    "memory": ErrorCode.CLIENT_APP_CRASHED,
    "vram": ErrorCode.CLIENT_APP_RAISED_EXCEPTION,
    "timeout": ErrorCode.MESSAGE_UNAVAILABLE,
    "dropout": ErrorCode.NODE_UNAVAILABLE,
    "screened": ErrorCode.UNKNOWN,
    "error": ErrorCode.UNKNOWN,
}


class ClientState(NamedTuple):
    """What a client's context carries from one call to the next."""

    state: Packed
    node_config: UserConfig


class Call(NamedTuple):
    """A message for a client."""

    client: int
    metadata: Metadata
    content: Packed
    seed_key: tuple[int | str, ...]
    limit_seconds: float = math.inf
    """How long a simulated client may run. Time in the queue does not count."""

    @property
    def message_type(self) -> str:
        """Such as "train" or "query.status"."""
        return self.metadata.message_type

    def with_blobs(self, blobs: tuple[bytes, ...]) -> "Call":
        """The same call, with these bytes for its arrays."""
        return self._replace(content=Packed(self.content.layout, blobs))


class PackedReply(NamedTuple):
    """The reply that a ClientApp returned. `node` is None if the client has nothing to carry."""

    metadata: Metadata
    body: Packed | Error
    node: ClientState | None
    spilled: tuple[bytes | Extent, ...] = ()
    """The body's blobs, if they went by way of the disk."""

    @property
    def blobs(self) -> tuple[bytes, ...]:
        """The bytes of all its arrays."""
        body = self.body.blobs if isinstance(self.body, Packed) else ()
        return body + (self.node.state.blobs if self.node else ())


class Fault(NamedTuple):
    """Why a call gave no reply."""

    cause: Cause
    reason: str
    traceback: str | None = None
    place: str | None = None
    """The same for all errors of one type that were raised along the same lines."""
    blames_host: bool = False
    """Whether the machine is the cause, so that the same call could succeed on another."""


def reply_to(call: Call, outcome: PackedReply | Fault) -> Message:
    """The message that the server gets: the client's own, or an error reply that names it."""
    if isinstance(outcome, Fault):
        return reply_with(call.metadata, outcome)
    reply = build_message(outcome.metadata, outcome.body, outcome.spilled)
    set_message_id(reply, f"{call.metadata.message_id}-reply")
    return reply


def reply_with(asked: Metadata, body: RecordDict | Error | Fault) -> Message:
    """The reply to a message, from the node that it was sent to."""
    if isinstance(body, Fault):
        body = Error(_ERROR_CODES[body.cause], body.reason)
    reply = Message(body, reply_to=build_message(asked, Error(ErrorCode.UNKNOWN)))
    set_message_id(reply, f"{asked.message_id}-reply")
    return reply


def in_place_of(reply: Message, fault: Fault) -> Message:
    """The error reply that the strategy gets instead of a client's own."""
    return build_message(reply.metadata, Error(_ERROR_CODES[fault.cause], fault.reason))


def reply_to_unknown(message_id: str) -> Message:
    """What Flower's SuperLink answers when asked for the reply to a message that it lacks."""
    ids = SUPERLINK_NODE_ID, SUPERLINK_NODE_ID
    metadata = Metadata(RUN_ID, "", *ids, message_id, "", time.time(), 0, SYSTEM_MESSAGE_TYPE)
    reason = "no message with this id has been sent"
    reply = build_message(metadata, Error(ErrorCode.MESSAGE_UNAVAILABLE, reason))
    set_message_id(reply, f"{message_id}-unknown")
    return reply


def set_message_id(message: Message, message_id: str) -> None:
    """Give a message its id, for which Flower has no setter."""
    vars(message.metadata)["_message_id"] = message_id


def build_message(
    metadata: Metadata, body: Packed | Error, spilled: Sequence[bytes | Extent] = ()
) -> Message:
    """A message with exactly this metadata."""
    if isinstance(body, Error):
        return Message(error=body, metadata=metadata)  # type: ignore[call-overload,no-any-return]
    content = unpack(body, spilled)
    return Message(content=content, metadata=metadata)  # type: ignore[call-overload,no-any-return]
