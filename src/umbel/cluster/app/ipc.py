"""What a node and its own processes tell each other. Only here is pickle used."""

import pickle
import socket
import struct
import threading
from pathlib import Path
from typing import Any, NamedTuple

from umbel.cluster.options import NodeOptions
from umbel.cluster.rpc.protocol import CallRequest, CallResponse
from umbel.cluster.state.records import CheckpointRecord, MeasuredLink
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.profiling.profile import Profile

LENGTH = struct.Struct("Q")


class AppSetup(NamedTuple):
    """What each process knows from its start."""

    settings: NodeOptions
    home: NodeRunFolder
    partition: int


class Ready(NamedTuple):
    """The app is imported. If it cannot be, its error is sent in place of this."""

    may_fork: bool = True
    """If not, each process imports the app for itself."""
    is_secret: bool = False
    """Whether nothing may be seeded."""
    libraries: tuple[str, ...] = ()
    """The modules that those processes can share all the same."""


class RunCall(NamedTuple):
    """For the worker: a call, the file with its content, and the file for the reply."""

    order: CallRequest
    content: Path
    reply: Path


class CallDone(NamedTuple):
    """From the worker."""

    outcome: CallResponse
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
    """For the engine: this node has the role."""

    epoch: int
    checkpoint: CheckpointRecord
    scene: ClusterSnapshot
    grace_seconds: float
    is_retry: bool
    """Whether the user has started the run again, after a failure or with other code."""


class Dispatch(NamedTuple):
    """From the engine: a client's one open call, or None once that is no longer wanted."""

    client: int
    order: CallRequest | None
    content: Path | None = None


class ReplyReceived(NamedTuple):
    """For the engine."""

    client: int
    outcome: CallResponse
    reply: Path


class TransferLeadership(NamedTuple):
    """From the engine. Like a `Checkpoint`, it is answered by `Ack`, if the role is still here."""

    node: int
    reason: str


class Ack(NamedTuple):
    """For the engine."""


class Waiting(NamedTuple):
    """From the engine: why no round goes on, or None."""

    text: str | None


class TimedCall(NamedTuple):
    """A call that was answered."""

    client: int
    seconds: float
    """From its send to its reply, less the time in the ClientApp."""
    down_bytes: int
    up_bytes: int
    recipients: int
    """How many were sent a message together with it."""


class RoundTiming(NamedTuple):
    """From the engine: where the last round's time went."""

    server_seconds: float
    commit_seconds: float
    calls: list[TimedCall]


class AppFinished(NamedTuple):
    """From the engine: the ServerApp has returned. If it raised, that error is sent."""

    weights: str | None
    failure: str | None = None
    """Why its rounds have been in vain. `weights` are then the last good ones, if any."""


class HostFailure(NamedTuple):
    """From the engine: the fault is this machine's and not the app's, so another may do better."""

    text: str


def frame(note: object) -> bytes:
    """A note as it goes onto the socket."""
    data = pickle.dumps(note, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


class Line:
    """A blocking end of the socket. Any thread may send."""

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(fileno=fd)
        self._lock = threading.Lock()

    def send(self, note: object) -> None:
        """Send one note."""
        with self._lock:
            self.socket.sendall(frame(note))

    def receive(self) -> Any:
        """Wait for one note. Raises `EOFError` when the other end is gone."""
        return pickle.loads(self._exactly(LENGTH.unpack(self._exactly(LENGTH.size))[0]))

    def _exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise EOFError
            data += more
        return bytes(data)
