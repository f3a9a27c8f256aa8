"""How many CPUs and GPUs a run's calls could keep busy. Pure."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from umbel.profiling.estimates import SOME_VRAM, Estimates

MAX_REPLIES_A_SECOND = 2000
"""How many replies the server can process. Further machines would only wait for it."""

_MAX_SAMPLE = 200


class Demand(NamedTuple):
    """Whole CPUs for the clients that need no GPU, and whole GPUs for the others."""

    cpus: int
    gpus: int = 0


def demand_of(
    estimates: Estimates,
    message_type: str,
    clients: Sequence[int],
    *,
    unmeasured_seconds: float,
    gpu_bytes: int,
) -> Demand:
    """What these calls could use at once, on GPUs with `gpu_bytes` each.

    A call that nothing is known of is taken to last `unmeasured_seconds`.
    """
    sample = clients[:: math.ceil(len(clients) / _MAX_SAMPLE)]
    cpus = gpus = seconds = 0.0
    for client in sample:
        need = estimates.need(client, message_type)
        seconds += need.seconds or unmeasured_seconds
        if need.vram_bytes > SOME_VRAM:
            load = estimates.gpu_load(client, message_type, "")
            gpus += min(1, max(load, need.vram_bytes / gpu_bytes if gpu_bytes > 0 else 1))
        else:
            cpus += need.cores
    at_once = min(len(clients), MAX_REPLIES_A_SECOND * seconds / len(sample))
    return Demand(*(math.ceil(round(total * at_once / len(sample), 6)) for total in (cpus, gpus)))
