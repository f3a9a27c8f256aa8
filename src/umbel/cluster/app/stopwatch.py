"""Where a round's time goes on the aggregator, apart from the clients' computing."""

import threading
from time import monotonic

from umbel.cluster.app.ipc import RoundTiming, TimedCall


class Stopwatch:
    """A lap runs from one round's end to the next.

    It has a lock of its own. A lap ends under the tracker's lock, which a reply takes while it
    holds the courier's.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._began: float | None = None
        """None for a lap that is not like the others, as the first is not."""
        self._waiting_since: float | None = None
        self._waited_seconds = 0.0
        self._committing_seconds = 0.0
        self._calls: list[TimedCall] = []

    def set_waiting(self, is_waiting: bool) -> None:
        """Hear whether any call is open."""
        with self._lock:
            now = monotonic()
            if self._waiting_since is not None:
                self._waited_seconds += now - self._waiting_since
            self._waiting_since = now if is_waiting else None

    def add(self, call: TimedCall) -> None:
        """Hear of a call that was answered."""
        with self._lock:
            self._calls.append(call)

    def add_commit(self, seconds: float) -> None:
        """Hear of a commit within a round."""
        with self._lock:
            self._committing_seconds += seconds

    def discard_lap(self) -> None:
        """Leave this lap out."""
        self._began = None

    def lap(self, round_seconds: float) -> RoundTiming | None:
        """Hear that a round, which took this long without its last commit, is committed."""
        with self._lock:
            self.set_waiting(self._waiting_since is not None)
            began, self._began = self._began, monotonic()
            waited_seconds, self._waited_seconds = self._waited_seconds, 0.0
            within, self._committing_seconds = self._committing_seconds, 0.0
            calls, self._calls = self._calls, []
        if began is None:
            return None
        after = self._began - began - round_seconds
        return RoundTiming(round_seconds - waited_seconds - within, within + after, calls)
