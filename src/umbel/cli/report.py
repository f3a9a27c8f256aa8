"""`umbel report`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from umbel.cli.options import Json
from umbel.cli.text import printable, wrote
from umbel.report.runs.api import write_report
from umbel.runs.folder import to_json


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
    as_json: Json = False,
) -> None:
    """Write a page on a run, or compare several.

    RUN is the folder of a simulation or of a cluster's node. The run may still be going.

    \b
    Example:
      umbel report night
      umbel report random utility --out compared.html --csv metrics.csv
    """
    report = write_report(runs, out, csv=csv)
    if as_json:
        print(to_json(asdict(report)))
    else:
        for finding in report.findings:
            print(printable(f"- {finding}"), flush=True)
    for file in filter(None, (report.page, report.csv)):
        wrote(file)
