"""The page on a sweep, or on any runs of which some differ only by seed."""

from collections.abc import Sequence

from umbel.report.parts import Column, Finding, HtmlPage, Listing, Part, Section, StaticTable
from umbel.report.runs.run import RunData
from umbel.report.runs.sections import bands
from umbel.report.runs.seeds import sweep_of
from umbel.report.runs.wording import format_metric, join_names, one_line
from umbel.runs.target import Target
from umbel.simulation.sweeps.findings import findings_on, label_of
from umbel.simulation.sweeps.results import SweepRun
from umbel.simulation.sweeps.summary import by_setting, ranked_names, summarise
from umbel.simulation.sweeps.table import CAPTION, PLUS_MINUS, SummaryTable, summary_table
from umbel.units import format_count

_MAX_METRICS = 4
_MAX_SUBPAGES = 30
_MAX_REMARKS = 5


def settings_page(
    runs: Sequence[RunData],
    results: Sequence[SweepRun],
    pages: Sequence[HtmlPage],
    target: Target | None,
) -> HtmlPage:
    """Build a page with each setting's mean and spread. `results` and `pages` are the runs'."""
    summaries = [summarise(group) for group in by_setting(results)]
    stops = any("--target" in run.settings for run in runs)
    remarks = [f"{one_line(run.label, 60)}: {text}" for run in runs for text in run.remarks]
    if len({run.code for run in runs if run.code}) > 1 and sweep_of(runs):
        remarks.insert(0, "The app's code was changed between the runs, so they may not compare.")
    if (
        target
        and stops
        and any(run.settings.get("--target") != target.text for run in runs if run.settings)
    ):
        remarks.insert(0, "Runs stopped at a target of their own, and may have met this one later.")
    tables = [_table("Last values", CAPTION, summary_table(summaries, _MAX_METRICS))]
    if target:
        caption = f"Mean {PLUS_MINUS} standard deviation over the runs that reached it."
        costs = summary_table(summaries, 0, has_target=True)
        tables.insert(0, _table(f"Time to {one_line(str(target))}", caption, costs))
    counts = f"{format_count(len(summaries), 'setting')} in {format_count(len(runs), 'run')}"
    folder, apps = sweep_of(runs), list(dict.fromkeys(f'"{run.app}"' for run in runs))
    return HtmlPage(
        title=folder.resolve().name if folder else f"{len(runs)} runs compared",
        subtitle=f"App {join_names(apps)}, {counts}",
        findings=[
            *(Finding(*each) for each in findings_on(results, target, stops_at_target=stops)),
            *(Finding(text, is_warning=True) for text in remarks[:_MAX_REMARKS]),
        ],
        sections=[
            Section("Settings", tables),
            bands.section(runs, results, stops_at_target=stops),
            Section("Runs", [_listing(runs, results)]),
        ],
        subpages=pages if len(pages) <= _MAX_SUBPAGES else (),
    )


def _table(title: str, caption: str, table: SummaryTable) -> StaticTable:
    headings, rows, keys = table
    return StaticTable(
        title=title, headings=headings, rows=rows, caption=caption, prose=range(keys)
    )


def _listing(runs: Sequence[RunData], results: Sequence[SweepRun]) -> Part:
    pairs = list(zip(runs, results, strict=True))
    states = [run.state if each.state == "unfinished" else each.state for run, each in pairs]
    columns = [
        Column("Setting", "text", [label_of(each.settings) for each in results]),
        Column("Seed", "id", [run.seed for run in runs]),
        Column("State", "text", states),
        Column("Rounds", "count", [each.rounds for each in results]),
    ]
    for name in ranked_names(each.metrics or {} for each in results)[:1]:
        values = [(each.metrics or {}).get(name) for each in results]
        rounded = [None if v is None else float(format_metric(v).replace(",", "")) for v in values]
        columns.append(Column(one_line(f"Last {name.replace('.', ' ', 1)}", 80), "id", rounded))
    if any(times := [each.simulated_seconds for each in results]):
        columns.append(Column("Simulated time", "seconds", times))
    columns.append(Column("Folder", "text", [one_line(run.label) for run in runs]))
    if any(errors := [_cause(each.error) if each.error else None for each in results]):
        columns.append(Column("Error", "text", errors))
    return Listing(title="Runs", columns=columns)


def _cause(error: str) -> str:
    """An error in one line. A traceback has its cause at its end."""
    first, *rest = error.splitlines()
    is_traceback = bool(rest) and rest[0].startswith("Traceback")
    return one_line(f"{first} {rest[-1]}" if is_traceback else error, 160)
