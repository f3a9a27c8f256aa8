"""A simulation's figures in the terminal: a line for each round, and the closing summary."""

import itertools
from collections.abc import Iterator, Mapping
from statistics import fmean

from rich.console import Console
from rich.table import Table
from rich.text import Text

from umbel.cli.text import printable, short_path
from umbel.runs.events import BufferedRound, CallSummary, Metrics, Round
from umbel.runs.target import Reached
from umbel.simulation.result import NO_WEIGHTS, Simulation
from umbel.units import format_bytes, format_count, format_seconds

_MAX_METRICS = 4  # from each source; the run folder has them all
_MAX_COLUMNS = 10  # beyond this, the columns of metrics that no longer come are dropped


class RoundTable:
    """A table that is printed a row at a time. A new metric brings a new heading."""

    def __init__(self) -> None:
        self._widths: dict[str, int] = {}

    def lines(self, finished: Round) -> Iterator[Text]:
        """What to print for this round."""
        cells = {
            "round": str(finished.round),
            "clients": f"{len(finished.clients):,}",
            "time": format_seconds(finished.wall_seconds).rjust(8),
        }
        if finished.aggregator and finished.simulated_seconds is None:
            cells["aggregator"] = printable(finished.aggregator)
        if finished.simulated_seconds is not None:
            cells["simulated"] = format_seconds(finished.simulated_seconds)
            cells["moved"] = format_bytes(_moved_bytes(finished)).rjust(7)
        evaluated = None
        if isinstance(finished, BufferedRound):
            cells["staleness"] = f"{fmean(finished.staleness):.1f}" if finished.staleness else ""
            evaluated = finished.evaluated_round
        for source, metrics in finished.metrics.items():
            cells |= {f"{source} {name}": text for name, text in numbers_in(metrics).items()}
        if new := {k: max(len(k), len(text)) for k, text in cells.items() if k not in self._widths}:
            kept = {heading: width for heading, width in self._widths.items() if heading in cells}
            self._widths = self._widths | new if len(self._widths) < _MAX_COLUMNS else kept | new
            yield Text(self._row({heading: heading for heading in self._widths}), "dim")
        line = Text(self._row(cells))
        if evaluated and evaluated != finished.round:
            line.append(f"  evaluated round {evaluated:,}", "dim")
        if finished.late:
            line.append(f"  {len(finished.late):,} late", "yellow")
        if failed := finished.failed - len(finished.late):
            line.append(f"  {failed:,} failed", "red")
        if evaluations := finished.failed_evaluations:
            # On a fleet, most are merely late or lost.
            fate = ("failed", "red") if finished.simulated_seconds is None else ("missing", "dim")
            line.append(f"  {format_count(evaluations, 'evaluation')} {fate[0]}", fate[1])
        yield line

    def _row(self, cells: Mapping[str, str]) -> str:
        return "  ".join(cells.get(k, "").rjust(n) for k, n in self._widths.items()).rstrip()


def print_summary(result: Simulation, *, has_target: bool = False) -> None:
    """Print what a finished run came to, on standard output."""
    console = Console(soft_wrap=True)
    failed = sum(finished.failed - len(finished.late) for finished in result.rounds)
    headline = Text(
        f"\nFinished {format_count(len(result.rounds), 'round')} in "
        f"{format_seconds(result.wall_seconds)}, on {format_count(result.workers, 'worker')}",
        "bold",
    )
    failures = f"; {format_count(failed, 'update')} failed"
    console.print(headline.append(failures if failed else "", "red"))
    if result.calls:
        console.print()
        console.print(_profile_table(result.calls), soft_wrap=False)
    latest = {name: values for r in result.rounds for name, values in r.metrics.items()}
    rows = {
        f"Last {source}": ", ".join(f"{name} {text}" for name, text in numbers_in(values).items())
        for source, values in latest.items()
    }
    if result.simulated_seconds is not None:
        rows["On the fleet"] = _fleet_line(result, result.simulated_seconds)
    if has_target:
        rows["Target"] = target_line(result.reached)
    digest = result.weights_sha256
    rows["Weights"] = f"weights.safetensors, SHA-256 {digest[:16]}" if digest else NO_WEIGHTS
    rows["Run folder"] = short_path(result.folder)
    console.print()
    for label, value in rows.items():
        if value:
            console.print(Text.assemble((f"{label:<15}", "dim"), printable(value)))


def target_line(reached: Reached | None) -> str:
    """Say when a run met its target."""
    if reached is None:
        return "not met"
    seconds = reached.simulated_seconds
    time = "" if seconds is None else f"{format_seconds(seconds)} and "
    return (
        f"met in round {reached.round:,} by {reached.metric} {reached.value:.4g}, "
        f"after {time}{format_bytes(_moved_bytes(reached))} moved"
    )


def _moved_bytes(finished: Round | Reached) -> int:
    return finished.download_bytes + finished.upload_bytes


def _fleet_line(result: Simulation, seconds: float) -> str:
    trained = {client for finished in result.rounds for client in finished.participants}
    late = sum(len(finished.late) for finished in result.rounds)
    parts = [
        format_seconds(seconds),
        f"{format_bytes(sum(map(_moved_bytes, result.rounds)))} moved",
        f"{format_count(len(trained), 'client')} took part",
    ]
    if late:
        parts.append(f"{format_count(late, 'update')} came late")
    return ", ".join(parts)


def _profile_table(calls: tuple[CallSummary, ...]) -> Table:
    has_gpu = any(summary.peak_vram_bytes for summary in calls)
    table = Table("Message", box=None, pad_edge=False, header_style="dim")
    for heading in ("Calls", "Mean time", "CPU load", "Peak RAM"):
        table.add_column(heading, justify="right")
    if has_gpu:
        table.add_column("Peak VRAM", justify="right")
    for summary in calls:
        vram = [format_bytes(summary.peak_vram_bytes or 0)] if has_gpu else []
        table.add_row(
            Text(summary.message_type),
            f"{summary.calls:,}",
            format_seconds(summary.mean_seconds),
            f"{summary.mean_cpu_load:.0%}",
            format_bytes(summary.peak_ram_bytes),
            *vram,
        )
    return table


def numbers_in(metrics: Metrics) -> dict[str, str]:
    """The first few metrics that are numbers, as text."""
    numbers = (
        (printable(name), f"{value:{'#.4g' if isinstance(value, float) else ','}}")
        for name, value in metrics.items()
        if isinstance(value, int | float)
    )
    return dict(itertools.islice(numbers, _MAX_METRICS))
