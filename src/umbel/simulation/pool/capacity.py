"""The cores, memory and GPUs that a machine has free, and whether a call fits. Pure."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from umbel.profiling.estimates import SOME_VRAM, Need

_SHARED_CORE = 0.4
_SATURATED = 0.95


def combined_load(loads: Iterable[float]) -> float:
    """How busy a GPU is with calls that would each keep it this busy alone.

    The calls do not take turns: it is idle whenever all of them happen to be on their CPUs.
    """
    return 1 - math.prod(1 - load for load in loads)


@dataclass(frozen=True, slots=True)
class GpuRoom:
    """What one GPU has left."""

    index: int | None
    """None stands for all of a machine's GPUs, if the app chooses among them itself."""
    kind: str
    vram_bytes: int
    """What one more call can have, after its worker's CUDA context."""
    context_bytes: int = 0
    load: float = 0.0
    """How busy the run's own calls keep it. `foreign_load` is that of other programs."""
    foreign_load: float = 0.0
    calls: int = 0

    def holds(self, need: Need) -> bool:
        """Whether a call fits. On a GPU that is always busy, one more would only wait."""
        return need.vram_bytes <= self.vram_bytes and self.load < _SATURATED


@dataclass(frozen=True, slots=True)
class Capacity:
    """Cores, memory and GPUs."""

    cores: float
    memory_bytes: int
    gpus: tuple[GpuRoom, ...] = ()

    @property
    def vram_bytes(self) -> int:
        """The most VRAM that one call can have."""
        return max((gpu.vram_bytes for gpu in self.gpus), default=0)

    def holds(self, need: Need) -> bool:
        """Whether a call with this need fits. Where there is no GPU, VRAM does not count."""
        # Without slack, a client that only waits would keep a whole core from one that computes.
        slack = _SHARED_CORE if float(need.cores).is_integer() else 1e-9
        if need.cores > self.cores + slack or need.memory_bytes > self.memory_bytes:
            return False
        return not (self.gpus and need.vram_bytes) or any(gpu.holds(need) for gpu in self.gpus)

    def share_of(self, need: Need) -> float:
        """The part of a need that this covers, in the resource that it is shortest of."""
        vram = self.vram_bytes / need.vram_bytes if self.gpus and need.vram_bytes else 1
        return min(1, self.cores / need.cores, self.memory_bytes / max(1, need.memory_bytes), vram)

    def gpu_for(self, need: Need) -> GpuRoom | None:
        """The least busy GPU that a call fits on.

        Among equally busy ones it takes the tightest fit, to keep large gaps whole. A need that is
        unknown, or that fits nowhere, gets the GPU with the most room instead.
        """
        fitting = [gpu for gpu in self.gpus if gpu.holds(need)]
        if not fitting:
            return max(self.gpus, key=lambda gpu: gpu.vram_bytes, default=None)
        order = 1 if need.vram_bytes > SOME_VRAM else -1
        return min(
            fitting,
            key=lambda g: (round(g.load + g.foreign_load, 1), g.calls, order * g.vram_bytes),
        )

    def without(self, need: Need, gpu: GpuRoom | None, gpu_load: float) -> "Capacity":
        """What is left once a call with this need has started on that GPU."""
        gpus = list(self.gpus)
        if gpu and need.vram_bytes:
            gpus[gpus.index(gpu)] = replace(
                gpu,
                vram_bytes=gpu.vram_bytes - need.vram_bytes - gpu.context_bytes,
                load=combined_load([gpu.load, gpu_load]),
                calls=gpu.calls + 1,
            )
        return Capacity(self.cores - need.cores, self.memory_bytes - need.memory_bytes, tuple(gpus))


def suited(need: Need, machines: Sequence[Capacity]) -> Sequence[Capacity]:
    """The machines with a GPU, if the call may want one and any has one, and otherwise all."""
    with_gpus = [machine for machine in machines if machine.gpus] if need.vram_bytes else []
    return with_gpus or machines
