"""Finds the machines of a Ray cluster, as they come, and sets up an outpost on each."""

import socket
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from umbel.errors import RunError, UmbelError
from umbel.simulation.pool.interface import Vacancy
from umbel.simulation.pool.limits import Limits
from umbel.simulation.pool.ray.agent import AgentSetup, RayAgent, Reservation, versions

_SURVEY_SECONDS = 0.5
_START_SECONDS = 120.0
_ENLISTMENTS = 3  # of one machine, whose outpost may die while it lives on


@dataclass(eq=False, slots=True)
class Machine:
    """The server's handle on an outpost."""

    node_id: str
    name: str
    actor: Any
    limits: Limits
    gpu_bytes: int
    """What its largest GPU has for clients."""
    parcels: set[int] = field(default_factory=set)
    workers: int = 0
    is_asked: bool = False
    is_woken: bool = False

    @property
    def shares_gpus_with_server(self) -> bool:
        """Whether it is the machine that this process runs on, and has GPUs."""
        return bool(self.limits.gpus) and self.name.startswith(f"{socket.gethostname()}/")


class Recruiter:
    """Takes all that Ray has free on each machine. It reports on threads of its own."""

    def __init__(
        self,
        commission: AgentSetup,
        joined: Callable[[Machine, Vacancy], None],
        refused: Callable[[str, UmbelError], None],
    ) -> None:
        self._commission = commission
        self._joined = joined
        self._refused = refused
        self._engaged: set[str] = set()
        self._enlistments: Counter[str] = Counter()
        self._openers: list[threading.Thread] = []
        self._packing = threading.Lock()
        self._closed = threading.Event()
        self._survey()
        self._surveyor = threading.Thread(target=self._run, name="umbel-survey", daemon=True)
        self._surveyor.start()

    @property
    def is_opening(self) -> bool:
        """Whether any machine is still on its way."""
        return any(opener.is_alive() for opener in self._openers)

    def dismiss(self, machine: Machine, *, may_return: bool) -> None:
        """End an outpost."""
        ray.kill(machine.actor)
        if may_return:
            self._engaged.discard(machine.node_id)

    def close(self) -> None:
        """Look no further."""
        self._closed.set()
        self._surveyor.join(_SURVEY_SECONDS)

    def _run(self) -> None:
        while not self._closed.wait(_SURVEY_SECONDS):
            with suppress(RayError):  # the head is slow to answer, or gone
                self._survey()

    def _survey(self) -> None:
        nodes = [
            node
            for node in ray.nodes()  # type: ignore[no-untyped-call]
            if node["Alive"] and node["Resources"].get("CPU", 0) >= 1
            if node["NodeID"] not in self._engaged
            if self._enlistments[node["NodeID"]] < _ENLISTMENTS
        ]
        resources = available_resources_per_node() if nodes else {}  # type: ignore[no-untyped-call]
        for node in nodes:
            free = resources.get(node_id := node["NodeID"], {})
            share = Reservation(*(int(free.get(key, 0)) for key in ("CPU", "memory", "GPU")))
            if share.cores and share.memory_bytes:
                self._engaged.add(node_id)
                self._enlistments[node_id] += 1
                name = f"{node['NodeManagerHostname']}/{node_id[:6]}"
                opener = threading.Thread(
                    target=self._open, args=[node_id, name, share], daemon=True
                )
                opener.start()
                self._openers = [*self._openers, opener]

    def _open(self, node_id: str, name: str, share: Reservation) -> None:
        actor: Any = (
            ray.remote(RayAgent)
            .options(
                num_cpus=share.cores,
                num_gpus=share.gpus,
                memory=share.memory_bytes,
                max_concurrency=3,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            )
            .remote()
        )
        try:
            ray.get(actor.check_versions.remote(versions()), timeout=_START_SECONDS)
            inventory = self._commission.inventory
            digests = ray.get(actor.examine_app.remote(inventory))
            with self._packing:
                archive = None if inventory.matches(digests) else self._archive
            limits, vacancy = ray.get(actor.open.remote(self._commission, share, archive))
        except Exception as error:
            if not self._closed.is_set():
                ray.kill(actor)
                if self._enlistments[node_id] == 1:  # a dead machine passes for alive a while
                    self._refused(name, explain(error))
        else:
            self._joined(Machine(node_id, name, actor, limits, vacancy.whole.vram_bytes), vacancy)

    @cached_property
    def _archive(self) -> Any:
        return ray.put(self._commission.inventory.pack())


def explain(error: BaseException) -> UmbelError:
    """What went wrong on a machine, without Ray's wrapping."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, UmbelError):
        return cause
    if isinstance(cause, GetTimeoutError):
        return RunError("Ray did not give what it showed as free there; other jobs may hold parts")
    if "No module named 'umbel'" in str(cause):
        return RunError("Umbel is not installed in the Python environment that Ray runs in there")
    return RunError(f"{type(cause).__name__}: {cause}")
