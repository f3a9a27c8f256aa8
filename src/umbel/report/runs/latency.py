"""The latency table, and the aggregator's moves."""

from collections.abc import Iterator

from umbel.report.parts import Cell, Finding, Paragraph, Part, Section, Table
from umbel.report.runs.records import LatencyLine
from umbel.report.runs.run import SIMULATED, Move, Run
from umbel.report.runs.words import brief
from umbel.units import format_count, format_seconds

_MAX_TABLES = 4
_MAX_MOVES = 100
_MAX_NODES = 40


def findings(run: Run) -> Iterator[Finding]:
    """The last move, and how many there were."""
    if run.moves:
        move, count = run.moves[-1], len(run.moves)
        lead = "The aggregator moved" + f" {count:,} times, last" * (count > 1)
        yield Finding(
            f"{lead} from {brief(move.source, 60)} to {brief(move.target, 60)} in round "
            f"{move.round:,}" + (f": {why}." if (why := _reason(run, move)) else ".")
        )


def section(run: Run) -> Section:
    """The moves, and the table at the start, at the first moves and at the end."""
    parts: list[Part] = []
    if run.moves:
        rows = [
            [f"{move.round:,}", move.source, move.target, _reason(run, move)]
            for move in run.moves[-_MAX_MOVES:]
        ]
        cut = f"The last {len(rows)} of {len(run.moves):,}." * (len(rows) < len(run.moves))
        headings = ["Round", "From", "To", "Why"]
        title = "The aggregator's moves"
        parts.append(Table(title=title, caption=cut, headings=headings, rows=rows, prose=(1, 2, 3)))
    elif holder := next((line.aggregator for line in run.rounds if line.aggregator), None):
        parts.append(Paragraph(f"The aggregator was {holder} throughout."))
    if not run.latencies:
        return Section("Latency", [*parts, Paragraph(_why_none(run, has_aggregator=bool(parts)))])
    moved = {move.round for move in run.moves}
    first, *later = run.latencies
    shown = [first, *(table for table in later[:-1] if table.round in moved)][: _MAX_TABLES - 1]
    parts += [_table(run, table) for table in [*shown, *later[-1:]]]
    if more := len(run.latencies) - len(shown) - len(later[-1:]):
        parts.append(Paragraph(f"events.jsonl holds {format_count(more, 'more table')}."))
    return Section("Latency", parts)


def _why_none(run: Run, *, has_aggregator: bool) -> str:
    if has_aggregator or run.nodes or not run.rounds:
        return "The run has kept no latency table."
    if run.clock == SIMULATED:
        return "A server outside the fleet aggregated, so there is no table between nodes."
    return "The run had no --fleet, so it has no latencies and no simulated time."


def _reason(run: Run, move: Move) -> str:
    if move.reason:
        return brief(move.reason)
    for table in run.latencies:
        if table.round == move.round:
            means = dict(zip(map(run.name, table.nodes), table.mean_latency_ms, strict=True))
            if move.source in means and (after := means.get(move.target)) is not None:
                new = format_seconds(after / 1000)
                if (before := means[move.source]) is None:
                    return f"the old one was cut off, and its successor has a mean latency of {new}"
                return f"a mean latency of {new} in place of {format_seconds(before / 1000)}"
    return ""


def _table(run: Run, table: LatencyLine) -> Table:
    holders = (r.aggregator for r in reversed(run.rounds) if r.round <= table.round)
    holder, names = next(holders, None), [run.name(node) for node in table.nodes]
    first = sorted(range(len(names)), key=lambda place: names[place] != holder)
    places = sorted(first[:_MAX_NODES])
    known = [ms for row in table.latency_ms for ms in row if ms]
    worst = max(known, default=1)

    def cell(ms: float | None) -> Cell:
        if ms is None:
            return Cell("\N{EN DASH}")
        return Cell(f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}", min(ms / worst, 1))

    rows: list[list[str | Cell]] = [
        [
            brief(names[row], 30),
            cell(table.mean_latency_ms[row]),
            *("" if column == row else cell(table.latency_ms[row][column]) for column in places),
        ]
        for row in places
    ]
    notes = [
        "A row is the node that measured, and the aggregator's is bold.",
        *["A dash is a link that is down, or not measured."]
        * any(None in row for row in table.latency_ms),
        *[f"{len(places)} of {run.clients:,} nodes are shown."] * (len(places) < run.clients),
    ]
    when = "as last measured" if run.nodes else f"as round {table.round:,} began"
    return Table(
        title=f"Round trips in ms, {when}",
        caption=" ".join(notes),
        headings=["From", "Mean", *(brief(names[place], 30) for place in places)],
        rows=rows,
        marked_row=next((row for row, place in enumerate(places) if names[place] == holder), None),
    )
