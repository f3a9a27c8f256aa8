"""A simulation's live progress in a notebook's cell."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from umbel.runs.events import Progress, Round, Start
from umbel.runs.observer import Observer
from umbel.simulation.notebook.html import table_html
from umbel.units import format_count

_SHOWN_ROUNDS = 5


@contextmanager
def default_observer() -> Iterator[Observer]:
    """The observer of a caller who gives none. In a Jupyter kernel, it shows a bar."""
    ipython: Any = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        yield Observer()
        return
    progress = _CellProgress(ipython.display.DisplayHandle())
    try:
        yield progress
    except BaseException as error:
        progress.end("Interrupted" if isinstance(error, KeyboardInterrupt) else "Failed")
        raise
    progress.end("Finished")


class _CellProgress(Observer):
    """A bar above the last few rounds, in one output that is replaced as the run goes on."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._rounds: list[Round] = []
        handle.display(self._output("<progress></progress> loading the app"), raw=True)

    def started(self, start: Start) -> None:
        self._show(f"<progress></progress> {format_count(start.clients, 'client')}")

    def progressed(self, progress: Progress) -> None:
        done = progress.answered / max(progress.sent, 1)
        share = (progress.round - 1 + done) / progress.rounds if progress.rounds else done
        total = f" of {progress.rounds:,}" if progress.rounds else ""
        self._show(
            f'<progress value="{share:.3f}"></progress> round {progress.round:,}{total}, '
            f"{progress.answered:,} of {progress.sent:,} replies"
        )

    def round_ended(self, finished: Round) -> None:
        self._rounds = [*self._rounds[1 - _SHOWN_ROUNDS :], finished]

    def end(self, how: str) -> None:
        """Replace the bar with how the run has ended. A finished run's result has its rounds."""
        last = f" after round {self._rounds[-1].round:,}" if self._rounds else ""
        self._rounds = [] if how == "Finished" else self._rounds
        self._show(f"{how}{last}.")

    def _show(self, bar: str) -> None:
        self._handle.update(self._output(bar), raw=True)

    def _output(self, bar: str) -> dict[str, str]:
        return {"text/html": f"<div>{bar}</div>{table_html(self._rounds)}"}
