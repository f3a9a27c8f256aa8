"""The Ray agent: the actor on each machine, which runs a local pool there."""

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from umbel.errors import InputError
from umbel.flower.calls import Call, ClientState, Fault, PackedReply
from umbel.flower.codec.partial_sum import PartialSum
from umbel.flower.codec.spill import Extent, StoredArray, real_disk
from umbel.profiling.estimates import Estimates, UsageHistory
from umbel.profiling.machine import usable_memory_bytes
from umbel.profiling.profile import Profile
from umbel.rounds.client_states import ClientStates
from umbel.runtime.environment import app_environment
from umbel.runtime.spilling import ReplyStore
from umbel.simulation.pool.gpu.binding import VISIBLE_DEVICES, narrow_visible_gpus
from umbel.simulation.pool.gpu.server_vram import ServerNeed
from umbel.simulation.pool.interface import AttemptPlace, AttemptResult, MachineStatus
from umbel.simulation.pool.limits import Limits, ResourceRequest
from umbel.simulation.pool.local import LocalPool
from umbel.simulation.pool.ray.app_upload import AppListing
from umbel.simulation.pool.ray.broadcast import BlobRef, BroadcastReceiver, BroadcastUpdate
from umbel.simulation.pool.worker.launcher import WorkerLauncher
from umbel.simulation.pool.worker.main import WorkerSetup

_BUSY_SECONDS = 0.25  # between two reports of the machine's status
_IDLE_SECONDS = 2.0
_LINGER_SECONDS = 0.04
_LONGEST_LINE_BYTES = 1 << 16


class AgentSetup(NamedTuple):
    """What every machine of a run is told."""

    setup: WorkerSetup
    request: ResourceRequest
    estimates: Estimates
    listing: AppListing
    environment: Mapping[str, str]
    runs: int = 1
    """How many runs divide each machine between them."""


class Reservation(NamedTuple):
    """What Ray has set aside for the run on one machine."""

    cores: int
    memory_bytes: int
    gpus: int


class RemoteCall(NamedTuple):
    """A call as it is sent to a machine. Its arrays are broadcast, and named by `refs`."""

    number: int
    call: Call
    refs: list[BlobRef]
    state: ClientState | None
    history: UsageHistory | None


class RemoteResult(NamedTuple):
    """An `AttemptResult` with its call's number in place of the call."""

    number: int
    outcome: PackedReply | Fault
    retried: bool
    place: AttemptPlace
    started: float
    profile: Profile | None
    kept: tuple[bytes | StoredArray, ...] = ()
    """Stands for the reply's arrays, if they are in the machine's sum and stay on its disk."""


class AgentReport(NamedTuple):
    """What has happened on a machine since it was last asked."""

    at: float
    results: list[RemoteResult]
    returned: list[int]
    status: MachineStatus
    notices: list[str]
    output: bytes


def versions() -> str:
    """What must be the same on all machines."""
    return f"Umbel {version('umbel')} and Flower {version('flwr')}"


class RayAgent:
    """Runs the calls that `exchange` brings, and returns their results.

    The server always has one `exchange` under way. Its other requests are short, and run beside
    that.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._numbers: dict[
            int, int
        ] = {}  # of each client's open call, of which it has at most one
        self._results: list[RemoteResult] = []
        self._notices: list[str] = []
        self._output = b""
        self._is_woken = False
        self._kept: dict[int, tuple[bytes | Extent, ...]] = {}
        self._broadcast = BroadcastReceiver()
        self._client_states = ClientStates()
        self._copy: Path | None = None

    def check_versions(self, wanted: str) -> None:
        """Raise unless this machine has the server's Umbel and Flower."""
        if (found := versions()) != wanted:
            raise InputError(f"it has {found}, and the server {wanted}; install the same")

    def examine_app(self, listing: AppListing) -> dict[str, bytes] | None:
        """The hashes of the files that this machine has at the path of the app's folder."""
        return listing.digests_here()

    def open(
        self, agent_setup: AgentSetup, share: Reservation, archive: bytes | None
    ) -> tuple[Limits, MachineStatus]:
        """Load the app, and say what room there is for its clients."""
        setup, request, estimates, listing, environment, _ = agent_setup
        if not share.gpus:
            os.environ[VISIBLE_DEVICES] = ""
        try:
            cwd = os.path.relpath(setup.pickled.cwd, listing.directory) if setup.pickled else "."
            if archive:
                self._copy = Path(tempfile.mkdtemp(prefix="umbel-app-")).resolve()
                listing.unpack(archive, self._copy)
                setup = replace(setup, project=replace(setup.project, directory=self._copy))
            limits = request.on(share.cores, min(usable_memory_bytes(), share.memory_bytes))
            reading, self._writing = os.pipe()
            self._listener = threading.Thread(target=self._listen, args=[reading], daemon=True)
            self._listener.start()
            launcher = WorkerLauncher.importing_app(
                setup,
                env=app_environment({**os.environ, **environment}, request.threads),
                cwd=_existing(setup.project.directory / cwd, setup.project.directory),
                stdout=self._writing,
                stderr=self._writing,
            )
        except BaseException:
            self._remove_copy()
            raise
        if launcher.visible_devices not in (None, os.environ.get(VISIBLE_DEVICES)):
            narrow_visible_gpus(launcher.visible_devices or "")
        disk = real_disk(scratch := Path(tempfile.gettempdir()))
        replies = ReplyStore(disk or scratch, None, can_spill=bool(disk))
        self._pool = LocalPool(
            launcher,
            limits,
            replies,
            estimates,
            self._client_states,
            self,
            profiling=setup.profiling,
        )
        return self._pool.wait_for_machines()[0], self._pool.status()

    def exchange(
        self, remote_calls: list[RemoteCall], update: BroadcastUpdate, unused_replies: list[int]
    ) -> AgentReport:
        """Take new calls, and return when there are results, or after a while without any."""
        for number in unused_replies:
            del self._kept[number]
        self._broadcast.apply(update)
        calls = []
        for number, call, refs, client_state, _ in remote_calls:
            self._numbers[call.client] = number
            self._client_states.put(call.client, client_state)
            calls.append(call.with_blobs(self._broadcast.blobs(refs)))
        if calls:
            self._pool.submit(calls, [remote.history for remote in remote_calls])
        with self._changed:
            self._await_results()
            results, self._results, self._is_woken = self._results, [], False
            notices, self._notices = self._notices, []
        status = self._pool.status()
        returned = [self._forget(call.client) for call in status.returned]
        status = status._replace(returned=[])
        return AgentReport(
            time.monotonic(), results, returned, status, notices, self._whole_lines()
        )

    def make_room_for(self, server: ServerNeed) -> None:
        """Free the VRAM that the ServerApp, which is on this machine, may use next."""
        self._pool.make_room_for(server)

    def take_sum(self, number: int) -> PartialSum:
        """Add up the workers' sums for a fold, whose calls have all ended."""
        return self._pool.take_sum(number)

    def read(self, number: int, index: int) -> bytes:
        """Read one array of a call's reply, which has been kept here."""
        extent = self._kept[number][index]
        assert isinstance(extent, Extent)
        return extent.read()

    def wake(self) -> None:
        """Make the waiting `exchange` return, since the server has calls for the next."""
        with self._changed:
            self._is_woken = True
            self._changed.notify()

    def close(self) -> bytes:
        """End the workers, and return the last of their output."""
        self._pool.close()
        os.close(self._writing)
        self._listener.join(_BUSY_SECONDS)
        self._remove_copy()
        return self._output

    def ended(self, result: AttemptResult) -> None:
        """Keep a result for the server."""
        call, outcome, retried, place, started, profile, _ = result
        with self._changed:
            number = self._numbers[call.client] if retried else self._forget(call.client)
            kept: tuple[bytes | StoredArray, ...] = ()
            if isinstance(outcome, PackedReply) and outcome.spilled:
                kept, outcome = self._keep(number, outcome.spilled), outcome._replace(spilled=())
            self._results.append(
                RemoteResult(number, outcome, retried, place, started, profile, kept)
            )
            if len(self._results) == 1 or self._has_idle_worker():
                self._changed.notify()

    def confirmed(self, calls: Sequence[Call]) -> None:
        """A local pool gives no provisional results."""

    def noticed(self, text: str, *, is_warning: bool = True) -> None:
        """Keep a notice for the server."""
        with self._changed:
            self._notices.append(text)

    def aborted(self, error: BaseException) -> None:
        """Make the present exchange fail."""
        self.wake()

    def _keep(
        self, number: int, blobs: tuple[bytes | Extent, ...]
    ) -> tuple[bytes | StoredArray, ...]:
        self._kept[number] = blobs
        return tuple(
            StoredArray(index, len(blob), blob.summary) if isinstance(blob, Extent) else blob
            for index, blob in enumerate(blobs)
        )

    def _await_results(self) -> None:
        """Wait for a result. While no worker is idle, wait a moment for more to send with it."""
        seconds = _BUSY_SECONDS if self._numbers else _IDLE_SECONDS
        if self._changed.wait_for(lambda: self._results or self._is_woken, seconds):
            self._changed.wait_for(
                lambda: self._is_woken or self._has_idle_worker(), _LINGER_SECONDS
            )

    def _has_idle_worker(self) -> bool:
        return len(self._numbers) < max(1, self._pool.workers)

    def _forget(self, client: int) -> int:
        self._client_states.put(client, None)
        return self._numbers.pop(client)

    def _listen(self, reading: int) -> None:
        while output := os.read(reading, _LONGEST_LINE_BYTES):
            with self._changed:
                self._output += output

    def _whole_lines(self) -> bytes:
        with self._changed:
            end = self._output.rfind(b"\n") + 1
            end = len(self._output) if len(self._output) - end > _LONGEST_LINE_BYTES else end
            lines, self._output = self._output[:end], self._output[end:]
        return lines

    def _remove_copy(self) -> None:
        if self._copy:
            shutil.rmtree(self._copy, ignore_errors=True)


def _existing(*folders: Path) -> Path:
    return next(folder for folder in folders if folder.is_dir())
