"""Sets up the pool of a simulation: on this machine, or on a Ray cluster."""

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
    """Import the ClientApp, and yield the function that opens the pool."""
    if not settings.options.uses_ray:
        yield _local_backend(settings)
        return
    from umbel.simulation.pool.ray.connection import connected

    with connected(settings.options.ray_address, settings.cores) as environment:
        yield _ray_backend(settings, environment)


def _local_backend(settings: SimulationSettings) -> OpenPool:
    options = settings.options
    setup, obstacle = _import_client_app(settings)
    if obstacle and options.verbose:
        print(f"Each worker imports the app for itself, because {obstacle}.", file=sys.stderr)
    limits = _resource_request(settings).within(settings.cores, settings.memory_bytes)
    limits = replace(limits, limits_server=options.memory is not None)
    launcher = WorkerLauncher.from_this_process(setup, is_fork_safe=obstacle is None)
    return partial(LocalPool, launcher, limits, profiling=options.profiling, has_server=True)


def _ray_backend(settings: SimulationSettings, environment: dict[str, str]) -> OpenPool:
    from umbel.simulation.pool.ray.agent import AgentSetup
    from umbel.simulation.pool.ray.app_upload import AppListing
    from umbel.simulation.pool.ray.pool import RayPool

    listing = AppListing.take(settings.project.directory)
    setup, _ = _import_client_app(settings)  # so that the server's seeds are those of a local run
    request, may_grow = _resource_request(settings), settings.options.ray_address is not None

    def open_pool(
        replies: ReplyStore, estimates: Estimates, states: ClientStates, listener: PoolListener
    ) -> Pool:
        agent_setup = AgentSetup(
            setup, request, estimates.blank(), listing, environment, settings.runs_on_ray
        )
        return RayPool(agent_setup, replies, estimates, states, listener, may_grow=may_grow)

    return open_pool


def _import_client_app(settings: SimulationSettings) -> tuple[WorkerSetup, str | None]:
    """Returns what the workers are told, and why they cannot inherit the app, if they cannot."""
    options, project = settings.options, settings.project
    # The server is not seeded again after this, or that would undo a seed that the import sets.
    obstacle = import_and_check(project, options.seed)
    setup = WorkerSetup(
        project=project,
        clients=settings.clients,
        seed=options.seed,
        profiling=options.profiling,
        verbose=options.verbose,
        batching=options.batching,
        preload=modules_to_preload(project),
    )
    return setup, obstacle


def _resource_request(settings: SimulationSettings) -> ResourceRequest:
    options = settings.options
    return ResourceRequest(
        threads=options.threads,
        workers=options.workers,
        client_cpus=options.client_cpus,
        memory_bytes=None if options.memory is None else settings.memory_bytes,
        vram_bytes=options.vram,
    )
