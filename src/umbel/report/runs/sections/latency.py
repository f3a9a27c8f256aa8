"""The section on latency: the round trips between nodes, and the moves of the aggregator's role."""

from collections.abc import Iterator

from umbel.report.parts import Cell, Finding, Paragraph, Part, Section, StaticTable
from umbel.report.runs.readers.events import LatencyLine
from umbel.report.runs.run import SIMULATED, AggregatorMove, RunData
from umbel.report.runs.wording import one_line
from umbel.units import format_count, format_seconds

_MAX_TABLES = 4
_MAX_MOVES = 100
_MAX_NODES = 40


def findings(run: RunData) -> Iterator[Finding]:
    """Describe the aggregator's last move, and say how many there were."""
    if run.moves:
        move, count = run.moves[-1], len(run.moves)
        lead = (
            f"The aggregator moved {count:,} times, last" if count > 1 else "The aggregator moved"
        )
        yield Finding(
            f"{lead} from {one_line(move.source, 60)} to {one_line(move.target, 60)} in round "
            f"{move.round:,}" + (f": {why}." if (why := _reason(run, move)) else ".")
        )


def section(run: RunData) -> Section:
    """List the moves, and show the latency table at the start, the first moves and the end."""
    parts: list[Part] = []
    if run.moves:
        rows = [
            [f"{move.round:,}", move.source, move.target, _reason(run, move)]
            for move in run.moves[-_MAX_MOVES:]
        ]
        cut = f"The last {len(rows)} of {len(run.moves):,}." if len(rows) < len(run.moves) else ""
        headings = ["Round", "From", "To", "Why"]
        title = "The aggregator's moves"
        parts.append(
            StaticTable(title=title, caption=cut, headings=headings, rows=rows, prose=(1, 2, 3))
        )
    elif aggregator := next((line.aggregator for line in run.rounds if line.aggregator), None):
        parts.append(Paragraph(f"The aggregator was {aggregator} throughout."))
    if not run.latencies:
        return Section("Latency", [*parts, Paragraph(_why_none(run, has_aggregator=bool(parts)))])
    moved = {move.round for move in run.moves}
    first, *later = run.latencies
    shown = [first, *(table for table in later[:-1] if table.round in moved)][: _MAX_TABLES - 1]
    parts += [_table(run, table) for table in [*shown, *later[-1:]]]
    if more := len(run.latencies) - len(shown) - len(later[-1:]):
        parts.append(Paragraph(f"events.jsonl holds {format_count(more, 'more table')}."))
    return Section("Latency", parts)


def _why_none(run: RunData, *, has_aggregator: bool) -> str:
    if has_aggregator or run.nodes or not run.rounds:
        return "The run has kept no latency table."
    if run.clock == SIMULATED:
        return "A server outside the fleet aggregated, so there is no table between nodes."
    return "The run had no --fleet, so it has no latencies and no simulated time."


def _reason(run: RunData, move: AggregatorMove) -> str:
    """Return why the role moved: as a cluster logged it, or else from the latency table."""
    if move.reason:
        return one_line(move.reason)
    for table in run.latencies:
        if table.round == move.round:
            means = dict(zip(map(run.name, table.nodes), table.mean_latency_ms, strict=True))
            if move.source in means and (after := means.get(move.target)) is not None:
                new = format_seconds(after / 1000)
                if (before := means[move.source]) is None:
                    return f"the old one was cut off, and its successor has a mean latency of {new}"
                return f"a mean latency of {new} in place of {format_seconds(before / 1000)}"
    return ""


def _table(run: RunData, table: LatencyLine) -> StaticTable:
    aggregators = (r.aggregator for r in reversed(run.rounds) if r.round <= table.round)
    aggregator, names = next(aggregators, None), [run.name(node) for node in table.nodes]
    first = sorted(range(len(names)), key=lambda place: names[place] != aggregator)
    places = sorted(first[:_MAX_NODES])
    known = [ms for row in table.latency_ms for ms in row if ms]
    worst = max(known, default=1)

    def cell(ms: float | None) -> Cell:
        if ms is None:
            return Cell("\N{EN DASH}")
        return Cell(f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}", min(ms / worst, 1))

    rows: list[list[str | Cell]] = [
        [
            one_line(names[row], 30),
            cell(table.mean_latency_ms[row]),
            *("" if column == row else cell(table.latency_ms[row][column]) for column in places),
        ]
        for row in places
    ]
    notes = ["A row is the node that measured, and the aggregator's is bold."]
    if any(None in row for row in table.latency_ms):
        notes.append("A dash is a link that is down, or not measured.")
    if len(places) < run.clients:
        notes.append(f"{len(places)} of {run.clients:,} nodes are shown.")
    when = "as last measured" if run.nodes else f"as round {table.round:,} began"
    return StaticTable(
        title=f"Round trips in ms, {when}",
        caption=" ".join(notes),
        headings=["From", "Mean", *(one_line(names[place], 30) for place in places)],
        rows=rows,
        marked_row=next(
            (row for row, place in enumerate(places) if names[place] == aggregator), None
        ),
    )
