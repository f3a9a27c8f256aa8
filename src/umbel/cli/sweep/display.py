"""A sweep in the terminal: a line for each run on standard error, and then the table."""

import itertools
import shlex
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from umbel.cli.layout import add_row, new_table, say, wide_console
from umbel.cli.progress import BarDisplay
from umbel.cli.text import printable, short_path
from umbel.runs.events import Notice, Progress
from umbel.simulation.sweeps.findings import run_label
from umbel.simulation.sweeps.observer import SweepObserver
from umbel.simulation.sweeps.results import SettingSummary, SweepResult, SweepRun
from umbel.simulation.sweeps.table import CAPTION, shortened, summary_table
from umbel.units import format_count, format_seconds

_MAX_METRICS = 3  # the report has the rest
_MAX_ERRORS = 5


class SweepDisplay(BarDisplay, SweepObserver):
    """One line for each run that ends, above a bar that shows only on a terminal."""

    def __init__(self) -> None:
        super().__init__("loading the libraries")
        self._runs = self._kept = 0
        self._ended: set[Path] = set()
        self._shares_done: dict[Path, float] = {}
        self._errors: set[str] = set()

    def calibrating(self) -> None:
        """Say why no run has begun."""
        say(self._console, "Measuring this machine's time per example, in short pilots", "dim")
        self._bar.update(self._task, description="measuring")

    def started(self, runs: int, kept: int, parallel: int) -> None:
        """Say how much there is to do."""
        self._runs, self._kept = runs, kept
        text = f"Sweeping {format_count(runs, 'run')}"
        text += f", of which the folder has {kept:,} already" if kept else ""
        say(self._console, text + (f", {parallel} at a time" if parallel > 1 else ""), "bold")
        self._move_bar()

    def progressed(self, run: SweepRun, progress: Progress) -> None:
        """Count the rounds of the runs that are going, if their number is known."""
        if progress.rounds and run.folder not in self._ended:
            self._shares_done[run.folder] = (progress.round - 1) / progress.rounds
            self._move_bar()

    def run_ended(self, run: SweepRun) -> None:
        """Print the run's line, and its error unless another run has had the same."""
        self._ended.add(run.folder)
        self._shares_done.pop(run.folder, None)
        count = f"{self._kept + len(self._ended):>{len(str(self._runs))}}/{self._runs}"
        name = run_label(run.settings, run.seed)
        line = Text.assemble((count, "dim"), f"  {printable(name)}  ")
        if run.state == "done":
            self._console.print(line.append(printable(_figures(run))))
        else:
            self._console.print(line.append(run.state, "red"))
            if run.error and run.error not in self._errors and len(self._errors) < _MAX_ERRORS:
                self._errors.add(run.error)
                say(self._console, run.error, "dim")
        self._move_bar()

    def noticed(self, notice: Notice) -> None:
        """Show a notice."""
        label, style = ("warning", "yellow") if notice.is_warning else ("note", "dim")
        say(self._console, f"{label}: {notice.text}", style)

    def _move_bar(self) -> None:
        ended = self._kept + len(self._ended)
        self._bar.update(
            self._task,
            description=f"{ended:,}/{self._runs:,} runs",
            completed=ended + sum(self._shares_done.values()),
            total=self._runs,
        )


def _figures(run: SweepRun) -> str:
    parts = [format_count(run.rounds, "round")]
    if run.simulated_seconds is not None:
        parts.append(f"{format_seconds(run.simulated_seconds)} simulated")
    for name, value in itertools.islice((run.metrics or {}).items(), 1):
        figure = "NaN" if value is None else f"{value:#.4g}"
        parts.append(f"{shortened(name.replace('.', ' ', 1))} {figure}")
    return ", ".join(parts)


def print_table(summary: Sequence[SettingSummary], *, has_target: bool) -> None:
    """Print each setting's mean and spread on standard output, and a blank line."""
    headings, rows, keys = summary_table(
        summary, 1 if has_target else _MAX_METRICS, has_target=has_target
    )
    table, console = new_table("", *headings[1:]), wide_console()
    table.columns[0].header = Text(printable(headings[0]))
    for column in table.columns[:keys]:
        column.justify = "left"
    for row in rows:
        add_row(table, *row)
    console.print(table)
    if any(each.done > 1 for each in summary):
        say(console, CAPTION, "dim")
    console.print()


def print_summary(result: SweepResult) -> None:
    """Print the table of settings and the findings, on standard output."""
    console, settings = wide_console(), format_count(len(result.summary), "setting")
    runs, time = format_count(len(result.runs), "run"), format_seconds(result.wall_seconds)
    say(console, f"\nSwept {settings} in {runs}, in {time}\n", "bold")
    print_table(result.summary, has_target=bool(result.target))
    for finding in result.findings:
        say(console, f"- {finding}")
    command = shlex.join(["umbel", "report", short_path(result.folder)])
    say(console, f"For curves and tables: {command}", "dim")
