"""The page of one run."""

from collections.abc import Iterator

from umbel.report.parts import Finding, HtmlPage, Section, StaticTable
from umbel.report.runs.client_statistics import client_statistics
from umbel.report.runs.run import SIMULATED, WALL, RunData
from umbel.report.runs.sections import (
    failures,
    latency,
    metrics,
    participation,
    profiles,
    speedups,
    staleness,
    timeline,
)
from umbel.report.runs.sections.lanes import lay_out_lanes
from umbel.report.runs.wording import one_line
from umbel.units import format_bytes, format_count, format_seconds

STATE_PHRASES = {
    "done": "finished",
    "running": "is still going",
    "failed": "failed",
    "diverged": "diverged",
    "waiting": "has not begun",
    "interrupted": "was interrupted",
    "killed": "was killed",
    "unfinished": "had not ended when this node last heard of it",
}
_SIMULATED_TIME = "Simulated time is how long the rounds would take on the fleet's devices."
_SIMULATION_WALL_TIME = (
    "A simulation's wall time is the sum of its rounds on the machine that ran it. The time "
    'that "umbel simulate" prints also includes starting up and writing checkpoints.'
)
_CLUSTER_WALL_TIME = (
    "A cluster's wall time is measured on the node's clock, up to the end of the last round. It "
    "includes the commits, failovers and pauses between rounds."
)


def run_page(run: RunData) -> HtmlPage:
    """Build a run's page: the findings first, and then the sections that support them."""
    stats, lanes = client_statistics(run), lay_out_lanes(run)
    updates = staleness.update_shares(run)
    findings = [
        *_state_findings(run),
        *metrics.findings(run),
        *participation.straggler_findings(run, stats),
        *speedups.findings(run),
        *profiles.findings(run, stats),
        *latency.findings(run),
        *participation.findings(run, stats),
        *staleness.findings(updates),
        *failures.findings(run),
        *timeline.findings(lanes),
    ]
    settings = StaticTable(
        title="Settings",
        headings=["Name", "Value"],
        rows=[[one_line(name), one_line(value, 1000)] for name, value in run.settings.items()],
        prose=(0, 1),
    )
    where = f"on a cluster of {run.clients:,}" if run.nodes else "simulated"
    begun = f", begun {run.began}" if run.began else ""
    return HtmlPage(
        title=run.label,
        subtitle=f'App "{one_line(run.app)}", {where}{begun}',
        findings=findings or [Finding("The run finished without a round.")],
        figures=_figures(run, run.clients - participation.count_absent(run, stats)),
        figures_caption=" ".join(time_definitions(run)),
        sections=[
            metrics.section([run]),
            timeline.section(run, lanes),
            participation.section(run, stats),
            *staleness.sections(run, updates),
            profiles.section(run, stats),
            latency.section(run),
            failures.section(run),
            Section("Notices and settings", [*failures.notices(run), settings]),
        ],
    )


def time_definitions(run: RunData) -> list[str]:
    """Return a sentence on each kind of time that the run's page gives a total of."""
    if not run.rounds:
        return []
    if run.nodes:
        return [_CLUSTER_WALL_TIME]
    if run.clock == SIMULATED:
        return [_SIMULATED_TIME, _SIMULATION_WALL_TIME]
    return [_SIMULATION_WALL_TIME]


def _state_findings(run: RunData) -> Iterator[Finding]:
    if run.state != "done":
        last = run.rounds[-1].round if run.rounds else 0
        when = f"after {format_count(last, 'round')}" if last else "with no round ended"
        has_failed = run.state in ("failed", "diverged")
        end = f": {one_line(run.error, 300)}" if run.error and has_failed else "."
        is_open = run.state in ("running", "unfinished", "waiting")
        yield Finding(f"The run {STATE_PHRASES[run.state]}, {when}{end}", is_warning=not is_open)
    for remark in run.remarks:
        yield Finding(remark, is_warning=True)


def _figures(run: RunData, participants: int) -> list[tuple[str, str]]:
    figures = [
        ("Rounds", f"{len(run.rounds):,}"),
        ("Took part", f"{participants:,} of {run.clients:,}"),
    ]
    if run.rounds:
        figures.append((run.clock, format_seconds(run.elapsed_seconds[-1])))
    if run.clock == SIMULATED:
        figures.append((WALL, format_seconds(sum(line.wall_seconds for line in run.rounds))))
    if moved := sum((r.download_bytes or 0) + (r.upload_bytes or 0) for r in run.rounds):
        figures.append(("Data moved", format_bytes(moved)))
    return [*figures, ("Failed calls", f"{len(run.failed_calls):,}")]
