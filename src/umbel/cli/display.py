"""A simulation in the terminal: live progress on standard error, and the closing summary."""

from collections import Counter
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text

from umbel.cli.text import printable, short_path
from umbel.runs.events import CallSummary, Failure, Metrics, Progress, Round, Start
from umbel.simulation.observer import Observer
from umbel.simulation.result import NO_WEIGHTS, Simulation
from umbel.units import format_bytes, format_count, format_seconds

_MOST_TRACEBACKS = 5
_MOST_FAILURES_A_ROUND = 5
_MOST_METRICS = 4


class Display(Observer):
    """One line for each round, above a bar that shows only on a terminal."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        self._bar = Bar(
            SpinnerColumn(),
            TextColumn("{task.description}"),
            BarColumn(bar_width=24),
            TextColumn("{task.fields[detail]}"),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=8,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_interactive,
        )
        self._task = self._bar.add_task("loading the app", total=None, detail="")
        self._tracebacks = 0
        self._failures: Counter[int] = Counter()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def started(self, start: Start) -> None:
        """Say what runs, and on what."""
        self._say(
            f"Simulating {start.app} with {format_count(start.clients, 'client')} on "
            f"{format_count(start.cores, 'core')} and {format_bytes(start.memory_bytes)}",
            "bold",
        )
        self._bar.update(self._task, description="starting")

    def progressed(self, progress: Progress) -> None:
        """Move the bar: over the whole run if its length is known, and else over the round."""
        done = 0.99 * progress.answered / max(progress.sent, 1)
        self._bar.update(
            self._task,
            description=f"round {progress.round}" + (f"/{progress.rounds}" * bool(progress.rounds)),
            completed=progress.round - 1 + done if progress.rounds else done,
            total=progress.rounds or 1,
            detail=f"{progress.answered:,}/{progress.sent:,} replies, "
            f"{format_count(progress.workers, 'worker')}",
        )

    def round_ended(self, finished: Round) -> None:
        """Print the round's line."""
        line = Text(f"round {finished.round:>3}  {format_count(len(finished.clients), 'client')}")
        if finished.failed:
            line.append(f", {finished.failed:,} failed", "red")
        if finished.failed_evaluations:
            line.append(
                f", {format_count(finished.failed_evaluations, 'evaluation')} failed", "red"
            )
        line.append(f"  {format_seconds(finished.wall_seconds):>8}", "dim")
        for source, metrics in finished.metrics.items():
            if numbers := _numbers(metrics):
                line.append(f"  {source}: ", "dim").append(numbers)
        self._console.print(line)

    def client_failed(self, failure: Failure) -> None:
        """Show each traceback once, and the first few failures that have none."""
        where = f"round {failure.round}: " if failure.round else ""
        if failure.traceback and self._tracebacks < _MOST_TRACEBACKS:
            self._tracebacks += 1
            self._say(f"{where}client {failure.client} failed in {failure.message_type}:", "red")
            self._say(failure.traceback)
        if failure.cause == "raised":
            return
        self._failures[failure.round] += 1
        if self._failures[failure.round] > _MOST_FAILURES_A_ROUND:
            if self._failures[failure.round] == _MOST_FAILURES_A_ROUND + 1:
                self._say(f"{where}further failures are in the run's events.jsonl", "dim")
        elif failure.retried:
            self._say(f"{where}{failure.reason}; it will be tried again", "yellow")
        else:
            self._say(f"{where}{failure.reason}", "red")

    def printed(self, text: str) -> None:
        """Pass on the app's own output, above the bar."""
        if self._bar.disable:
            self._console.file.write(text)
            self._console.file.flush()
        else:
            self._console.print(Text.from_ansi(text.replace("\r\n", "\n").removesuffix("\n")))

    def _say(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style))


def print_summary(result: Simulation) -> None:
    """Print what a finished run came to, on standard output."""
    console = Console(soft_wrap=True)
    failed = sum(finished.failed for finished in result.rounds)
    headline = Text(
        f"\nFinished {format_count(len(result.rounds), 'round')} in "
        f"{format_seconds(result.wall_seconds)}, on {format_count(result.workers, 'worker')}",
        "bold",
    )
    console.print(headline.append(f"; {format_count(failed, 'call')} failed" * bool(failed), "red"))
    if result.calls:
        console.print()
        console.print(_profile_table(result.calls), soft_wrap=False)
    latest = {name: values for r in result.rounds for name, values in r.metrics.items()}
    rows = {f"Last {name}": _numbers(values) for name, values in latest.items()}
    digest = result.weights_sha256
    rows["Weights"] = f"weights.safetensors, SHA-256 {digest[:16]}" if digest else NO_WEIGHTS
    rows["Run folder"] = short_path(result.folder)
    console.print()
    for label, value in rows.items():
        if value:
            console.print(Text.assemble((f"{label:<15}", "dim"), printable(value)))


def _profile_table(calls: tuple[CallSummary, ...]) -> Table:
    has_gpu = any(summary.peak_vram_bytes for summary in calls)
    table = Table("Message", box=None, pad_edge=False, header_style="dim")
    for heading in ("Calls", "Mean time", "CPU load", "Peak RAM", *["Peak VRAM"] * has_gpu):
        table.add_column(heading, justify="right")
    for summary in calls:
        table.add_row(
            Text(summary.message_type),
            f"{summary.calls:,}",
            format_seconds(summary.mean_seconds),
            f"{summary.mean_cpu_load:.0%}",
            format_bytes(summary.peak_ram_bytes),
            *[format_bytes(summary.peak_vram_bytes or 0)] * has_gpu,
        )
    return table


def _numbers(metrics: Metrics) -> str:
    shown = [
        f"{printable(name)} {value:{'#.4g' if isinstance(value, float) else ','}}"
        for name, value in metrics.items()
        if isinstance(value, int | float)
    ]
    return ", ".join(shown[:_MOST_METRICS])
