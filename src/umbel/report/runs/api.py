"""`umbel.write_report`. It imports late, so that `umbel --help` stays quick."""

import os
from collections.abc import Iterable
from pathlib import Path

from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.report.page import render
from umbel.report.runs.output_files import GENERATOR, check_csv, check_report, replace_file
from umbel.report.runs.results import Report, ReportedRun


def write_report(
    runs: File | Iterable[File], out: File | None = None, *, csv: File | None = None
) -> Report:
    """Write one HTML page, which needs no network, on a run or on several to compare.

    Args:
        runs: The folders of simulations, or of a cluster's nodes. A run may still be going.
        out: The page. By default `report.html` in the one run's folder, or else `comparison.html`.
            An earlier report is replaced, and any other file is refused.
        csv: A file for each round's metrics. An existing one is replaced only if the new one
            begins with all that it holds.

    Raises:
        InputError: A folder holds no run, or a file cannot be written.
    """
    from umbel.report.runs.comparison_page import comparison_page
    from umbel.report.runs.csv_export import to_csv
    from umbel.report.runs.readers.folders import read_runs
    from umbel.report.runs.run_page import run_page

    given = [runs] if isinstance(runs, str | os.PathLike) else runs
    paths = [user_path(run, "RUN") for run in given]
    if not paths:
        raise InputError("there is no run to report; give the folder of one")
    read = read_runs(paths)
    default = read[0].folder / "report.html" if len(read) == 1 else Path("comparison.html")
    file = default if out is None else user_path(out, "--out")
    table = None if csv is None else user_path(csv, "--csv")
    check_report(file)
    if table:
        check_csv(table, rows := to_csv(read))
    pages = [run_page(run) for run in read]
    page = pages[0] if len(read) == 1 else comparison_page(read, pages)
    replace_file(file, render(page, GENERATOR).encode(errors="backslashreplace"), "--out")
    if table:
        replace_file(table, rows, "--csv")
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
