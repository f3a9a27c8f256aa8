"""A simulation's settings, once they are checked."""

import math
import operator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from umbel.errors import InputError
from umbel.flower.project import Project

MOST_CLIENTS = 100_000_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """All that the engine needs to know. The fields are those of `umbel.simulate`."""

    project: Project
    clients: int
    seed: int
    threads: int
    workers: int | None
    cores: int
    memory_bytes: int
    memory_is_given: bool
    client_cpus: float | None
    client_memory_bytes: int | None
    profiling: bool
    profiles: Path | None
    verbose: bool


def whole_number(value: Any, flag: str, least: int = 1, most: float = math.inf) -> int:
    """Check a count, which may be numpy's kind of integer too."""
    if hasattr(value, "__index__") and not isinstance(value, bool) and least <= value <= most:
        return operator.index(value)
    span = f"from {least} up" if most == math.inf else f"from {least} to {most:,}"
    raise InputError(f"{flag} is {value!r}; give a whole number {span}")
