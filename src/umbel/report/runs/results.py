"""What `write_report` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

State = Literal["done", "failed", "interrupted", "running", "killed", "unfinished"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ReportedRun:
    """One run of a report."""

    name: str
    """What the page and the CSV call it."""
    folder: Path
    state: State
    """A cluster's run is "unfinished" until the node has heard of its end."""
    rounds: int
    findings: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """The files that were written, and what the page opens with."""

    page: Path
    csv: Path | None
    findings: tuple[str, ...]
    """Those of the one run, or else of the comparison."""
    runs: tuple[ReportedRun, ...]
