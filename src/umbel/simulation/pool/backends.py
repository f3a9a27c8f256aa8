"""Sets up the workers of a simulation: on this machine, or on a Ray cluster."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from umbel.flower.app.loading import modules_to_preload
from umbel.profiling.estimates import Estimates
from umbel.rounds.client_states import ClientStates
from umbel.runtime.fork_safety import import_and_check
from umbel.runtime.spilling import ReplyStore
from umbel.simulation.pool.interface import Pool, PoolListener
from umbel.simulation.pool.limits import ResourceRequest
from umbel.simulation.pool.local import LocalPool
from umbel.simulation.pool.worker.launcher import WorkerLauncher
from umbel.simulation.pool.worker.main import WorkerSetup
from umbel.simulation.settings import SimulationSettings

OpenPool = Callable[[ReplyStore, Estimates, ClientStates, PoolListener], Pool]


@contextmanager
def backend_for(settings: SimulationSettings) -> Iterator[OpenPool]:
    """Import the ClientApp, and yield what opens the pool."""
    if settings.backend == "local":
        yield _local(settings)
        return
    from umbel.simulation.pool.ray.connection import connected

    with connected(settings.ray_address, settings.cores) as environment:
        yield _on_ray(settings, environment)


def _local(settings: SimulationSettings) -> OpenPool:
    setup, obstacle = _load(settings)
    limits = _wishes(settings).within(settings.cores, settings.memory_bytes)
    limits = replace(limits, binds_server=settings.memory_is_given)
    nursery = WorkerLauncher.from_this_process(setup, is_fork_safe=obstacle is None)
    return partial(LocalPool, nursery, limits, profiling=settings.profiling, has_server=True)


def _on_ray(settings: SimulationSettings, environment: dict[str, str]) -> OpenPool:
    from umbel.simulation.pool.ray.agent import AgentSetup
    from umbel.simulation.pool.ray.app_upload import Inventory
    from umbel.simulation.pool.ray.pool import RayPool

    inventory = Inventory.take(settings.project.directory)
    setup, _ = _load(settings)  # here too, so that the server's seeds are those of a local run

    def open_pool(
        replies: ReplyStore, estimates: Estimates, nodes: ClientStates, listener: PoolListener
    ) -> Pool:
        commission = AgentSetup(setup, _wishes(settings), estimates.blank(), inventory, environment)
        may_grow = settings.ray_address is not None
        return RayPool(commission, replies, estimates, nodes, listener, may_grow=may_grow)

    return open_pool


def _load(settings: SimulationSettings) -> tuple[WorkerSetup, str | None]:
    # Not again before the server starts, or that would undo a seed that the app sets on import.
    project = settings.project
    obstacle = import_and_check(project, settings.seed)
    if obstacle and settings.verbose and settings.backend == "local":
        print(f"Each worker imports the app for itself, because {obstacle}.", file=sys.stderr)
    setup = WorkerSetup(
        project=project,
        clients=settings.clients,
        seed=settings.seed,
        profiling=settings.profiling,
        verbose=settings.verbose,
        batching=settings.batching,
        preload=modules_to_preload(project),
    )
    return setup, obstacle


def _wishes(settings: SimulationSettings) -> ResourceRequest:
    return ResourceRequest(
        threads=settings.threads,
        workers=settings.workers,
        client_cpus=settings.client_cpus,
        memory_bytes=settings.memory_bytes if settings.memory_is_given else None,
        vram_bytes=settings.vram_bytes,
    )
