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
    as_json: Json = False,
) -> None:
    """Write a page on a run, or compare several.

    RUN is the folder of a simulation or of a cluster's node. The run may still be going.

    \b
    Example:
      umbel report night
      umbel report random utility --out compared.html --csv metrics.csv
    """
    report = umbel.write_report(runs, out, csv=csv)
    if as_json:
        print_json(report)
    else:
        for finding in report.findings:
            print(printable(f"- {finding}"), flush=True)
    for file in filter(None, (report.page, report.csv)):
        wrote(file)
