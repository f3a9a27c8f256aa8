"""The progress bar of a simulation or a sweep."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar


class BarDisplay:
    """Lines on standard error, above a bar that shows only on a terminal."""

    def __init__(self, description: str, *, has_bar: bool = True) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        self._bar = Bar(
            SpinnerColumn(),
            TextColumn("{task.description}"),
            BarColumn(bar_width=24),
            TextColumn("{task.fields[detail]}"),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=8,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not (has_bar and self._console.is_interactive),
        )
        self._task = self._bar.add_task(description, total=None, detail="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
