"""`umbel new`."""

import importlib.util
import shlex
from pathlib import Path
from typing import Annotated

import typer

import umbel
from umbel.cli.text import printable


def new_command(
    directory: Annotated[Path, typer.Argument(metavar="DIR", hidden=True)],
    template: Annotated[
        str, typer.Option(metavar="NAME", help="numpy, pytorch, batched, loop or cocoa.")
    ] = "numpy",
) -> None:
    """Write a working Flower app to start from.

    DIR is a new or an empty folder.

    \b
    Example:
      umbel new my-app --template pytorch
    """
    umbel.new(directory, template)
    print(printable(f"Wrote a Flower app to {directory}. To run it:\n"))
    if template == "pytorch" and not importlib.util.find_spec("torch"):
        print("  pip install torch")
    clients = 8 if template == "cocoa" else 100
    print(printable(f"  umbel simulate {shlex.quote(str(directory))} --clients {clients}"))
