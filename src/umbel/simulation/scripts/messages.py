"""What a script's engine and its supervisor say to each other, besides a simulation's events."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from umbel.errors import UmbelError
from umbel.flower.app.project import RunConfig


@dataclass(frozen=True, slots=True)
class ScriptCommand:
    """What would follow `python` on a command line."""

    target: str
    """The path of a file, or the name of a module."""
    arguments: tuple[str, ...]
    import_root: Path
    """The folder that Python would put first on `sys.path`."""
    is_module: bool

    @property
    def name(self) -> str:
        """What the run is called."""
        return self.target if self.is_module else Path(self.target).stem


@dataclass(frozen=True, slots=True)
class SimulationRequest:
    """The script has called Flower. The answer is the settings, the folder and the resume point."""

    clients: int
    sources: Mapping[str, str]
    arguments: RunConfig


@dataclass(frozen=True, slots=True)
class SimulationFailed:
    """A simulation has failed, and the script, which gets an exception, may go on."""

    error: UmbelError


@dataclass(frozen=True, slots=True)
class ScriptEnded:
    """The script has ended."""

    problem: str | None
    """How it has failed, if it has."""
