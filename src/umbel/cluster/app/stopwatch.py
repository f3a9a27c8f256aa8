"""Measures how much of a round the leader spends on its own work, and how much on commits."""

import threading
from time import monotonic

from umbel.cluster.app.ipc import RoundTiming, TimedCall


class Stopwatch:
    """Times laps, each from the end of one round to the end of the next.

    It needs a lock of its own. A lap ends under the round tracker's lock, and a reply takes that
    lock while it holds the transport's, so sharing the transport's could deadlock.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._began: float | None = None
        """When this lap began, or None if it is untypical and is left out, or is the first."""
        self._is_first = True
        self._last_commit_seconds = 0.0
        self._waiting_since: float | None = None
        self._waited_seconds = 0.0
        self._committing_seconds = 0.0
        self._calls: list[TimedCall] = []

    def set_waiting(self, is_waiting: bool) -> None:
        """Record whether the leader is waiting for any client from now on."""
        with self._lock:
            now = monotonic()
            if self._waiting_since is not None:
                self._waited_seconds += now - self._waiting_since
            self._waiting_since = now if is_waiting else None

    def add(self, call: TimedCall) -> None:
        """Record the time of a call that was answered."""
        with self._lock:
            self._calls.append(call)

    def add_commit(self, seconds: float, *, ends_round: bool = False) -> None:
        """Record the time of a commit."""
        with self._lock:
            if ends_round:
                self._last_commit_seconds = seconds
            else:
                self._committing_seconds += seconds

    def discard_lap(self) -> None:
        """Leave the present lap out of the measurements."""
        self._began, self._is_first = None, False

    def lap(self, round_seconds: float) -> RoundTiming | None:
        """End the lap when a round is committed. `round_seconds` excludes that last commit."""
        with self._lock:
            self.set_waiting(self._waiting_since is not None)
            began, self._began = self._began, monotonic()
            waited_seconds, self._waited_seconds = self._waited_seconds, 0.0
            within, self._committing_seconds = self._committing_seconds, 0.0
            calls, self._calls = self._calls, []
            is_first, self._is_first = self._is_first, False
        server_seconds = round_seconds - waited_seconds - within
        if began is None:
            first = RoundTiming(server_seconds, within + self._last_commit_seconds, [], True)
            return first if is_first else None
        return RoundTiming(server_seconds, within + self._began - began - round_seconds, calls)
