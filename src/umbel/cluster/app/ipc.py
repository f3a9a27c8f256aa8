"""The messages between a node and its own processes, the worker and the engine."""

from pathlib import Path
from typing import Literal, NamedTuple

from umbel.cluster.options import NodeOptions
from umbel.cluster.rpc.protocol import CallRequest, CallResponse
from umbel.cluster.state.records import CheckpointRecord, MeasuredLink
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.flower.app.project import RunConfig
from umbel.profiling.profile import Profile
from umbel.runs.target import Reached

Role = Literal["worker", "engine"]


class AppSetup(NamedTuple):
    """What the worker and the engine know from their start."""

    options: NodeOptions
    run_folder: NodeRunFolder
    partition: int
    first_config: RunConfig | None = None
    """The run config before any extension, if the run has been extended."""


class ImportPlan(NamedTuple):
    """What the fork server imports, for its children to share."""

    imports_app: bool
    """If False, each child imports the app for itself."""
    is_unseeded: bool
    """Whether all randomness must come from the system."""
    libraries: tuple[str, ...] = ()
    """Modules that the children can share even if they cannot share the app."""


class Ready(NamedTuple):
    """From either child: the app is imported. If it cannot be, the error is sent instead."""


class RunCall(NamedTuple):
    """For the worker: a call, the file with its content, and the file for the reply."""

    request: CallRequest
    content: Path
    reply: Path


class CallDone(NamedTuple):
    """From the worker: a call has ended, and the file for its reply has been written."""

    response: CallResponse
    profile: Profile | None = None
    examples: float | None = None


class ClusterSnapshot(NamedTuple):
    """For the engine: the cluster as it is now. Lists are by partition."""

    names: list[str]
    members: frozenset[int]
    online: frozenset[int]
    successors: frozenset[int]
    """The voters that could take the role."""
    mean_seconds: list[float]
    links: list[MeasuredLink | None]
    """What each node has measured to the aggregator."""
    train_seconds: list[float | None]


class TermStart(NamedTuple):
    """For the engine: this node is now the aggregator, and goes on from this checkpoint."""

    epoch: int
    checkpoint: CheckpointRecord
    snapshot: ClusterSnapshot
    grace_seconds: float
    """How long a client that has lost its connection is waited for."""
    is_retry: bool
    """Whether the user has started the run again, after a failure or with other code."""
    is_trial: bool = False
    """Whether to report how each loop begins, as a `LoopChange` that needs an `Ack`."""


class Dispatch(NamedTuple):
    """From the engine: a client's one open call, or None once that is no longer wanted."""

    client: int
    request: CallRequest | None
    content: Path | None = None


class ReplyReceived(NamedTuple):
    """For the engine: a client has replied, and this file holds the content."""

    client: int
    response: CallResponse
    reply: Path
    seconds: float | None
    """How long the reply took to arrive, if it came in one go."""


class TransferLeadership(NamedTuple):
    """From the engine: offer the role to this node. An `Ack` follows only if it declines."""

    node: int
    reason: str


class Ack(NamedTuple):
    """For the engine: its commit, or its `TransferLeadership`, has been dealt with."""


class Waiting(NamedTuple):
    """From the engine: what the next round is waiting for, or None once it goes on."""

    text: str | None


class TimedCall(NamedTuple):
    """A call that was answered."""

    client: int
    seconds: float
    """From its send to its reply, less the time in the ClientApp."""
    message_seconds: float | None
    reply_seconds: float | None
    """The parts of that in which the two were arriving; None for one that broke off."""


class RoundTiming(NamedTuple):
    """From the engine: where the last round's time went."""

    server_seconds: float
    commit_seconds: float
    calls: list[TimedCall]
    is_first: bool = False
    """Whether it was the first round of the term, which also opens connections and loads code."""


class AppFinished(NamedTuple):
    """From the engine: the ServerApp has returned. If it raised, that error is sent."""

    weights: str | None
    failure: str | None = None
    """Why the run is ruined, if it is. `weights` are then the last good ones, if any."""
    reached: Reached | None = None


class HostFailure(NamedTuple):
    """From the engine: the fault is this machine's and not the app's, so another may do better."""

    text: str
