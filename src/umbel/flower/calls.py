"""A call to a client, its two possible results, and the reply message that the server gets."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from flwr.app import Error, Message, Metadata, RecordDict

from umbel.flower.app.identity import RUN_ID
from umbel.flower.codec.compression.scheme import CallCompression
from umbel.flower.codec.content import set_wire_size
from umbel.flower.codec.legacy import legacy_error_in
from umbel.flower.codec.packing import Packed, unpack
from umbel.flower.codec.partial_sum import FoldRequest
from umbel.flower.codec.spill import Extent
from umbel.flower.patches.internals import (
    SUPERLINK_NODE_ID,
    SYSTEM_MESSAGE_TYPE,
    ErrorCode,
    new_message,
    set_message_id,
)
from umbel.flower.patches.versions import CLIENT_APP_CRASHED, UserConfig
from umbel.runs.events import Cause
from umbel.units import format_seconds

_ERROR_CODES: dict[Cause, int] = {
    "raised": ErrorCode.CLIENT_APP_RAISED_EXCEPTION,
    "crashed": CLIENT_APP_CRASHED,
    "memory": CLIENT_APP_CRASHED,
    "vram": ErrorCode.CLIENT_APP_RAISED_EXCEPTION,
    "timeout": ErrorCode.MESSAGE_UNAVAILABLE,
    "dropout": ErrorCode.NODE_UNAVAILABLE,
    "screened": ErrorCode.UNKNOWN,
    "error": ErrorCode.UNKNOWN,
}


class ClientState(NamedTuple):
    """The parts of a client's `Context` that last from one call to the next."""

    state: Packed
    node_config: UserConfig


class Call(NamedTuple):
    """A message from the server to one client, packed so that it can cross to a worker."""

    client: int
    metadata: Metadata
    content: Packed
    seed_key: tuple[int | str, ...]
    """What the client's random sources are seeded from before it runs."""
    limit_seconds: float = math.inf
    """How long a simulated client may run. Time in the queue does not count."""
    app_blobs: int = 0
    """How many of the content's last blobs are no arrays, but an update of a pickled ClientApp."""
    compression: CallCompression | None = None
    """Set if the call is compressed. A simulated call still has its content in full precision."""
    fold: FoldRequest | None = None
    """Set if the worker is to add the reply to its sum of the round."""

    @property
    def message_type(self) -> str:
        """The message's type, such as "train" or "query.status"."""
        return self.metadata.message_type

    @property
    def app_update(self) -> tuple[bytes, ...]:
        """What `with_app_update` was given."""
        return self.content.blobs[len(self.content.blobs) - self.app_blobs :]

    def with_app_update(self, update: tuple[bytes, ...]) -> "Call":
        """Add an update to the blobs, so that it too goes only once to each worker and machine."""
        return self.with_blobs(self.content.blobs + update)._replace(app_blobs=len(update))

    def with_content(self, content: Packed) -> "Call":
        """Return a copy of the call with other content, and the same update of its app."""
        return self._replace(content=content).with_app_update(self.app_update)

    def with_blobs(self, blobs: tuple[bytes, ...]) -> "Call":
        """Return a copy of the call in which `blobs` are the bytes of its arrays."""
        return self._replace(content=Packed(self.content.layout, blobs))


class WrittenFiles(NamedTuple):
    """Where a call has written files."""

    folders: frozenset[str]
    rewritten: str | None
    """A file that it has first read and then written, and that therefore holds state."""


class PackedReply(NamedTuple):
    """The reply that a ClientApp returned, packed so that it can cross from a worker."""

    metadata: Metadata
    body: Packed | Error
    state: ClientState | None
    """The client's state after the call, or None if it has nothing to keep."""
    spilled: tuple[bytes | Extent, ...] = ()
    """The bytes of the body's arrays, if they were spilled to disk. `body` then lacks them."""
    warning: str | None = None
    """What the user must be told of the ClientApp."""
    files: WrittenFiles | None = None
    wire_bytes: int | None = None
    """The size of a simulated reply in its compressed form. `body` has been decoded again."""

    @property
    def blobs(self) -> tuple[bytes, ...]:
        """The bytes of all arrays in the body and in the client's state."""
        body = self.body.blobs if isinstance(self.body, Packed) else ()
        return body + (self.state.state.blobs if self.state else ())


class Fault(NamedTuple):
    """Why a call gave no usable reply."""

    cause: Cause
    reason: str
    traceback: str | None = None
    place: str | None = None
    """Groups repeats of one error: it is equal for the same type, raised along the same lines."""
    blames_host: bool = False
    """Whether the machine is the cause, so that the same call could succeed on another one."""


def late_fault(client: int, limit_seconds: float) -> Fault:
    """The fault of a call whose timeout or TTL has passed."""
    return Fault("timeout", f"client {client} gave no reply in {format_seconds(limit_seconds)}")


def damaged_fault(client: int, problem: Exception) -> Fault:
    """The fault of a reply whose compressed arrays cannot be decoded."""
    return Fault("error", f"client {client} sent a compressed array that {problem}")


def reply_to(call: Call, outcome: PackedReply | Fault) -> Message:
    """Build the message that the server gets: the client's reply, or an error for a fault."""
    if isinstance(outcome, Fault):
        return reply_with(call.metadata, outcome)
    reply = build_message(outcome.metadata, outcome.body, outcome.spilled)
    set_message_id(reply, f"{call.metadata.message_id}-reply")
    if outcome.wire_bytes is not None:
        set_wire_size(reply, outcome.wire_bytes)
    return reply


def reply_with(asked: Metadata, body: RecordDict | Error | Fault) -> Message:
    """Build a reply with this body, from the node that the `asked` message was sent to."""
    if isinstance(body, Fault):
        body = Error(_ERROR_CODES[body.cause], body.reason)
    reply = Message(body, reply_to=new_message(asked, Error(ErrorCode.UNKNOWN)))
    set_message_id(reply, f"{asked.message_id}-reply")
    return reply


def in_place_of(reply: Message, fault: Fault) -> Message:
    """Build the error reply that the strategy gets instead of a client's own `reply`."""
    return new_message(reply.metadata, Error(_ERROR_CODES[fault.cause], fault.reason))


def reply_to_unknown(message_id: str) -> Message:
    """Build the error that Flower's SuperLink gives for the id of a message that it never had."""
    ids = SUPERLINK_NODE_ID, SUPERLINK_NODE_ID
    metadata = Metadata(RUN_ID, "", *ids, message_id, "", time.time(), 0, SYSTEM_MESSAGE_TYPE)
    reason = "no message with this id has been sent"
    reply = new_message(metadata, Error(ErrorCode.MESSAGE_UNAVAILABLE, reason))
    set_message_id(reply, f"{message_id}-unknown")
    return reply


def build_message(
    metadata: Metadata, body: Packed | Error, spilled: Sequence[bytes | Extent] = ()
) -> Message:
    """Unpack a body into a message that has exactly this metadata."""
    return new_message(metadata, body if isinstance(body, Error) else unpack(body, spilled))


def fault_in(client: int, reply: Message) -> Fault | None:
    """Return the failure that a client reports in its own reply, on either of Flower's APIs."""
    if reply.has_error():
        error = reply.error
        return Fault("error", f"client {client} replied with error {error.code}: {error.reason}")
    if (status := legacy_error_in(reply.content)) is not None:
        return Fault("error", f"client {client} replied: {status}")
    return None
