"""What a simulation returns."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from umbel.errors import RunError
from umbel.runs.blobs import Document
from umbel.runs.events import CallSummary, Round
from umbel.runs.folder import RunFolder
from umbel.runs.target import Reached
from umbel.simulation.notebook.html import result_html

if TYPE_CHECKING:
    from numpy.typing import NDArray

NO_WEIGHTS = (
    "the ServerApp left no weights; a loop of its own can leave them in "
    'context.state["parameters"], as an ArrayRecord'
)


@dataclass(frozen=True, slots=True)
class ChangedVariables:
    """The variables that a ServerApp has changed, on their way back to the caller."""

    saved: Document
    pickled: dict[str, bytes | None]
    """Those that a checkpoint could not hold, or None for each that cannot be pickled either."""


@dataclass(frozen=True, slots=True)
class EngineResult:
    """What the engine sends at the end of a good run. After a bad one, it sends the error."""

    weights_sha256: str | None
    workers: int
    calls: tuple[CallSummary, ...]
    changed_variables: ChangedVariables | None = None
    """For an app that was given as objects, what its server has changed in them."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Simulation:
    """A finished run."""

    rounds: tuple[Round, ...]
    weights_sha256: str | None
    """The hash of the final safetensors file, or None if the app left no weights."""
    wall_seconds: float
    folder: Path
    workers: int
    """The most workers that there were at once."""
    calls: tuple[CallSummary, ...]
    """The profiles in brief. Empty if profiling was off."""
    simulated_seconds: float | None = None
    """The length of all rounds on the fleet, or None without one."""
    reached: Reached | None = None
    """The round that met the target, or None if none did or there was no target."""

    def _repr_html_(self) -> str:
        """Jupyter shows this: a plot of each metric, and a table of the rounds."""
        return result_html(self.rounds, self.wall_seconds, self.folder)

    def weights(self) -> "dict[str, NDArray[Any]]":
        """Load the final weights, in the order that the app had them in."""
        from safetensors import safe_open

        if self.weights_sha256 is None:
            raise RunError(NO_WEIGHTS)
        with safe_open(RunFolder(self.folder).weights_path, "numpy") as file:
            return {name: file.get_tensor(name) for name in json.loads(file.metadata()["order"])}
