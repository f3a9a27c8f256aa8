"""`umbel.write_report`. It imports late, so that `umbel --help` stays quick."""

import os
from collections.abc import Iterable
from pathlib import Path

from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.report.page import render
from umbel.report.runs.output_files import GENERATOR, check_export, check_report, replace_file
from umbel.report.runs.results import Report, ReportedRun


def write_report(
    runs: File | Iterable[File],
    out: File | None = None,
    *,
    csv: File | None = None,
    table: File | Iterable[File] | None = None,
    target: str | None = None,
) -> Report:
    """Write one HTML page, which needs no network, on a run, a sweep, or several runs to compare.

    Args:
        runs: The folders of simulations, sweeps or a cluster's nodes. They may still be going.
        out: The page. By default `report.html` in the one folder, or else `comparison.html`.
            An earlier report is replaced, and any other file is refused.
        csv: A file for each round's metrics. An existing one is replaced only if the new one
            begins with all that it holds.
        table: One or more files for each setting's mean and spread: .csv, .md or .tex. They are
            replaced as `csv` is.
        target: A metric's value to give the time to, such as "accuracy>=0.85". By default, the
            one at which the runs stopped.

    Raises:
        InputError: A folder holds no run, or a file cannot be written.
    """
    from umbel.report.runs.comparison_page import comparison_page
    from umbel.report.runs.csv_export import to_csv
    from umbel.report.runs.readers.folders import read_runs
    from umbel.report.runs.run_page import run_page
    from umbel.report.runs.seeds import as_sweep_runs, sweep_of, target_for
    from umbel.report.runs.settings_page import settings_page
    from umbel.report.runs.table_export import SUFFIXES, to_table
    from umbel.simulation.sweeps.summary import by_setting, summarise

    if not (paths := _paths(runs, "RUN")):
        raise InputError("there is no run to report; give the folder of one")
    read = read_runs(paths)
    goal, sweep = target_for(read, target), sweep_of(read)
    results = as_sweep_runs(read, goal)
    summary = tuple(map(summarise, by_setting(results)))
    home = sweep or (read[0].folder if len(read) == 1 else None)
    default = home / "report.html" if home else Path("comparison.html")
    file = default if out is None else user_path(out, "--out")
    check_report(file)
    csv_file = None if csv is None else user_path(csv, "--csv")
    tables = [] if table is None else _paths(table, "--table")
    exports = [
        (t, to_table(t, summary, has_target=bool(goal)), "--table", SUFFIXES) for t in tables
    ]
    if csv_file and csv_file.resolve() in map(Path.resolve, tables):
        raise InputError(f"--csv and --table are both {csv_file}; give each a file of its own")
    exports += [(csv_file, to_csv(read), "--csv", (".csv",))] if csv_file else []
    for export in exports:
        check_export(*export)
    pages = [run_page(run) for run in read]
    if sweep or target or len(summary) < len(read):
        page = settings_page(read, results, pages, goal)
    else:
        page = pages[0] if len(read) == 1 else comparison_page(read, pages)
    replace_file(file, render(page, GENERATOR).encode(errors="backslashreplace"), "--out")
    for path, content, flag, _ in exports:
        replace_file(path, content, flag)
    return Report(
        page=file,
        csv=csv_file,
        summary=summary,
        target=goal.text if goal else None,
        tables=tuple(tables),
        findings=tuple(finding.text for finding in page.findings),
        runs=tuple(
            ReportedRun(
                name=run.label,
                folder=run.folder,
                state=run.state,
                rounds=len(run.rounds),
                findings=tuple(finding.text for finding in own.findings),
            )
            for run, own in zip(read, pages, strict=True)
        ),
    )


def _paths(given: File | Iterable[File], flag: str) -> list[Path]:
    is_one = isinstance(given, str | os.PathLike) or not isinstance(given, Iterable)
    return [user_path(each, flag) for each in ([given] if is_one else given)]  # type: ignore[union-attr]
