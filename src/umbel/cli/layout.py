"""The tables and lines that all commands print their results in."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from umbel.cli.text import printable

_WIDEST = 400  # a folded table is worse than a long line


def wide_console() -> Console:
    """A console on standard output that neither wraps lines nor highlights text by itself."""
    return Console(highlight=False, width=_WIDEST)


def new_table(first: str, *rest: str) -> Table:
    """A table with a name in its first column, and figures in the rest."""
    table = Table(first, box=None, pad_edge=False, header_style="dim")
    for heading in rest:
        table.add_column(Text(printable(heading)), justify="right", overflow="fold")
    return table


def add_row(table: Table, *cells: str) -> None:
    """Add a row of plain text."""
    table.add_row(*(Text(printable(cell)) for cell in cells))


def say(console: Console, text: str, style: str = "") -> None:
    """Print plain text, and leave the wrapping to the terminal."""
    console.print(Text(printable(text), style), soft_wrap=True)


def show(title: str, *parts: Table | str) -> None:
    """Print a headline, and tables and texts with a blank line before each."""
    console = wide_console()
    say(console, title, "bold")
    for part in parts:
        console.print()
        if isinstance(part, str):
            say(console, part)
        else:
            console.print(part)
