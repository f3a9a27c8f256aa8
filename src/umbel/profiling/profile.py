"""What one client call used: the metrics of Protea's Table 1."""

from typing import NamedTuple


class Profile(NamedTuple):
    """The measurements of one call. The GPU's are None if the call used no GPU."""

    wall_seconds: float
    cpu_seconds: float
    cpu_load: float
    """The cores that it kept busy, leaving out the time in which it waited for a core."""
    peak_ram_bytes: int
    """The most memory that it held, above what its worker held at rest."""
    kept_ram_bytes: int = 0
    """The part of that peak which the worker still held afterwards: a cache, or a leak."""
    gpu_seconds: float | None = None
    gpu_load: float | None = None
    """The share of a GPU that it would keep busy if it had that GPU to itself."""
    peak_vram_bytes: int | None = None
    context_vram_bytes: int | None = None
    """The part of that which is its worker's CUDA context, if NVML could see the worker."""

    @property
    def own_vram_bytes(self) -> int:
        """The most VRAM that it held beyond the context."""
        return max(0, (self.peak_vram_bytes or 0) - (self.context_vram_bytes or 0))

    def part(self, of_time: float, members: int) -> "Profile":
        """One client's part of a group's profile: its share of the time, and equal memory."""
        own, context = self.own_vram_bytes // members, self.context_vram_bytes or 0
        return self._replace(
            wall_seconds=self.wall_seconds * of_time,
            cpu_seconds=self.cpu_seconds * of_time,
            peak_ram_bytes=self.peak_ram_bytes // members,
            kept_ram_bytes=self.kept_ram_bytes // members,
            gpu_seconds=self.gpu_seconds and self.gpu_seconds * of_time,
            peak_vram_bytes=self.peak_vram_bytes and own + context,
        )
