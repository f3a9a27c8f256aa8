"""What `write_report` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

RunState = Literal["done", "failed", "interrupted", "running", "killed", "unfinished"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ReportedRun:
    """One run of a report."""

    name: str
    """The run's label on the page and in the CSV."""
    folder: Path
    state: RunState
    """A cluster's run is "unfinished" until the node has heard of its end."""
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
