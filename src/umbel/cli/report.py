"""`umbel report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import umbel
from umbel.cli.options import Json
from umbel.cli.text import print_json, printable, wrote


def report_command(
    runs: Annotated[list[Path], Argument(metavar="RUN...", hidden=True)],
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE.html", help="The page.  [default: RUN/report.html, or comparison.html]"
        ),
    ] = None,
    csv: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Export each round's metrics too.")
    ] = None,
    table: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Export each setting's mean and spread: .csv, .md or .tex."),
    ] = None,
    target: Annotated[
        str | None, Option(metavar="'METRIC>=VALUE'", help="Give the time to this value.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a page on a run or a sweep, or compare runs.

    RUN is the folder of a simulation, of a sweep or of a cluster's node. It may still be going.

    \b
    Example:
      umbel report night
      umbel report random utility --out compared.html --csv metrics.csv
      umbel report rates --target 'accuracy>=0.9' --table table.tex
    """
    report = umbel.write_report(runs, out, csv=csv, table=table, target=target)
    if as_json:
        print_json(report)
    else:
        if any(each.runs > 1 for each in report.summary) or (target and report.summary):
            from umbel.cli.sweep.display import print_table  # Rich is slow to import

            print_table(report.summary, has_target=bool(report.target))
        for finding in report.findings:
            print(printable(f"- {finding}"), flush=True)
    for file in filter(None, (report.page, report.csv, *report.tables)):
        wrote(file)
