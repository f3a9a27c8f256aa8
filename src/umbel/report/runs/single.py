"""The page of one run."""

from collections.abc import Iterator

from umbel.report.parts import Finding, Page, Section, Table
from umbel.report.runs import failures, latency, metrics, participation, profiles, timeline
from umbel.report.runs.census import take_census
from umbel.report.runs.lanes import lay_out
from umbel.report.runs.run import SIMULATED, WALL, Run
from umbel.report.runs.words import brief
from umbel.units import format_bytes, format_count, format_seconds

STATES = {
    "done": "finished",
    "running": "is still going",
    "failed": "failed",
    "interrupted": "was interrupted",
    "killed": "was killed",
    "unfinished": "had not ended when this node last heard of it",
}


def run_page(run: Run) -> Page:
    """Findings first, and then what they rest on."""
    census, lanes = take_census(run), lay_out(run)
    findings = [
        *_state_findings(run),
        *metrics.findings(run),
        *participation.straggler_findings(run, census),
        *profiles.findings(run, census),
        *latency.findings(run),
        *participation.findings(run, census),
        *failures.findings(run),
        *timeline.findings(lanes),
    ]
    settings = Table(
        title="Settings",
        headings=["Name", "Value"],
        rows=[[brief(name), brief(value, 1000)] for name, value in run.settings.items()],
        prose=(0, 1),
    )
    where = f"on a cluster of {run.clients:,}" if run.nodes else "simulated"
    return Page(
        title=run.label,
        subtitle=", ".join(
            [f'App "{brief(run.app)}"', where, *[f"begun {run.began}"] * bool(run.began)]
        ),
        findings=findings or [Finding("The run finished without a round.")],
        figures=_figures(run, run.clients - participation.absent(run, census)),
        sections=[
            metrics.section([run]),
            timeline.section(run, lanes),
            participation.section(run, census),
            profiles.section(run, census),
            latency.section(run),
            failures.section(run),
            Section("Notices and settings", [*failures.notices(run), settings]),
        ],
    )


def _state_findings(run: Run) -> Iterator[Finding]:
    if run.state != "done":
        last = run.rounds[-1].round if run.rounds else 0
        when = f"after {format_count(last, 'round')}" if last else "with no round ended"
        end = f": {brief(run.error, 300)}" if run.error and run.state == "failed" else "."
        is_open = run.state in ("running", "unfinished")
        yield Finding(f"The run {STATES[run.state]}, {when}{end}", is_warning=not is_open)
    for remark in run.remarks:
        yield Finding(remark, is_warning=True)


def _figures(run: Run, participants: int) -> list[tuple[str, str]]:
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
    return [*figures, ("Failed calls", f"{len(run.lost_calls):,}")]
