"""The flags that more than one command has."""

from pathlib import Path
from typing import Annotated

from typer import Option

from umbel.errors import InputError

RunConfig = Annotated[
    list[str] | None,
    Option(metavar="PAIRS", help="Changes to the app's run config, or a TOML file of them."),
]
Seed = Annotated[int, Option(metavar="S", help="The same seed gives the same weights.")]
NodeSeed = Annotated[
    int | None,
    Option(
        metavar="S", help="Repeat the simulator's weights. The app's own noise is then no secret."
    ),
]
NoSeed = Annotated[
    bool, Option("--no-seed", help="Take all randomness from the system. This is the default.")
]
Threads = Annotated[
    int, Option(metavar="N", help="Threads for each client. It changes the rounding.")
]
NoScreening = Annotated[
    bool, Option("--no-screening", help="Let every reply through, and let the model diverge.")
]
NodeSelect = Annotated[
    str | None,
    Option(
        metavar="POLICY",
        help="Which clients train: random, latency or utility.  [default: random]",
    ),
]
Score = Annotated[
    str | None, Option(metavar="MODULE:NAME", help="Your own factor in a client's utility.")
]
MaxLatency = Annotated[
    str | None, Option(metavar="TIME", help="Leave out nodes with a longer round trip.")
]
Deadline = Annotated[str | None, Option(metavar="TIME|auto", help="Drop replies that take longer.")]
OverSelect = Annotated[
    str | None,
    Option(metavar="SHARE", help="Ask more clients, such as 30%, and drop the slowest."),
]
MoveAbove = Annotated[
    str | None,
    Option(
        metavar="TIME|never",
        help="Move the aggregator above this mean latency.  [default: --max-latency, or 200ms]",
    ),
]
UnitOption = Annotated[
    str | None,
    Option(metavar="ms|s", help="The unit of a latency matrix.  [default: inferred]"),
]
Verbose = Annotated[bool, Option("--verbose", help="Show Flower's own log too.")]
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


def refuse_both_seeds(seed: int | None, no_seed: bool) -> None:
    """`--no-seed` only names the default, but it must not be overruled in silence."""
    if no_seed and seed is not None:
        raise InputError("--seed has no use with --no-seed; leave out one of them")
