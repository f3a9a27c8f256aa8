"""Prints what the commands of `umbel cluster` return."""

import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from umbel.cli.fleet.tables import latency_table
from umbel.cli.layout import add_row, new_table, show, wide_console
from umbel.cli.simulate.tables import numbers_in, target_line
from umbel.cli.text import printable, short_path
from umbel.cluster.results import ClusterNode, ClusterStatus, LocalRun, NodeStatus
from umbel.simulation.result import NO_WEIGHTS
from umbel.units import format_bytes, format_count, format_rate, format_seconds

_WATCH_SECONDS = 1.0
_STATES = {
    "new": "Not begun",
    "training": "Training",
    "waiting": "Waiting",
    "stopped": "Stopped",
    "done": "Complete",
    "failed": "Failed",
}
_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "umbel_version": ("Umbel", str),
    "protocol": ("Protocol", str),
    "flower_version": ("Flower", str),
    "cores": ("Cores", str),
    "ram_bytes": ("RAM", format_bytes),
    "calls": ("Trained", "{:,}x".format),
    "train_seconds": ("A call", format_seconds),
    "cpu_load": ("CPU load", "{:.0%}".format),
    "peak_ram_bytes": ("Peak RAM", format_bytes),
    "uplink_bps": ("Uplink", format_rate),
    "downlink_bps": ("Downlink", format_rate),
}


def print_new_cluster(directory: Path, nodes: Sequence[ClusterNode], *, has_own_etcd: bool) -> None:
    """List the folders that `init` wrote, and say what to do with them."""
    table = new_table("Folder", "Partition", "Role", "Listens on")
    for node in nodes:
        listens = node.address or "nothing"
        if node.is_voter and has_own_etcd:
            listens += f" and :{int(listens.rpartition(':')[2]) + 2}"
        add_row(
            table,
            str(node.folder),
            str(node.partition),
            "voter" if node.is_voter else "client",
            listens,
        )
    lines = [
        "\nCopy each folder and the app to its device, and run there:",
        f"  umbel node {shlex.quote(str(nodes[0].folder))} --app APP",
        f"Keep {directory / '_authority'} to yourself: it changes the nodes, and gives orders.",
    ]
    if sum(node.is_voter for node in nodes) < 3:
        lines.append("note: training only outlives the loss of a voter if there are three or more")
    wide_console().print(table, *map(_line, lines), sep="\n")


def print_status(status: ClusterStatus) -> None:
    """Print a cluster's status once."""
    wide_console().print(Group(*_status_parts(status)))


def watch_status(read_status: Callable[[], ClusterStatus]) -> None:
    """Show the status until the run ends.

    On a terminal it is redrawn in place. Anywhere else it is printed anew for each round or change
    of role.
    """
    console, shown = Console(highlight=False) if Console().is_interactive else wide_console(), None
    with Live(console=console, auto_refresh=False, vertical_overflow="ellipsis") as live:
        while True:
            status = read_status()
            if console.is_interactive:
                live.update(Group(*map(_cropped, _status_parts(status))), refresh=True)
            elif shown != (shown := (status.state, status.round, status.epoch, status.waiting)):
                console.print(Group(*_status_parts(status), ""))
            if status.state in ("done", "failed"):
                return
            time.sleep(_WATCH_SECONDS)


def print_local_run(run: LocalRun, *, has_target: bool = False) -> None:
    """Say how long a local run took, and what can be done with its folder."""
    seconds, status = sum(run.round_seconds), run.status
    between = max(seconds - sum(finished.wall_seconds for finished in run.rounds), 0)
    node = shlex.quote(short_path(run.folder / (status.aggregator or status.nodes[0].name)))
    digest = status.weights_sha256
    show(
        f"\nFinished {format_count(len(run.rounds), 'round')} in {format_seconds(seconds)}, of "
        f"which {format_seconds(between)} went to the commits between them",
        *([f"Target: {target_line(run.reached)}"] if has_target else []),
        f"Weights: SHA-256 {digest[:16]}" if digest else f"note: {NO_WEIGHTS}",
        "To simulate what was measured, or to see it:\n"
        f"  umbel cluster status {node} --export fleet.toml\n  umbel report {node}",
    )


def print_story(item: str | ClusterStatus) -> None:
    """Print a line of the demo, or a status that it shows."""
    if isinstance(item, str):
        wide_console().print(_line(item, "" if "  round " in item else "bold"))
    else:
        wide_console().print(Group("", *_status_parts(item), ""))


def _status_parts(status: ClusterStatus) -> Iterator[RenderableType]:
    headline = _STATES[status.state]
    if status.run:
        headline += f': run "{status.run}", round {status.round:,}'
    if status.aggregator:
        headline += f", aggregator {status.aggregator} (epoch {status.epoch})"
    yield _line(headline, "bold")
    if not status.is_live:
        yield _line("No voter answers, so this is what the node's folder last saw.", "dim")
    for source, metrics in status.metrics.items():
        if figures := ", ".join(f"{name} {text}" for name, text in numbers_in(metrics).items()):
            yield _line(f"{source}: {figures}")
    if status.weights_sha256:
        yield _line(f"weights: SHA-256 {status.weights_sha256[:16]}")
    if status.error:
        yield _line(status.error, "red")
    for why in dict.fromkeys(node.waiting for node in status.nodes if node.waiting):
        names = [node.name for node in status.nodes if node.waiting == why]
        yield _line(f"{', '.join(names)} {'waits' if len(names) == 1 else 'wait'} {why}", "yellow")
    yield ""
    yield _node_table(status.nodes)
    if any(node.mean_latency_ms is not None for node in status.nodes):
        yield ""
        means = [node.mean_latency_ms for node in status.nodes]
        yield latency_table([node.name for node in status.nodes], status.latency_ms, means)


def _node_table(nodes: Sequence[NodeStatus]) -> Table:
    shown = [key for key in _FIGURES if any(getattr(node, key) for node in nodes)]
    table = new_table("Node", "Role", "Online", *(_FIGURES[key][0] for key in shown))
    for node in nodes:
        values = {key: getattr(node, key) for key in shown}
        figures = (
            "" if value is None else _FIGURES[key][1](value) for key, value in values.items()
        )
        add_row(table, node.name, node.role, "yes" if node.is_online else "no", *figures)
    return table


def _cropped(part: RenderableType) -> RenderableType:
    """Make a narrow pane cut a table off at its right edge, rather than wrap every cell."""
    if not isinstance(part, Table):
        return part
    with (console := wide_console()).capture() as capture:
        console.print(part)
    return Text.from_ansi(capture.get().rstrip("\n"), no_wrap=True, overflow="ellipsis")


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
