"""What a run may use of a machine."""

import math
from dataclasses import dataclass

from umbel.profiling.estimates import MIN_CORES
from umbel.profiling.machine import DEFAULT_SHARE_OF_MEMORY
from umbel.runtime.processes import raise_descriptor_limit
from umbel.units import MB

# The process that shows progress and writes the log. It is outside the measured tree.
_FRONT_BYTES = 32 * MB
# What a client can still allocate between two measurements, and before a kill takes effect.
_OVERSHOOT_BYTES = 64 * MB
_DESCRIPTORS_FOR_A_WORKER = 5


@dataclass(frozen=True, slots=True)
class Limits:
    """The resources of one machine that the run may use."""

    cores: int
    memory_bytes: int
    workers: int
    vram_bytes: int | None
    """The most to use of each GPU, if the user has set that."""
    gpus: int = 0
    limits_server: bool = False
    """Whether the user set the budget, so that the ServerApp may not pass it either."""

    @property
    def ceiling_bytes(self) -> int:
        """The memory use above which a client is stopped, so that the budget itself holds."""
        return self.memory_bytes - _FRONT_BYTES - min(_OVERSHOOT_BYTES, self.memory_bytes // 16)


@dataclass(frozen=True, slots=True)
class ResourceRequest:
    """The resources that the user has asked for, before a machine is known."""

    threads: int
    workers: int | None
    client_cpus: float | None
    memory_bytes: int | None
    vram_bytes: int | None

    def on(self, cores: int, free_bytes: int) -> Limits:
        """The limits on a machine that has these cores and this much memory free."""
        budget = self.memory_bytes or int(DEFAULT_SHARE_OF_MEMORY * free_bytes)
        return self.within(cores, min(budget, free_bytes))

    def within(self, cores: int, budget_bytes: int) -> Limits:
        """The limits on a machine whose memory budget has been decided."""
        wanted = self.workers or math.ceil(cores / min(MIN_CORES, self.client_cpus or 1))
        # Half of the open files are left to the app.
        possible = max(1, raise_descriptor_limit() // 2 // _DESCRIPTORS_FOR_A_WORKER)
        return Limits(cores, budget_bytes, min(wanted, possible), self.vram_bytes)
