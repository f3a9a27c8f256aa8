"""Every RPC that a node answers, its messages, and who may make it.

A request never says who sends it: that is taken from the certificate of its connection. The
methods' names in quotes, and the messages' field names, are the wire format.
"""

import enum
import hashlib
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

from pydantic import ConfigDict, Field

from umbel.cluster.membership.roster import SignedRoster
from umbel.cluster.schema import Amount, Count, Name, Record, Sha256
from umbel.cluster.state.records import MeasuredLink, NodeProfile, NodeView, Row, RunEnding, Term
from umbel.cluster.versions import NodeVersion, own_version
from umbel.runs.events import Cause

SERVICE = "umbel.v1.Node"
CHUNK_BYTES = 1 << 19
MAX_FRAME_BYTES = 1 << 21
MAX_TEXT = 8000
_SHA256_OF_NOTHING = hashlib.sha256().hexdigest()

Text = Annotated[str, Field(max_length=MAX_TEXT)]
Request = TypeVar("Request", bound=Record)
Response = TypeVar("Response", bound=Record)


class Access(enum.IntEnum):
    """Who may make an RPC, among the holders of this cluster's unrevoked certificates."""

    ANYONE = 0
    MEMBER = 1
    VOTER = 2


class RpcMethod(NamedTuple, Generic[Request, Response]):
    """One RPC. Raw bytes follow each response of a download, and the request of an upload."""

    name: str
    request: type[Request]
    response: type[Response]
    access: Access


class EmptyMessage(Record):
    """A request or a response with no fields."""


class HeldPrefix(Record):
    """Says that a receiver holds the first `offset` bytes of the content with this hash."""

    sha256: Sha256
    offset: Count


class FileHeader(Record):
    """Announces a file. Its bytes follow, from `offset` on."""

    size_bytes: Count = 0
    sha256: Sha256 = _SHA256_OF_NOTHING
    offset: Count = 0


class WeightsHeader(FileHeader):
    """Announces the weights of a round."""

    round: Count


class ViewRequest(Record):
    """Asks a node what it knows of a run, by default the present one."""

    run: Name | None = None


class WeightsRequest(ViewRequest):
    """Asks a node for its newest weights of a run."""

    held: HeldPrefix | None = None
    is_reconnection: bool = False
    """Whether the sender has just lost its connection, and wants `held` even if there are newer."""


class TermRequest(Record):
    """Asks a voter to answer as soon as it knows of a later term."""

    after_epoch: Count


class TelemetryReport(Record):
    """A node's links and its profile, which it sends to the voters with each probe."""

    links: Row
    profile: NodeProfile


class Probe(Record):
    """A request that measures a round trip, and shows that its sender is alive."""

    app_digest: Name
    round: Count
    ended_epoch: Count | None
    """The epoch in which the run ended, once the sender knows that and has the final weights."""
    link: MeasuredLink | None
    """What the sender has measured of this link, for a receiver that cannot dial the sender."""
    report: TelemetryReport | None
    is_private: bool = False
    """Whether the sender knows that the run uses differential privacy."""
    version: NodeVersion = NodeVersion()


class Echo(Record):
    """The response to a probe. It carries the gossip: what its sender knows about the run."""

    run: Name
    app_digest: Name
    digest: Name
    roster_version: Count
    is_aggregator: bool
    is_busy: bool
    """Whether a large transfer may have delayed the probe."""
    term: Term | None
    misses_aggregator: bool
    """Whether the sender takes that term's leader for lost: see `LeaderWatch.misses_leader`."""
    ending: RunEnding | None
    round: Count
    finished: dict[str, Any] | None
    waiting: str | None
    order: Count = 0
    """The number of the order that the sender follows. A standing node fetches a newer one."""
    version: NodeVersion = NodeVersion()


class CallSubscription(Record):
    """A client's request for the stream of its calls from the leader."""

    app_digest: Name
    epoch: Count
    has: Count | None
    """The id of a call of this epoch that the client is still running, and need not get again."""
    held: HeldPrefix | None = None
    """What the client has of the last content that it was sent, by this leader or another."""
    version: NodeVersion = Field(default_factory=own_version)


class CallRequest(FileHeader):
    """The leader's request that a client run its ClientApp. The message's content follows it."""

    epoch: Count
    id: Count
    round: Count
    message_id: str
    message_type: str
    group_id: str
    ttl: float | None
    partitions: Count
    seed_key: tuple[int | str, ...] | None
    state: Sha256 | None
    """The hash of the client's state as the leader last heard it. The client's own record wins."""
    is_in_round: bool
    """Whether the call belongs to a round of `Strategy.start`."""
    subject: Name
    """Empty if the round loop sends the message; else `own_sends.subject_of` that message."""
    ordinal: Count
    """n, if this is the client's n-th call with this round, type and subject."""
    is_retry: bool
    """Whether the user restarted the run after a failure, so a repeated call may differ."""
    is_speed_test: bool = False
    """If so, the client tests its link and replies with nothing. Its ClientApp does not run."""


class RemoteFault(Record):
    """Why a call gave no reply."""

    cause: Cause
    reason: Text
    traceback: Text | None = None
    place: Text | None = None


class CallResponse(FileHeader):
    """A client's response to a `CallRequest`. Unless there is `trouble`, the reply follows it."""

    epoch: Count
    id: Count
    state: Sha256 | None = None
    trouble: RemoteFault | None = None
    profile: NodeProfile | None = None
    app_seconds: Amount | None = None
    """How long the ClientApp took."""
    message_seconds: Amount | None = None
    """How long the call's content took to arrive, if it came in one go."""


class DownlinkReport(Record):
    """What a client has measured in the first half of a speed test. The second half follows."""

    bps: Amount


class BlobRequest(Record):
    """Asks a voter for one blob of a checkpoint."""

    name: Sha256
    held: HeldPrefix | None = None


class ReplicateRequest(Record):
    """Asks a voter to fetch the blobs of a commit from the sender, and to sync them to its disk."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    number: Count
    blobs: dict[Sha256, Count]
    enclosed: tuple[bytes, ...] = ()
    """The blobs that are new and small. Sending them inline saves a round trip for each."""


class HandoverRequest(Record):
    """The leader's request that another voter take over its role."""

    epoch: Count
    commits: Count
    reason: Text


class AdmitResponse(Record):
    """Tells a new voter the name and the URL of each member of etcd."""

    peers: dict[str, str]


class VotersResponse(Record):
    """The first serials of the voters that count toward a majority, and of those that run."""

    counted: tuple[Count, ...]
    live: tuple[Count, ...] = ()
    is_certain: bool
    """False if the key-value store is out of reach, in which case more voters may count."""


PROBE = RpcMethod("Probe", Probe, Echo, Access.MEMBER)
VIEW = RpcMethod("View", ViewRequest, NodeView, Access.MEMBER)
ROSTER = RpcMethod("Roster", SignedRoster, SignedRoster, Access.ANYONE)
VOTERS = RpcMethod("Voters", EmptyMessage, VotersResponse, Access.ANYONE)
CALLS = RpcMethod("Orders", CallSubscription, CallRequest, Access.MEMBER)
REPLY = RpcMethod("Reply", CallResponse, EmptyMessage, Access.MEMBER)
IS_CALL_OPEN = RpcMethod("Wanted", CallResponse, HeldPrefix, Access.MEMBER)
"""Asked before a reply is sent again. It is refused if the call is over."""
TEST_DOWNLINK = RpcMethod("TestDownlink", EmptyMessage, EmptyMessage, Access.MEMBER)
TEST_UPLINK = RpcMethod("TestUplink", DownlinkReport, EmptyMessage, Access.MEMBER)
AWAIT_TERM = RpcMethod("AwaitTerm", TermRequest, EmptyMessage, Access.MEMBER)
WEIGHTS = RpcMethod("Weights", WeightsRequest, WeightsHeader, Access.MEMBER)
BLOB = RpcMethod("Blob", BlobRequest, FileHeader, Access.VOTER)
REPLICATE = RpcMethod("Hold", ReplicateRequest, EmptyMessage, Access.VOTER)
HANDOVER = RpcMethod("Offer", HandoverRequest, Term, Access.VOTER)
ADMIT = RpcMethod("Admit", EmptyMessage, AdmitResponse, Access.VOTER)
TRANSFER_RAFT_LEADER = RpcMethod("Lead", EmptyMessage, EmptyMessage, Access.VOTER)
"""Asks the voter whose etcd is the Raft leader to pass that on to the sender's etcd."""
