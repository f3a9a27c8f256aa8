"""How a caller follows a run."""

import sys

from umbel.runs.events import Failure, Notice, Progress, Round, Start


class Observer:
    """Is told what happens, on the thread that began the run. Override what you want to hear.

    As it stands, it passes the app's output, tracebacks and notices on to standard error.
    """

    def started(self, start: Start) -> None:
        """The app is loaded."""

    def progressed(self, progress: Progress) -> None:
        """Calls were sent or answered. This comes about ten times a second at most."""

    def round_ended(self, finished: Round) -> None:
        """A round has ended."""

    def client_failed(self, failure: Failure) -> None:
        """A call went wrong."""
        if failure.traceback:
            self.printed(f"{failure.traceback}\n")
        elif failure.cause not in ("raised", "dropout") and not failure.retried:
            self.printed(f"round {failure.round}: {failure.reason}\n")

    def noticed(self, notice: Notice) -> None:
        """There is something to know that does not stop the run."""
        self.printed(f"{'warning' if notice.is_warning else 'note'}: {notice.text}\n")

    def printed(self, text: str) -> None:
        """The app wrote these lines."""
        sys.stderr.write(text)
