"""A simulation's live progress, on standard error."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from rich.text import Text

from umbel.cli.progress import BarDisplay
from umbel.cli.simulate.tables import RoundTable
from umbel.cli.text import printable
from umbel.runs.events import Failure, Notice, Progress, Round, Start
from umbel.runs.observer import Observer
from umbel.units import format_bytes, format_count

_MAX_TRACEBACKS = 5
_MAX_FAILURES_A_ROUND = 5


class Display(BarDisplay, Observer):
    """One line for each round, above a bar that shows only on a terminal."""

    more_failures = "further failures are in the run's events.jsonl"

    def __init__(self, *, has_bar: bool = True) -> None:
        super().__init__("loading the app", has_bar=has_bar)
        self._table = RoundTable()
        self._tracebacks = 0
        self._failures: Counter[int] = Counter()

    def started(self, start: Start) -> None:
        """Say what runs, and on what. A script may start several simulations."""
        self._table, self._failures = RoundTable(), Counter()
        gpus = f", {format_count(start.gpus, 'GPU')}" if start.gpus else ""
        machines = f", in {start.machines:,} machines" if start.machines > 1 else ""
        self.say(
            f"Simulating {start.app} with {format_count(start.clients, 'client')} on "
            f"{format_count(start.cores, 'core')}{gpus} and {format_bytes(start.memory_bytes)}"
            f"{machines}",
            "bold",
        )
        self._bar.update(self._task, description="starting")

    def progressed(self, progress: Progress) -> None:
        """Move the bar: over the whole run if its length is known, and else over the round."""
        done = 0.99 * progress.answered / max(progress.sent, 1)
        self._bar.update(
            self._task,
            description=f"round {progress.round}"
            + (f"/{progress.rounds}" if progress.rounds else ""),
            completed=progress.round - 1 + done if progress.rounds else done,
            total=progress.rounds or 1,
            detail=f"{progress.answered:,}/{progress.sent:,} replies, "
            f"{format_count(progress.workers, 'worker')}",
        )

    def round_ended(self, finished: Round) -> None:
        """Print the round's line."""
        for line in self._table.lines(finished):
            self._console.print(line)

    def client_failed(self, failure: Failure) -> None:
        """Show each traceback once, and the first few failures that have none."""
        where = f"round {failure.round}: " if failure.round else ""
        if failure.traceback and self._tracebacks < _MAX_TRACEBACKS:
            self._tracebacks += 1
            self.say(f"{where}client {failure.client} failed in {failure.message_type}:", "red")
            self.say(failure.traceback)
        if failure.cause in ("raised", "dropout"):  # the round's line counts these
            return
        self._failures[failure.round] += 1
        if self._failures[failure.round] > _MAX_FAILURES_A_ROUND:
            if self._failures[failure.round] == _MAX_FAILURES_A_ROUND + 1:
                self.say(f"{where}{self.more_failures}", "dim")
        elif failure.retried:
            self.say(f"{where}{failure.reason}; it will be tried again", "yellow")
        else:
            self.say(f"{where}{failure.reason}", "red")

    def noticed(self, notice: Notice) -> None:
        """Show a notice."""
        label, style = ("warning", "yellow") if notice.is_warning else ("note", "dim")
        self.say(f"{label}: {notice.text}", style)

    def printed(self, text: str) -> None:
        """Pass on the app's own output, above the bar."""
        if self._bar.disable:
            self._console.file.write(text)
            self._console.file.flush()
        else:
            self._console.print(Text.from_ansi(text.replace("\r\n", "\n").removesuffix("\n")))

    def say(self, text: str, style: str = "") -> None:
        """Print a line."""
        self._console.print(Text(printable(text), style))


@contextmanager
def open_display(*, debug: bool, as_json: bool) -> Iterator[Display]:
    """Under --debug, a bar would draw over the debugger's prompt, and the app print into JSON."""
    with (
        Display(has_bar=not debug) as display,
        redirect_stdout(sys.stderr if as_json else sys.stdout),
    ):
        yield display
