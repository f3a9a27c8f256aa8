"""The simulated clock: one heap of events, which moves on only while the ServerApp waits."""

import heapq
import itertools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from umbel.simulation.time.threads import AppThreads

_CHECK_SECONDS = 0.002  # how often, on the host, a waiting thread looks whether the others wait too


@dataclass(slots=True, eq=False)
class _Alarm:
    """Wakes a thread. Of two alarms for one time, the one with the lower rank rings first."""

    thread: threading.Thread
    rank: int = -1
    events_left: int = 0
    has_rung: bool = False
    moves_clock: bool = True


class TimedEvent(ABC):
    """Something that happens at a simulated time, of which at first only a lower bound is known.

    A reply's arrival is such an event: its time depends on what the reply holds.
    """

    def __init__(self, earliest: float) -> None:
        self.at = earliest
        """The time if `is_settled`, and before that the earliest that it can be."""
        self.is_settled = False
        self.alarm: _Alarm | None = None

    def settle(self) -> None:
        """Make `at` exact. This may wait for work on the host."""
        if not self.is_settled:
            self.at, self.is_settled = max(self.at, self._find_time()), True

    @abstractmethod
    def _find_time(self) -> float: ...

    @abstractmethod
    def happen(self) -> None:
        """Called when the clock has reached `at`."""


class Clock:
    """Runs events in the order of their times, and those of one time in the order of adding.

    An event is settled only when nothing can come before it, so the host works on the later ones
    meanwhile. Waiting threads are woken one at a time, each when all others have come to rest. So
    neither the host's speed nor its scheduling of threads decides anything.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.now = 0.0
        self._lock = threading.Condition()
        self.threads = AppThreads(warn)
        self._heap: list[tuple[float, float, int, TimedEvent | _Alarm]] = []
        self._numbers = itertools.count()
        self._waiting: dict[threading.Thread, _Alarm] = {}
        self._waiting_for_any: list[_Alarm] = []

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other threads from moving the clock, except while this one waits."""
        with self.threads.working(), self._lock:
            yield

    def add(self, event: TimedEvent) -> None:
        """Put an event on the heap. The clock must be held."""
        heapq.heappush(self._heap, (event.at, -math.inf, next(self._numbers), event))

    def remove(self, event: TimedEvent) -> None:
        """Take an event that has not happened off the heap. The clock must be held."""
        self._heap = [entry for entry in self._heap if entry[-1] is not event]
        heapq.heapify(self._heap)

    def sleep(self, seconds: float) -> None:
        """Return after this long, when all events until then have happened."""
        with self.held():
            alarm = _Alarm(threading.current_thread())
            self._set(alarm, self.now + seconds)
            self._wait(alarm)

    def doze(self, seconds: float) -> None:
        """Return when other threads have moved the clock this far, or else after that real time."""
        with self.held():
            alarm = _Alarm(threading.current_thread(), moves_clock=False)
            self._set(alarm, self.now + seconds)
            self._waiting[alarm.thread] = alarm
            try:
                self._lock.wait_for(lambda: alarm.has_rung, seconds)
            finally:
                self._ring(alarm)

    def wait_for_all(self, events: Collection[TimedEvent], rank: int) -> None:
        """Return when these events have happened. Hold the clock from their adding until then."""
        with self.held():
            alarm = _Alarm(threading.current_thread(), rank, len(events))
            for event in events:
                event.alarm = alarm
            self._wait(alarm)

    def wait_for_any(self, max_seconds: float) -> None:
        """Return when the next event has happened, or else after `max_seconds`."""
        with self.held():
            alarm = _Alarm(threading.current_thread())
            self._waiting_for_any = [*(a for a in self._waiting_for_any if not a.has_rung), alarm]
            if max_seconds < math.inf:
                self._set(alarm, self.now + max_seconds)
            self._wait(alarm)

    def _set(self, alarm: _Alarm, at: float) -> None:
        heapq.heappush(self._heap, (at, alarm.rank, next(self._numbers), alarm))

    def _wait(self, alarm: _Alarm) -> None:
        """Wait for an alarm. The thread that has waited longest moves the clock for all."""
        self._waiting[alarm.thread] = alarm
        try:
            while not alarm.has_rung:
                if next(a for a in self._waiting.values() if a.moves_clock) is not alarm:
                    self._lock.wait()
                elif self.threads.are_at_rest(besides=self._waiting):
                    self._run_to_next_alarm()
                else:
                    self._lock.wait(_CHECK_SECONDS)
        finally:
            self._ring(alarm)

    def _run_to_next_alarm(self) -> None:
        while True:
            at, rank, number, item = self._heap[0]
            if isinstance(item, TimedEvent):
                item.settle()
                if item.at > at:
                    heapq.heapreplace(self._heap, (item.at, rank, number, item))
                    continue
            heapq.heappop(self._heap)
            if isinstance(item, TimedEvent):
                self.now = max(self.now, at)
                self._run(item)
            elif not item.has_rung:
                self.now = max(self.now, at)
                self._ring(item)
                return

    def _run(self, event: TimedEvent) -> None:
        event.happen()
        due, self._waiting_for_any = self._waiting_for_any, []
        if alarm := event.alarm:
            alarm.events_left -= 1
            due += [] if alarm.events_left else [alarm]
        for alarm in due:
            self._set(alarm, self.now)

    def _ring(self, alarm: _Alarm) -> None:
        if not alarm.has_rung:
            alarm.has_rung = True
            del self._waiting[alarm.thread]
            self._lock.notify_all()
