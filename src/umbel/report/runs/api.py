"""The public function behind `umbel report`. It imports late, so that `umbel --help` is quick."""

import os
from collections.abc import Iterable
from pathlib import Path

from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.report.page import render
from umbel.report.runs.outputs import GENERATOR, check_report, check_table, replace
from umbel.report.runs.results import Report, ReportedRun


def write_report(
    runs: File | Iterable[File], out: File | None = None, *, csv: File | None = None
) -> Report:
    """Write one HTML page, which needs no network, on a run or on several to compare.

    Args:
        runs: The folders of simulations, or of a cluster's nodes. A run may still be going.
        out: The page. By default `report.html` in the one run's folder, or else `comparison.html`.
            An earlier report is replaced, and any other file is refused.
        csv: A file for each round's metrics. One that is there is replaced only if the new one
            begins with all that it holds.

    Raises:
        InputError: A folder holds no run, or a file cannot be written.
    """
    from umbel.report.runs.comparison import comparison_page
    from umbel.report.runs.opening import open_runs
    from umbel.report.runs.single import run_page
    from umbel.report.runs.spreadsheet import to_csv

    given = [runs] if isinstance(runs, str | os.PathLike) else runs
    paths = [user_path(run, "RUN") for run in given]
    if not paths:
        raise InputError("there is no run to report; give the folder of one")
    read = open_runs(paths)
    default = read[0].folder / "report.html" if len(read) == 1 else Path("comparison.html")
    file = default if out is None else user_path(out, "--out")
    table = None if csv is None else user_path(csv, "--csv")
    check_report(file)
    if table:
        check_table(table, rows := to_csv(read))
    pages = [run_page(run) for run in read]
    page = pages[0] if len(read) == 1 else comparison_page(read, pages)
    replace(file, render(page, GENERATOR).encode(errors="backslashreplace"), "--out")
    if table:
        replace(table, rows, "--csv")
    return Report(
        page=file,
        csv=table,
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
