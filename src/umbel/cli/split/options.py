"""The flags that the commands of `umbel split` share, and how their text is read."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Argument, Option

import umbel
from umbel.cli.options import Decimal, Drop, Header, Label, SkipBrokenRows
from umbel.errors import InputError
from umbel.files import check_new
from umbel.report.page import check_page

_Number = TypeVar("_Number")

Model = Annotated[Path | None, Argument(metavar="[MODEL]", hidden=True)]
PlanFile = Annotated[Path, Argument(metavar="PLAN", hidden=True)]
Layers = Annotated[
    str | None, Option(metavar="SIZES", help="In place of MODEL: layer sizes, such as 64,32,10.")
]
Sensors = Annotated[
    list[str] | None,
    Option(
        metavar="N|2x2|NODE=INPUTS",
        help="Who senses the inputs: N equal runs, patches of a square image, or one node's, "
        "such as 0=0-15,32. The last may be repeated.",
    ),
]
Classes = Annotated[
    str | None,
    Option(metavar="LABELS", help="The label of each output, such as walk,run,sit."),
]
Protocol = Annotated[
    str, Option(metavar="direct|owner", help="Who adds up a neuron: each reader, or one owner.")
]
MemoryWeight = Annotated[
    float, Option(metavar="K", help="What a value kept costs against a value sent.")
]
Precision = Annotated[
    str | None,
    Option(metavar="float|int8", help="The numbers on the nodes.  [default: the model's]"),
]
OtherPrecision = Annotated[
    str | None,
    Option(metavar="float|int8", help="The numbers on the nodes.  [default: the plan's]"),
]
Seconds = Annotated[str, Option(metavar="S", help="How long to search.")]
Seed = Annotated[int, Option(metavar="S", help="For all that is random.")]
Radio = Annotated[
    str, Option(metavar="udp|memory", help="A process for each mote, or all of them in this one.")
]
Loss = Annotated[str, Option(metavar="SHARE", help="The share of packets that each mote misses.")]


def check_outputs(*, out: Path | None = None, plot: Path | None = None) -> None:
    """Refuse, before any work is done, a plan's file or a page that could not be written."""
    if out:
        check_new(out, "--out", ".json")
    if plot:
        check_page(plot)


def model_or_sizes(model: Path | None, layers: str | None) -> Path | list[int]:
    """Return the MODEL argument or the sizes of --layers. Exactly one of them must be given."""
    if layers is not None and model is None:
        # 64-32-10 is read as 64,32,10, but a leading minus is left to be refused as negative.
        text = layers if layers.startswith("-") else layers.replace("-", ",")
        return parse_numbers(text, int, "--layers", "64,32,10")
    if model is not None and layers is None:
        return model
    raise InputError("give either a model's file or --layers, such as --layers 64,32,10")


def parse_numbers(
    text: str, kind: Callable[[str], _Number], flag: str, example: str
) -> list[_Number]:
    """Parse a list of numbers that are separated by commas."""
    try:
        return [kind(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f'{flag} is "{text}"; give numbers such as {example}') from None


def parse_sensors(given: list[str]) -> str | dict[str, str]:
    """Parse the --sensors flags: one count or pattern of patches, or NODE=INPUTS for each node."""
    if len(given) == 1 and "=" not in given[0]:
        return given[0]
    inputs: dict[str, str] = {}
    for item in given:
        node, equals, numbers = item.rpartition("=")
        if not equals:
            raise InputError(f'--sensors is "{item}"; when it is repeated, write NODE=INPUTS')
        inputs[node] = f"{inputs[node]},{numbers}" if node in inputs else numbers
    return inputs


def data_file(
    path: Path | None,
    *,
    label: Label = None,
    drop: Drop = None,
    decimal: Decimal = None,
    header: Header = None,
    skip_broken_rows: SkipBrokenRows = None,
) -> "umbel.DataFile | None":
    """Combine --data with the flags that say how to read it. Returns None without --data."""
    if path is not None:
        return umbel.DataFile(
            path,
            label=label,
            drop=drop or (),
            decimal=decimal,
            header=header,
            skip_broken_rows=bool(skip_broken_rows),
        )
    if label or drop or decimal or skip_broken_rows or header is not None:
        raise InputError("--label, --drop, --decimal, --header and --skip-broken-rows need --data")
    return None
