"""What a cluster agrees on, and what a node knows of that."""

from typing import Annotated, Any

from pydantic import Field

from umbel.cluster.schema import MAX_NODES, Amount, Count, Name, Record, Sha256
from umbel.cluster.state.manifest import ClusterManifest

VIEW_FORMAT_VERSION = 1


class Term(Record):
    """One node's time as the aggregator. Each has a higher epoch than all before it."""

    epoch: Count
    node: Name
    reason: str


class ModelBlob(Record):
    """The blob in which a round's weights are."""

    round: Count
    blob: Sha256


class CheckpointRecord(Record):
    """All that the next aggregator needs, by name."""

    round: Count = 0
    """The last that is whole."""
    finished: dict[str, Any] | None = None
    """The fields of that `Round`."""
    heads: tuple[tuple[tuple[int, int, bool], dict[str, Any]], ...] = ()
    """The position and the head of the last checkpoint of each call of `Strategy.start`."""
    blobs: dict[Sha256, Count] = Field(default_factory=dict)
    """The size of each blob that those name."""
    model: ModelBlob | None = None
    states: dict[int, dict[int, Sha256]] = Field(default_factory=dict)
    """For the last call, the name of each client's state. The state itself stays on the client."""
    own_sends: tuple[str, ...] = ()
    """The hashes of what the app has sent by itself, outside the rounds of `Strategy.start`."""
    own_sends_in_round: tuple[str, ...] = ()
    """The same within a round, since the last of `heads`."""

    @property
    def has_trained(self) -> bool:
        """Whether any training counts yet, and not only the messages that ask for it."""
        return self.round > 0 or any(number > 0 for (_, number, _), _ in self.heads)


class Commit(Record):
    """A checkpoint that counts."""

    number: Count
    epoch: Count
    holders: tuple[Name, ...]
    checkpoint: CheckpointRecord


class RunEnding(Record):
    """How a run has ended: with weights if the app left any, and perhaps with an error.

    The weights of a run that was ruined are those of its last good round.
    """

    epoch: Count
    node: Name
    round: Count
    error: str | None = None
    is_bad_input: bool = False
    is_final: bool = False
    """Whether going on from the last round could not mend the error."""
    is_retried: bool = False
    """Whether its aggregator had --retry, so that it cannot be what that flag has meant."""
    weights: Sha256 | None = None
    weights_bytes: Count = 0


class MeasuredLink(Record):
    """What one node has measured to another."""

    rtt_seconds: Amount = 0
    jitter_seconds: Amount = 0
    loss: Annotated[float, Field(ge=0, le=1)] = 0


LINK_DOWN = MeasuredLink(loss=1)
Row = Annotated[dict[Name, MeasuredLink], Field(max_length=MAX_NODES)]


class NodeProfile(Record):
    """A node's machine, and what its training has used. None is not measured yet."""

    cores: Count | None = None
    ram_bytes: Count | None = None
    calls: Count = 0
    evaluations: Count = 0
    train_seconds: Amount | None = None
    example_seconds: Amount | None = None
    evaluation_seconds: Amount | None = None
    """For one example, as `example_seconds` is in training."""
    first_train_seconds: Amount | None = None
    cpu_load: Amount | None = None
    peak_ram_bytes: Count | None = None
    uplink_bps: Amount | None = None
    downlink_bps: Amount | None = None


class Overheads(Record):
    """What the aggregator has measured beyond the links and the ClientApp."""

    server_seconds: Amount | None = None
    commit_seconds: Amount | None = None
    call_seconds: dict[Name, Amount] = Field(default_factory=dict)


class TelemetryTable(Record):
    """The one latency table. The aggregator writes it, from what each node reports."""

    links: dict[Name, Row] = Field(default_factory=dict)
    profiles: dict[Name, NodeProfile] = Field(default_factory=dict)
    online: tuple[Name, ...] = ()
    overheads: Overheads = Overheads()


class NodeView(Record):
    """What one node knows of its run. It is also the file `status.json`."""

    format: int = VIEW_FORMAT_VERSION
    manifest: ClusterManifest
    term: Term | None = None
    round: Count = 0
    finished: dict[str, Any] | None = None
    model: ModelBlob | None = None
    """The last whole round that this node holds."""
    ending: RunEnding | None = None
    table: TelemetryTable = TelemetryTable()
    is_aggregator: bool = False
    waiting: str | None = None
    heard: Annotated[tuple[Name, ...], Field(fail_fast=True)] = ()
    """The nodes whose probes reach this one."""
    informed: Annotated[tuple[Name, ...], Field(fail_fast=True)] = ()
    """The nodes that are known to have the ending, and the weights with it."""
