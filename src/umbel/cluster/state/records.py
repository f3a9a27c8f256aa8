"""The records of a run: what the voters agree on, what nodes measure, and what one node knows."""

from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from umbel.cluster.schema import (
    MAX_NODES,
    Amount,
    Count,
    LedgerRecord,
    Name,
    Record,
    Sha256,
    known_fields,
)
from umbel.cluster.state.manifest import ClusterManifest
from umbel.cluster.versions import NodeVersion
from umbel.runs.target import Reached

VIEW_FORMAT_VERSION = 1


class Term(LedgerRecord):
    """One node's time as the leader. Each term has a higher epoch than all before it."""

    epoch: Count
    node: Name
    reason: str


class ModelBlob(LedgerRecord):
    """Names the blob that holds a round's weights."""

    round: Count
    blob: Sha256


class CheckpointRecord(LedgerRecord):
    """Everything that the next leader needs to go on. Large parts are blobs, named by hash."""

    round: Count = 0
    """The last round that is complete."""
    finished: dict[str, Any] | None = None
    """The fields of that round's `Round`."""
    heads: tuple[tuple[tuple[int, int, bool], dict[str, Any]], ...] = ()
    """For each call of `Strategy.start`, the position and the head of its last checkpoint."""
    blobs: dict[Sha256, Count] = Field(default_factory=dict)
    """The size of each blob that the heads refer to."""
    model: ModelBlob | None = None
    states: dict[int, dict[int, Sha256]] = Field(default_factory=dict)
    """For the last `Strategy.start`, the hash of each client's state, which stays on the client."""
    own_sends: tuple[str, ...] = ()
    """The hashes of the messages that the app itself has sent outside `Strategy.start`."""
    own_sends_in_round: tuple[str, ...] = ()
    """The hashes of the messages that the app itself has sent since the last of `heads`."""

    has_later_states: bool = False
    """Whether a client's state has changed in the app's own rounds since the last of `heads`."""

    @property
    def loop_round(self) -> int:
        """The last round with a checkpoint. Messages that the app sends itself may make more."""
        return max((int(head["run_round"]) for _, head in self.heads), default=0)

    @property
    def has_trained(self) -> bool:
        """Whether this holds a result of training, and not only the first round's messages."""
        return self.round > 0 or any(number > 0 for (_, number, _), _ in self.heads)


class Commit(LedgerRecord):
    """A checkpoint that a majority of the voters holds, as written to the key-value store."""

    number: Count
    epoch: Count
    holders: tuple[Name, ...]
    checkpoint: CheckpointRecord


class RunEnding(LedgerRecord):
    """How a run has ended: with weights if the app left any, and perhaps with an error.

    If training broke the model, the weights are those of the last good round.
    """

    epoch: Count
    node: Name
    round: Count
    error: str | None = None
    is_bad_input: bool = False
    is_final: bool = False
    """Whether the error is one that going on from the last round could not mend."""
    is_retried: bool = False
    """Whether the leader ran with --retry. If so, --retry does not override this failure."""
    weights: Sha256 | None = None
    weights_bytes: Count = 0
    reached: Annotated[Reached | None, BeforeValidator(partial(known_fields, Reached))] = None


class MeasuredLink(Record):
    """What one node has measured of its link to another. A `loss` of 1 means that it is down."""

    rtt_seconds: Amount = 0
    jitter_seconds: Amount = 0
    loss: Annotated[float, Field(ge=0, le=1)] = 0


LINK_DOWN = MeasuredLink(loss=1)
Row = Annotated[dict[Name, MeasuredLink], Field(max_length=MAX_NODES)]
"""One node's links, by the name of the node at the other end."""


class NodeProfile(Record):
    """A node's hardware, and what its calls have used. None means not measured yet."""

    cores: Count | None = None
    ram_bytes: Count | None = None
    calls: Count = 0
    evaluations: Count = 0
    train_seconds: Amount | None = None
    example_seconds: Amount | None = None
    evaluation_seconds: Amount | None = None
    """The time to evaluate one example; `example_seconds` is the time to train on one."""
    first_train_seconds: Amount | None = None
    cpu_load: Amount | None = None
    peak_ram_bytes: Count | None = None
    uplink_bps: Amount | None = None
    downlink_bps: Amount | None = None
    """The two rates are only in stored tables. Now the leader measures them: see `Overheads`."""


class Overheads(Record):
    """What the leader has measured: the data rates, and the time beyond links and ClientApp."""

    server_seconds: Amount | None = None
    commit_seconds: Amount | None = None
    server_warmup_seconds: Amount | None = None
    call_seconds: dict[Name, Amount] = Field(default_factory=dict)
    uplink_bps: dict[Name, Amount] = Field(default_factory=dict)
    downlink_bps: dict[Name, Amount] = Field(default_factory=dict)


class TelemetryTable(LedgerRecord):
    """All links and profiles of the cluster, which each voter builds from the nodes' reports.

    It is large, so it goes into the key-value store only once, when the run ends.
    """

    links: dict[Name, Row] = Field(default_factory=dict)
    profiles: dict[Name, NodeProfile] = Field(default_factory=dict)
    online: tuple[Name, ...] = ()
    overheads: Overheads = Overheads()
    versions: dict[Name, NodeVersion] = Field(default_factory=dict)


class TelemetrySummary(LedgerRecord):
    """The little of the leader's table that the other voters must share, in the key-value store."""

    mean_seconds: dict[Name, Amount] = Field(default_factory=dict)
    """The mean round trip of each voter that has one. It decides the order of succession."""
    online: tuple[Name, ...] = ()
    overheads: Overheads = Overheads()


class NodeView(Record):
    """What one node knows about its run. It is stored as `status.json`, and sent on request."""

    format: int = VIEW_FORMAT_VERSION
    manifest: ClusterManifest
    term: Term | None = None
    round: Count = 0
    finished: dict[str, Any] | None = None
    model: ModelBlob | None = None
    """The weights of the last complete round of which this node has a copy."""
    ending: RunEnding | None = None
    table: TelemetryTable = TelemetryTable()
    is_aggregator: bool = False
    waiting: str | None = None
    heard: Annotated[tuple[Name, ...], Field(fail_fast=True)] = ()
    """The nodes whose heartbeats reach this one."""
    informed: Annotated[tuple[Name, ...], Field(fail_fast=True)] = ()
    """The nodes that are known to have the run's ending and its final weights."""
    order: Count = 0
    """The number of the order that a standing node follows, or 0."""
    is_earlier: bool = False
    """Whether the node that sends this has gone on to another run."""
    is_settled: bool = False
    """For an earlier run, whether this node has all that it can learn of the end."""

    @property
    def epoch(self) -> int:
        """The highest epoch that the node has heard of."""
        return max(self.term.epoch if self.term else 0, self.ending.epoch if self.ending else 0)
