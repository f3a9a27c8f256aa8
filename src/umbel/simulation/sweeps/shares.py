"""Decides how many runs go at once, and what each may use of the machine."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from umbel.simulation.settings import SimulationSettings
from umbel.units import MB

_MACHINE_OPTIONS = {"workers", "memory", "threads", "client_cpus", "client_memory", "backend"}
_RUN_BYTES = 500 * MB  # what a run gets at least, beyond its libraries


def runs_at_once(
    runs: Sequence[SimulationSettings],
    varied_flags: Collection[str],
    library_bytes: int,
    *,
    has_gpu: bool,
) -> int:
    """As many runs as each have a client's cores, and some memory.

    One run alone packs a GPU or a Ray cluster. A flag about the machine is varied to see what it
    does, which other runs would blur.
    """
    settings, options = runs[0], runs[0].options
    if has_gpu or options.uses_ray or {*_MACHINE_OPTIONS, "ray_address"} & {*varied_flags}:
        return 1
    by_cores = settings.cores // max(options.threads, math.ceil(options.client_cpus or 1))
    run_bytes = library_bytes + _RUN_BYTES + (options.client_memory or 0)
    by_memory = (settings.memory_bytes - library_bytes) // run_bytes
    return max(1, min(len(runs), by_cores, by_memory, options.workers or by_cores))


def share_of(
    settings: SimulationSettings, index: int, count: int, parallel: int, library_bytes: int
) -> SimulationSettings:
    """The settings of the run that starts `index`-th of `count`, with its part of the machine.

    Memory is divided strictly. Cores are not, since the kernel shares them out: the last runs,
    which have fewer beside them, get more.
    """
    options, parallel = settings.options, min(parallel, count)
    if options.uses_ray:
        return replace(settings, runs_on_ray=parallel)
    if parallel == 1:
        return settings
    beside = min(parallel, count - index // parallel * parallel)
    memory_bytes = max(MB, (settings.memory_bytes - library_bytes) // parallel)
    workers = options.workers and max(1, options.workers // parallel)
    return replace(
        settings,
        options=replace(options, memory=memory_bytes, workers=workers),
        cores=max(math.ceil(settings.cores / beside), math.ceil(options.client_cpus or 1)),
        memory_bytes=memory_bytes,
    )
