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
    """The part of that which the worker still held afterwards: a cache, or a leak."""
    gpu_seconds: float | None = None
    gpu_load: float | None = None
    peak_vram_bytes: int | None = None
