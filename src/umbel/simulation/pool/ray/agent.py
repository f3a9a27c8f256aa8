"""The Ray actor on each machine. It runs the very pool that a local simulation has."""

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from umbel.errors import InputError
from umbel.flower.calls import Call, ClientState, Fault, PackedReply
from umbel.profiling.estimates import Estimates, UsageHistory
from umbel.profiling.machine import usable_memory_bytes
from umbel.profiling.profile import Profile
from umbel.rounds.client_states import ClientStates
from umbel.runtime.environment import app_environment
from umbel.runtime.spilling import ReplyStore
from umbel.simulation.pool.gpu.binding import VISIBLE_DEVICES, narrow_visible_gpus
from umbel.simulation.pool.gpu.server_vram import ServerNeed
from umbel.simulation.pool.interface import AttemptResult, Place, Vacancy
from umbel.simulation.pool.limits import Limits, ResourceRequest
from umbel.simulation.pool.local import LocalPool
from umbel.simulation.pool.ray.app_upload import Inventory
from umbel.simulation.pool.ray.broadcast import BroadcastReceiver, Consignment, Label
from umbel.simulation.pool.worker.launcher import WorkerLauncher
from umbel.simulation.pool.worker.main import WorkerSetup

_Answer = TypeVar("_Answer")
_BUSY_SECONDS = 0.25  # between two words of how much room there is
_IDLE_SECONDS = 2.0
_LINGER_SECONDS = 0.04
_LONGEST_LINE_BYTES = 1 << 16


class AgentSetup(NamedTuple):
    """What every machine of a run is told."""

    setup: WorkerSetup
    wishes: ResourceRequest
    estimates: Estimates
    inventory: Inventory
    environment: Mapping[str, str]


class Reservation(NamedTuple):
    """What Ray has set aside for the run on one machine."""

    cores: int
    memory_bytes: int
    gpus: int


class RemoteCall(NamedTuple):
    """A task without its arrays."""

    number: int
    call: Call
    labels: list[Label]
    node: ClientState | None
    history: UsageHistory | None


class RemoteResult(NamedTuple):
    """An `AttemptResult` without its call."""

    number: int
    outcome: PackedReply | Fault
    retried: bool
    place: Place
    started: float
    profile: Profile | None


class AgentReport(NamedTuple):
    """What has happened on a machine since it was last asked."""

    at: float
    results: list[RemoteResult]
    returned: list[int]
    vacancy: Vacancy
    notices: list[str]
    output: bytes


def versions() -> str:
    """What must be the same on all machines."""
    return f"Umbel {version('umbel')} and Flower {version('flwr')}"


class RayAgent:
    """The server has one `exchange` under way at any time, and only short calls run beside it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._numbers: dict[int, int] = {}  # of each client's errand, of which there is one at most
        self._results: list[RemoteResult] = []
        self._notices: list[str] = []
        self._output = b""
        self._is_woken = False
        self._failure: Future[Any] = Future()
        self._shelf = BroadcastReceiver()
        self._nodes = ClientStates()
        self._copy: Path | None = None

    def check_versions(self, wanted: str) -> None:
        """Raise unless this machine has the server's Umbel and Flower."""
        if (found := versions()) != wanted:
            raise InputError(f"it has {found}, and the server {wanted}; install the same")

    def examine_app(self, inventory: Inventory) -> dict[str, bytes] | None:
        """What this machine has at the path of the app's folder."""
        return inventory.digests_here()

    def open(
        self, commission: AgentSetup, share: Reservation, archive: bytes | None
    ) -> tuple[Limits, Vacancy]:
        """Load the app, and say what room there is for its clients."""
        setup, wishes, estimates, inventory, environment = commission
        if not share.gpus:
            os.environ[VISIBLE_DEVICES] = ""
        try:
            if archive:
                self._copy = Path(tempfile.mkdtemp(prefix="umbel-app-")).resolve()
                inventory.unpack(archive, self._copy)
                setup = replace(setup, project=replace(setup.project, directory=self._copy))
            limits = wishes.on(share.cores, min(usable_memory_bytes(), share.memory_bytes))
            reading, self._writing = os.pipe()
            self._listener = threading.Thread(target=self._listen, args=[reading], daemon=True)
            self._listener.start()
            nursery = WorkerLauncher.importing_app(
                setup,
                env=app_environment({**os.environ, **environment}, wishes.threads),
                cwd=setup.project.directory,
                stdout=self._writing,
                stderr=self._writing,
            )
        except BaseException:
            self._remove_copy()
            raise
        if nursery.visible_devices not in (None, os.environ.get(VISIBLE_DEVICES)):
            narrow_visible_gpus(nursery.visible_devices or "")
        replies = ReplyStore(Path(tempfile.gettempdir()), None, can_spill=False)
        self._pool = LocalPool(
            nursery, limits, replies, estimates, self._nodes, self, profiling=setup.profiling
        )
        return self._pool.muster()[0], self._vacancy()

    def exchange(self, errands: list[RemoteCall], consignment: Consignment) -> AgentReport:
        """Take new calls, and answer when there is something to tell."""
        self._shelf.stock(consignment)
        calls = []
        for number, call, labels, node, _ in errands:
            self._numbers[call.client] = number
            self._nodes.put(call.client, node)
            calls.append(call.with_blobs(self._shelf.blobs(labels)))
        if calls:
            self._pool.submit(calls, [errand.history for errand in errands])
        with self._changed:
            self._await_news()
            results, self._results, self._is_woken = self._results, [], False
            notices, self._notices = self._notices, []
        vacancy = self._vacancy()
        returned = [self._forget(call.client) for call in vacancy.returned]
        vacancy = vacancy._replace(returned=[])
        return AgentReport(
            time.monotonic(), results, returned, vacancy, notices, self._whole_lines()
        )

    def make_room_for(self, server: ServerNeed) -> None:
        """Free the VRAM that the ServerApp, which is on this machine, may use next."""
        self._await(self._pool.make_room_for(server))

    def wake(self) -> None:
        """End the exchange that waits, since there are calls for the next."""
        with self._changed:
            self._is_woken = True
            self._changed.notify()

    def close(self) -> bytes:
        """End the workers, and give the last of their output."""
        self._pool.close()
        os.close(self._writing)
        self._listener.join(_BUSY_SECONDS)
        self._remove_copy()
        return self._output

    def ended(self, ending: AttemptResult) -> None:
        """Keep a result for the server."""
        client = ending.call.client
        with self._changed:
            number = self._numbers[client] if ending.retried else self._forget(client)
            self._results.append(RemoteResult(number, *ending[1:]))
            if len(self._results) == 1 or self._has_idle_worker():
                self._changed.notify()

    def noticed(self, text: str, *, is_warning: bool = True) -> None:
        """Keep a notice for the server."""
        with self._changed:
            self._notices.append(text)

    def aborted(self, error: BaseException) -> None:
        """Make the present exchange fail."""
        self._failure.set_exception(error)
        self.wake()

    def _vacancy(self) -> Vacancy:
        return self._await(self._pool.vacancy())

    def _await(self, asked: Future[_Answer]) -> _Answer:
        """The pool's answer, or the error that has stopped the pool."""
        wait([asked, self._failure], return_when=FIRST_COMPLETED)
        if self._failure.done():
            self._failure.result()
        return asked.result()

    def _await_news(self) -> None:
        """While calls are queued here, results are gathered for a moment, to go together."""
        seconds = _BUSY_SECONDS if self._numbers else _IDLE_SECONDS
        if self._changed.wait_for(lambda: self._results or self._is_woken, seconds):
            self._changed.wait_for(
                lambda: self._is_woken or self._has_idle_worker(), _LINGER_SECONDS
            )

    def _has_idle_worker(self) -> bool:
        return len(self._numbers) < max(1, self._pool.workers)

    def _forget(self, client: int) -> int:
        self._nodes.put(client, None)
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
