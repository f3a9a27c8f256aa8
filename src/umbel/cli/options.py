"""The flags that more than one command has."""

from pathlib import Path
from typing import Annotated

from typer import Option

RunConfig = Annotated[
    list[str] | None,
    Option(metavar="PAIRS", help="Changes to the app's run config, or a TOML file of them."),
]
Seed = Annotated[int, Option(metavar="S", help="The same seed gives the same weights.")]
UnitOption = Annotated[
    str | None,
    Option(metavar="ms|s", help="The unit of a latency matrix.  [default: inferred]"),
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Plot = Annotated[Path | None, Option(metavar="FILE.html", help="Draw it on a new page.")]

Label = Annotated[
    str | None,
    Option(metavar="COLUMN", help="The labels, by name or by number from 1.  [default: the last]"),
]
Drop = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="A column to leave out. May be repeated.")
]
Decimal = Annotated[
    str | None, Option(metavar=".|,", help="The decimal mark, where the file leaves doubt.")
]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Where the file leaves doubt.", show_default=False),
]
SkipBrokenRows = Annotated[
    bool | None, Option("--skip-broken-rows", help="Leave out rows that cannot be read.")
]
