"""What a machine has room for. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from umbel.profiling.estimates import SOME_VRAM, Need

_SHARED_CORE = 0.4
_SATURATED = 0.95


@dataclass(frozen=True, slots=True)
class GpuRoom:
    """What one GPU has left."""

    index: int | None
    """None stands for all of a machine's, if the app chooses among them itself."""
    kind: str
    vram_bytes: int
    """For one more call, whose worker's CUDA context is taken off already."""
    context_bytes: int = 0
    load: float = 0.0
    """Of the run's own calls."""
    foreign_load: float = 0.0
    calls: int = 0

    def holds(self, need: Need) -> bool:
        """Processes take turns on a GPU, so once it is always busy, another only waits."""
        return need.vram_bytes <= self.vram_bytes and self.load < _SATURATED


@dataclass(frozen=True, slots=True)
class Capacity:
    """Cores, memory and GPUs."""

    cores: float
    memory_bytes: int
    gpus: tuple[GpuRoom, ...] = ()

    @property
    def vram_bytes(self) -> int:
        """The most that one call can have."""
        return max((gpu.vram_bytes for gpu in self.gpus), default=0)

    def holds(self, need: Need) -> bool:
        """Whether a job with this need fits. Where there is no GPU, VRAM does not count."""
        # Or one client that only waits would keep a whole core from a client that computes.
        slack = _SHARED_CORE if float(need.cores).is_integer() else 1e-9
        if need.cores > self.cores + slack or need.memory_bytes > self.memory_bytes:
            return False
        return not (self.gpus and need.vram_bytes) or any(gpu.holds(need) for gpu in self.gpus)

    def share_of(self, need: Need) -> float:
        """How much of a need it covers, in the resource that it is shortest of."""
        vram = self.vram_bytes / need.vram_bytes if self.gpus and need.vram_bytes else 1
        return min(1, self.cores / need.cores, self.memory_bytes / max(1, need.memory_bytes), vram)

    def gpu_for(self, need: Need) -> GpuRoom | None:
        """The least busy GPU that fits; of equals the tightest, to keep large gaps whole.

        A need that is unknown, or that fits nowhere, gets the most room instead.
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
        """What is left once a job has started, on that GPU."""
        gpus = list(self.gpus)
        if gpu and need.vram_bytes:
            gpus[gpus.index(gpu)] = replace(
                gpu,
                vram_bytes=gpu.vram_bytes - need.vram_bytes - gpu.context_bytes,
                load=gpu.load + gpu_load,
                calls=gpu.calls + 1,
            )
        return Capacity(self.cores - need.cores, self.memory_bytes - need.memory_bytes, tuple(gpus))


def suited(need: Need, machines: Sequence[Capacity]) -> Sequence[Capacity]:
    """Those with a GPU, if the call may want one and any has one. Otherwise all."""
    with_gpus = [machine for machine in machines if machine.gpus] if need.vram_bytes else []
    return with_gpus or machines
