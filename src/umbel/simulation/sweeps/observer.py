"""The callbacks through which a caller follows a sweep."""

import sys

from umbel.runs.events import Notice, Progress
from umbel.simulation.sweeps.results import SweepRun


class SweepObserver:
    """Receives a sweep's events, on the thread that started it. Override the methods you need.

    This base class writes notices to standard error. What an app prints is in its run's app.log.
    """

    def started(self, runs: int, kept: int, parallel: int) -> None:
        """Called once, with how many runs there are, have ended already, and go at a time."""

    def calibrating(self) -> None:
        """Called before the pilots that measure the work of each setting."""

    def progressed(self, run: SweepRun, progress: Progress) -> None:
        """Called when a run's client calls were sent or answered."""

    def run_ended(self, run: SweepRun) -> None:
        """Called when a run is done, has diverged or has failed."""

    def noticed(self, notice: Notice) -> None:
        """Called with a note of the sweep's, and once with each distinct warning of its runs."""
        sys.stderr.write(f"{'warning' if notice.is_warning else 'note'}: {notice.text}\n")
