"""A simulation's settings, once they are checked."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from umbel.flower.app.project import Project
from umbel.rounds.options import Rules

if TYPE_CHECKING:
    from umbel.fleet.fleet import Fleet

MAX_CLIENTS = 100_000_000


@dataclass(frozen=True, slots=True, kw_only=True)
class SimulationSettings:
    """All that the engine needs to know. The fields are those of `umbel.simulate`."""

    project: Project
    clients: int
    seed: int = 0
    threads: int = 1
    workers: int | None = None
    cores: int
    memory_bytes: int
    memory_is_given: bool = False
    client_cpus: float | None = None
    client_memory_bytes: int | None = None
    vram_bytes: int | None = None
    client_vram_bytes: int | None = None
    backend: str = "local"
    ray_address: str | None = None
    batching: bool = True
    profiling: bool = True
    profiles: Path | None = None
    verbose: bool = False
    fleet: "Fleet | None"
    example_time: float | None
    rules: Rules
    checkpoints: bool
    resume: bool = False
    clients_a_round: int | None = None
    """For a pilot, how many train, in place of the number that the strategy was given."""
