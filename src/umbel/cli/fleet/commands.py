"""The commands `umbel fleet show`, `import` and `presets`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import umbel
from umbel.cli.options import Json, UnitOption
from umbel.cli.text import note, print_json, printable
from umbel.errors import InputError
from umbel.files import check_new, user_path, write_new
from umbel.spelling import suggest


def show_command(
    file: Annotated[Path, Argument(hidden=True)],
    unit: UnitOption = None,
    at: Annotated[str, Option(metavar="TIME", help="The simulated time to look at.")] = "0s",
    as_json: Json = False,
) -> None:
    """Show a fleet's devices, its latencies and its best aggregator.

    FILE is a fleet file, a latency matrix or the name of a preset.

    \b
    Example:
      umbel fleet show four-pis
    """
    summary = umbel.describe_fleet(file, unit=unit, at=at)
    note(*summary.remarks)
    if as_json:
        print_json(summary)
    else:
        from umbel.cli.fleet.tables import print_fleet

        print_fleet(summary)


def import_command(
    captures: Annotated[list[str], Argument(metavar="[NODE=]FILE...", hidden=True)],
    name: Annotated[
        list[str] | None,
        Option(metavar="ADDRESS=NODE", help="The node behind an address. May be repeated."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.toml", help="A new file.  [default: standard output]")
    ] = None,
) -> None:
    """Make a fleet file from saved output of ping.

    Each FILE holds one or more runs of ping, and NODE is the node that ran them ("here" if left
    out).

    \b
    Example:
      umbel fleet import pi-1=pi-1.txt pi-2=pi-2.txt \\
          --name 10.0.0.1=pi-1 --name 10.0.0.2=pi-2 --out fleet.toml
    """
    if out:
        check_new(out, "--out", ".toml")
    sources = [
        ("here", item)
        if "=" not in item or user_path(item, "a capture").exists()
        else _pair(item, "NODE=FILE")
        for item in captures
    ]
    text = umbel.import_pings(
        sources, names=dict(_pair(item, "ADDRESS=NODE") for item in name or ())
    )
    if out:
        write_new(out, text)
        print(printable(f"Wrote {out}"))
    else:
        print(text, end="")


def presets_command(
    name: Annotated[str | None, Argument(metavar="[NAME]", hidden=True)] = None,
) -> None:
    """List the fleets that come with Umbel, or print one.

    \b
    Example:
      umbel fleet presets phones > fleet.toml
    """
    presets = umbel.fleet_presets()
    if name is None:
        for key, text in presets.items():
            print(f"{key:<10}{text.splitlines()[0].removeprefix('# ')}")
    elif name in presets:
        print(presets[name], end="")
    else:
        raise InputError(
            f'there is no preset "{name}"; {suggest(name, list(presets), "there are")}'
        )


def _pair(text: str, form: str) -> tuple[str, str]:
    left, _, right = text.partition("=")
    if not (left.strip() and right.strip()):
        raise InputError(f'cannot read "{text}"; write {form}')
    return left, right


HELP = """Look at simulated devices, and make fleet files.

\b
Example:
  umbel fleet presets phones > fleet.toml
  umbel fleet show fleet.toml
"""
COMMANDS: dict[str, Callable[..., None]] = {
    "show": show_command,
    "import": import_command,
    "presets": presets_command,
}
