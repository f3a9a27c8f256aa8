"""Sets up the workers of a simulation: on this machine, or on a Ray cluster."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from umbel.flower.loading import load_client_app, modules_to_preload
from umbel.flower.seeding import seed_everything
from umbel.profiling.estimates import Estimates
from umbel.simulation.settings import Settings
from umbel.workers.forkability import obstacle_to_fork
from umbel.workers.limits import Wishes
from umbel.workers.nursery import Nursery
from umbel.workers.pool import Pool
from umbel.workers.replies import Replies
from umbel.workers.service import Setup
from umbel.workers.states import NodeStates
from umbel.workers.tasks import Backend, Listener

OpenPool = Callable[[Replies, Estimates, NodeStates, Listener], Backend]


@contextmanager
def backend_for(settings: Settings) -> Iterator[OpenPool]:
    """Import the ClientApp, and yield what opens the pool."""
    if settings.backend == "local":
        yield _local(settings)
        return
    from umbel.workers.remote.connection import connected

    with connected(settings.ray_address, settings.cores) as environment:
        yield _on_ray(settings, environment)


def _local(settings: Settings) -> OpenPool:
    setup, obstacle = _load(settings)
    limits = _wishes(settings).within(settings.cores, settings.memory_bytes)
    limits = replace(limits, binds_server=settings.memory_is_given)
    nursery = Nursery(setup, inherit=obstacle is None)
    return partial(Pool, nursery, limits, profiling=settings.profiling, has_server=True)


def _on_ray(settings: Settings, environment: dict[str, str]) -> OpenPool:
    from umbel.workers.remote.outpost import Commission
    from umbel.workers.remote.pool import RayPool
    from umbel.workers.remote.shipping import Inventory

    inventory = Inventory.take(settings.project.directory)
    setup, _ = _load(settings)  # here too, so that the server's seeds are those of a local run

    def open_pool(
        replies: Replies, estimates: Estimates, nodes: NodeStates, listener: Listener
    ) -> Backend:
        commission = Commission(setup, _wishes(settings), estimates.blank(), inventory, environment)
        may_grow = settings.ray_address is not None
        return RayPool(commission, replies, estimates, nodes, listener, may_grow=may_grow)

    return open_pool


def _load(settings: Settings) -> tuple[Setup, str | None]:
    # Not again before the server starts, or that would undo a seed that the app sets on import.
    seed_everything(settings.seed, "import")
    project = settings.project
    obstacle = obstacle_to_fork(partial(load_client_app, project), project.directory)
    if obstacle and settings.verbose and settings.backend == "local":
        print(f"Each worker imports the app for itself, because {obstacle}.", file=sys.stderr)
    setup = Setup(
        project=project,
        clients=settings.clients,
        seed=settings.seed,
        profiling=settings.profiling,
        verbose=settings.verbose,
        batching=settings.batching,
        preload=modules_to_preload(project),
    )
    return setup, obstacle


def _wishes(settings: Settings) -> Wishes:
    return Wishes(
        threads=settings.threads,
        workers=settings.workers,
        client_cpus=settings.client_cpus,
        memory_bytes=settings.memory_bytes if settings.memory_is_given else None,
        vram_bytes=settings.vram_bytes,
    )
