"""The callbacks through which a caller follows a run."""

import sys

from umbel.runs.events import Failure, Notice, Progress, Round, Start


class Observer:
    """Receives a run's events, on the thread that started the run. Override the methods you need.

    This base class writes the app's output, tracebacks and notices to standard error.
    """

    def started(self, start: Start) -> None:
        """Called once the app is loaded."""

    def progressed(self, progress: Progress) -> None:
        """Called when client calls were sent or answered, up to about ten times a second."""

    def round_ended(self, finished: Round) -> None:
        """Called at the end of each round."""

    def client_failed(self, failure: Failure) -> None:
        """Called when a client call has failed."""
        if failure.traceback:
            self.printed(f"{failure.traceback}\n")
        elif failure.cause not in ("raised", "dropout") and not failure.retried:
            self.printed(f"round {failure.round}: {failure.reason}\n")

    def noticed(self, notice: Notice) -> None:
        """Called with a warning or a note that does not stop the run."""
        self.printed(f"{'warning' if notice.is_warning else 'note'}: {notice.text}\n")

    def printed(self, text: str) -> None:
        """Called with lines that the app has printed."""
        sys.stderr.write(text)
