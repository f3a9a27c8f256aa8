"""Finds the machines of a Ray cluster, as they come, and sets up an agent on each."""

import socket
import threading
from collections import Counter, deque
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
from umbel.simulation.pool.interface import MachineStatus
from umbel.simulation.pool.limits import Limits
from umbel.simulation.pool.ray.agent import AgentSetup, RayAgent, Reservation, versions

_POLL_SECONDS = 0.5
_START_SECONDS = 120.0
_MAX_AGENT_STARTS = 3  # on one machine, whose agent may die while the machine lives on


@dataclass(eq=False, slots=True)
class Machine:
    """The server's handle on an agent."""

    node_id: str
    name: str
    actor: Any
    limits: Limits
    gpu_bytes: int
    """What its largest GPU has for clients."""
    objects: set[int] = field(default_factory=set)
    """The numbers of the broadcast objects that it holds."""
    unused_replies: deque[int] = field(default_factory=deque)
    """The numbers of the calls whose replies it need keep no longer."""
    workers: int = 0
    is_asked: bool = False
    is_woken: bool = False

    @property
    def shares_gpus_with_server(self) -> bool:
        """Whether it is the machine that this process runs on, and has GPUs."""
        return bool(self.limits.gpus) and self.name.startswith(f"{socket.gethostname()}/")


class MachineMonitor:
    """Watches for machines, and reserves all that Ray has free on each.

    `joined` and `refused` are called on threads of its own.
    """

    def __init__(
        self,
        agent_setup: AgentSetup,
        joined: Callable[[Machine, MachineStatus], None],
        refused: Callable[[str, UmbelError], None],
    ) -> None:
        self._agent_setup = agent_setup
        self._joined = joined
        self._refused = refused
        self._in_use: set[str] = set()
        self._agent_starts: Counter[str] = Counter()
        self._openers: list[threading.Thread] = []
        self._packing = threading.Lock()
        self._closed = threading.Event()
        self._find_machines()
        self._poller = threading.Thread(target=self._run, name="umbel-survey", daemon=True)
        self._poller.start()

    @property
    def is_opening(self) -> bool:
        """Whether an agent is still starting on any machine."""
        return any(opener.is_alive() for opener in self._openers)

    def stop(self, machine: Machine, *, may_return: bool) -> None:
        """Kill a machine's agent. If it `may_return`, a new agent is started there."""
        ray.kill(machine.actor)
        if may_return:
            self._in_use.discard(machine.node_id)

    def close(self) -> None:
        """Stop watching for machines."""
        self._closed.set()
        self._poller.join(_POLL_SECONDS)

    def _run(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            with suppress(RayError):  # the head is slow to answer, or gone
                self._find_machines()

    def _find_machines(self) -> None:
        ray_nodes = [
            node
            for node in ray.nodes()  # type: ignore[no-untyped-call]
            if node["Alive"] and node["Resources"].get("CPU", 0) >= 1
            if node["NodeID"] not in self._in_use
            if self._agent_starts[node["NodeID"]] < _MAX_AGENT_STARTS
        ]
        resources = available_resources_per_node() if ray_nodes else {}  # type: ignore[no-untyped-call]
        for node in ray_nodes:
            free = resources.get(node_id := node["NodeID"], {})
            share = _share_of(node["Resources"], free, self._agent_setup.runs)
            if share.cores and share.memory_bytes:
                self._in_use.add(node_id)
                self._agent_starts[node_id] += 1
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
                max_concurrency=4,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            )
            .remote()
        )
        try:
            ray.get(actor.check_versions.remote(versions()), timeout=_START_SECONDS)
            listing = self._agent_setup.listing
            digests = ray.get(actor.examine_app.remote(listing))
            with self._packing:
                archive = None if listing.matches(digests) else self._archive
            limits, status = ray.get(actor.open.remote(self._agent_setup, share, archive))
        except Exception as error:
            if not self._closed.is_set():
                ray.kill(actor)
                if self._agent_starts[node_id] == 1:  # Ray lists a dead machine for a while
                    self._refused(name, explain(error))
        else:
            self._joined(Machine(node_id, name, actor, limits, status.whole.vram_bytes), status)

    @cached_property
    def _archive(self) -> Any:
        return ray.put(self._agent_setup.listing.pack())


def _share_of(total: dict[str, float], free: dict[str, float], runs: int) -> Reservation:
    """One run's part of a machine, as far as it is free. A run waits for a GPU that is taken."""
    parts = (min(free.get(k, 0), max(1, total.get(k, 0) // runs)) for k in ("CPU", "memory", "GPU"))
    share = Reservation(*map(int, parts))
    return Reservation(0, 0, 0) if runs > 1 and total.get("GPU") and not share.gpus else share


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
