"""Every call that a node answers, and who may make it.

A request never says who sends it. That is taken from the certificate of its connection.
"""

import enum
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

from pydantic import ConfigDict, Field

from umbel.cluster.membership.roster import SignedRoster
from umbel.cluster.schema import Amount, Count, Name, Record, Sha256
from umbel.cluster.state.records import MeasuredLink, NodeProfile, NodeView, Row, RunEnding, Term
from umbel.runs.events import Cause

SERVICE = "umbel.v1.Node"
CHUNK_BYTES = 1 << 19
MAX_FRAME_BYTES = 1 << 21
MAX_TEXT = 8000

Text = Annotated[str, Field(max_length=MAX_TEXT)]
Request = TypeVar("Request", bound=Record)
Response = TypeVar("Response", bound=Record)


class Access(enum.IntEnum):
    """Who may make a call, among those with a certificate of this cluster that is not revoked."""

    ANYONE = 0
    MEMBER = 1
    VOTER = 2


class RpcMethod(NamedTuple, Generic[Request, Response]):
    """A call. In a download its responses, and in an upload its request, are followed by bytes."""

    name: str
    request: type[Request]
    response: type[Response]
    access: Access


class EmptyMessage(Record):
    """For a call that has nothing to say."""


class TelemetryReport(Record):
    """What a node tells the aggregator of itself."""

    links: Row
    profile: NodeProfile


class Probe(Record):
    """Measures a round trip, and tells that its sender is alive."""

    app_digest: Name
    round: Count
    ended_epoch: Count | None
    """That of the run's ending, once the sender has that and its weights."""
    link: MeasuredLink | None
    """The sender's to the receiver, who cannot dial every node."""
    report: TelemetryReport | None


class Echo(Record):
    """The answer to a probe, which carries the news."""

    run: Name
    app_digest: Name
    digest: Name
    roster_version: Count
    is_aggregator: bool
    is_busy: bool
    """Whether a large transfer may have held the probe up."""
    term: Term | None
    misses_aggregator: bool
    """Whether it has heard nothing from that term's node for a whole lease."""
    ending: RunEnding | None
    round: Count
    finished: dict[str, Any] | None
    waiting: str | None


class CallSubscription(Record):
    """A client asks the aggregator for its calls."""

    app_digest: Name
    epoch: Count
    has: Count | None
    """The call of this epoch that it is still working on."""


class CallRequest(Record):
    """A call of the ClientApp. The message's content follows it."""

    epoch: Count
    id: Count
    round: Count
    size_bytes: Count
    message_id: str
    message_type: str
    group_id: str
    ttl: float | None
    partitions: Count
    seed_key: tuple[int | str, ...] | None
    state: Sha256 | None
    """The client's state as the aggregator last heard of it. The client's own record decides."""
    is_in_round: bool
    """Whether it belongs to a round of `Strategy.start`."""
    subject: Name
    """Empty if the round loop sends it. Else a hash of what the app sends, and of where it is."""
    ordinal: Count
    """It is the client's n-th call with this round, type and subject."""
    is_retry: bool
    """Whether the user has started this term after a failure, so that the call may have changed."""


class RemoteFault(Record):
    """Why a call gave no reply."""

    cause: Cause
    reason: Text
    traceback: Text | None = None
    place: Text | None = None


class CallResponse(Record):
    """What came of an order. Unless there was trouble, the reply follows it."""

    epoch: Count
    id: Count
    size_bytes: Count = 0
    state: Sha256 | None = None
    trouble: RemoteFault | None = None
    profile: NodeProfile | None = None
    app_seconds: Amount | None = None
    """How long the ClientApp took."""


class BlobRequest(Record):
    """Asks for a blob."""

    name: Sha256


class FileHeader(Record):
    """Its bytes follow."""

    size_bytes: Count
    round: Count = 0
    sha256: Sha256 | None = None


class ReplicateRequest(Record):
    """Asks a voter to fetch the blobs of a commit from the sender, and to sync them."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    number: Count
    blobs: dict[Sha256, Count]
    enclosed: tuple[bytes, ...] = ()
    """Those that are new and small, which saves a round trip for each."""


class HandoverRequest(Record):
    """The aggregator asks a voter to take the role from it."""

    epoch: Count
    commits: Count
    reason: Text


class AdmitResponse(Record):
    """The members of etcd."""

    peers: dict[str, str]


class VotersResponse(Record):
    """The numbers of the voters that count toward a majority."""

    counted: tuple[Count, ...]
    is_certain: bool
    """If not, the ledger is out of reach, and others may count too."""


class UploadReceipt(Record):
    """How long the bytes of an upload took to come in."""

    seconds: Amount


PROBE = RpcMethod("Probe", Probe, Echo, Access.MEMBER)
VIEW = RpcMethod("View", EmptyMessage, NodeView, Access.MEMBER)
ROSTER = RpcMethod("Roster", SignedRoster, SignedRoster, Access.ANYONE)
VOTERS = RpcMethod("Voters", EmptyMessage, VotersResponse, Access.ANYONE)
CALLS = RpcMethod("Orders", CallSubscription, CallRequest, Access.MEMBER)
REPLY = RpcMethod("Reply", CallResponse, UploadReceipt, Access.MEMBER)
IS_CALL_OPEN = RpcMethod("Wanted", CallResponse, EmptyMessage, Access.MEMBER)
"""Asked before a reply is sent again, since gRPC may hide the refusal of an upload under way."""
WEIGHTS = RpcMethod("Weights", EmptyMessage, FileHeader, Access.MEMBER)
BLOB = RpcMethod("Blob", BlobRequest, FileHeader, Access.VOTER)
REPLICATE = RpcMethod("Hold", ReplicateRequest, EmptyMessage, Access.VOTER)
HANDOVER = RpcMethod("Offer", HandoverRequest, Term, Access.VOTER)
ADMIT = RpcMethod("Admit", EmptyMessage, AdmitResponse, Access.VOTER)
TRANSFER_RAFT_LEADER = RpcMethod("Lead", EmptyMessage, EmptyMessage, Access.VOTER)
"""Asks the voter whose member leads etcd to pass that on to the sender's."""
