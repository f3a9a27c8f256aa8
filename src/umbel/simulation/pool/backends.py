"""Sets up the pool of a simulation: on this machine, or on a Ray cluster."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from umbel.flower.app.loading import modules_to_preload
from umbel.flower.app.pickled_client import PickledClient
from umbel.profiling.estimates import Estimates
from umbel.rounds.client_states import ClientStates
from umbel.runtime.spilling import ReplyStore
from umbel.simulation.pool.interface import Pool, PoolListener
from umbel.simulation.pool.limits import Limits, ResourceRequest
from umbel.simulation.pool.local import LocalPool
from umbel.simulation.pool.worker.launcher import WorkerLauncher
from umbel.simulation.pool.worker.main import WorkerSetup
from umbel.simulation.settings import SimulationSettings

OpenPool = Callable[[ReplyStore, Estimates, ClientStates, PoolListener], Pool]


class LoadedClient(NamedTuple):
    """How the workers get the ClientApp, which the server's process has loaded."""

    pickled: PickledClient | None
    """None if they import the app that the project names."""
    obstacle: str | None
    """Why they cannot be forked from this process, if they cannot."""
    is_from_script: bool = False
    """Whether this process has run a script, from which the workers must inherit nothing."""


@contextmanager
def backend_for(
    settings: SimulationSettings, load_client: Callable[[], LoadedClient]
) -> Iterator[OpenPool]:
    """Load the ClientApp, and yield the function that opens the pool."""
    if settings.options.debug:
        from umbel.simulation.pool.inline import InlinePool

        limits = Limits(1, settings.memory_bytes, 1, None)
        yield partial(InlinePool, _worker_setup(settings, load_client()), limits)
        return
    if not settings.options.uses_ray:
        yield _local_backend(settings, load_client())
        return
    from umbel.simulation.pool.ray.connection import connected

    with connected(settings.options.ray_address, settings.cores) as environment:
        yield _ray_backend(settings, load_client, environment)


def _local_backend(settings: SimulationSettings, client: LoadedClient) -> OpenPool:
    options, setup, obstacle = settings.options, _worker_setup(settings, client), client.obstacle
    if obstacle and options.verbose:
        print(f"Each worker imports the app for itself, because {obstacle}.", file=sys.stderr)
    limits = _resource_request(settings).within(settings.cores, settings.memory_bytes)
    limits = replace(limits, limits_server=options.memory is not None)
    launcher = (
        WorkerLauncher.importing_app(setup)
        if client.is_from_script
        else WorkerLauncher.from_this_process(setup, is_fork_safe=obstacle is None)
    )
    return partial(LocalPool, launcher, limits, profiling=options.profiling, has_server=True)


def _ray_backend(
    settings: SimulationSettings,
    load_client: Callable[[], LoadedClient],
    environment: dict[str, str],
) -> OpenPool:
    from umbel.simulation.pool.ray.agent import AgentSetup
    from umbel.simulation.pool.ray.app_upload import AppListing
    from umbel.simulation.pool.ray.pool import RayPool

    listing = AppListing.take(settings.project.directory)
    setup = _worker_setup(settings, load_client())  # the server's seeds are those of a local run
    request, may_grow = _resource_request(settings), settings.options.ray_address is not None

    def open_pool(
        replies: ReplyStore, estimates: Estimates, states: ClientStates, listener: PoolListener
    ) -> Pool:
        agent_setup = AgentSetup(
            setup, request, estimates.blank(), listing, environment, settings.runs_on_ray
        )
        return RayPool(agent_setup, replies, estimates, states, listener, may_grow=may_grow)

    return open_pool


def _worker_setup(settings: SimulationSettings, client: LoadedClient) -> WorkerSetup:
    options, project, pickled = settings.options, settings.project, client.pickled
    return WorkerSetup(
        project=project,
        clients=settings.clients,
        seed=options.seed,
        profiling=options.profiling,
        verbose=options.verbose,
        batching=options.batching,
        preload=modules_to_preload(project, pickled.first.skeleton if pickled else b""),
        pickled=pickled,
    )


def _resource_request(settings: SimulationSettings) -> ResourceRequest:
    options = settings.options
    return ResourceRequest(
        threads=options.threads,
        workers=options.workers,
        client_cpus=options.client_cpus,
        memory_bytes=None if options.memory is None else settings.memory_bytes,
        vram_bytes=options.vram,
    )
