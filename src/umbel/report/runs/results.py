"""What `write_report` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from umbel.simulation.sweeps.results import SettingSummary

RunState = Literal[
    "done", "diverged", "failed", "interrupted", "running", "killed", "unfinished", "waiting"
]


@dataclass(frozen=True, slots=True, kw_only=True)
class ReportedRun:
    """One run of a report."""

    name: str
    """The run's label on the page and in the CSV."""
    folder: Path
    state: RunState
    """A cluster's run is "unfinished" until the node has heard of its end. A sweep's run is
    "waiting" until it begins."""
    rounds: int
    findings: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """The files that were written, and the findings at the top of the page."""

    page: Path
    csv: Path | None
    findings: tuple[str, ...]
    """The findings of the single run, or of the comparison if there are several."""
    runs: tuple[ReportedRun, ...]
    summary: tuple[SettingSummary, ...] = ()
    """The mean and the spread of each group of runs that differ only by seed."""
    target: str | None = None
    """What the times to a target in `summary` refer to."""
    tables: tuple[Path, ...] = ()
