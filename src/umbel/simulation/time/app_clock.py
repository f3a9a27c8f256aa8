"""Makes `sleep` and the clocks of `time` follow simulated time, for the ServerApp's own modules."""

import os
import sys
import threading
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from umbel.flower.app.modules import is_own_module
from umbel.simulation.time.clock import Clock

EPOCH = 1_700_000_000.0
"""What `time.time()` gives when a run begins."""

_READINGS_A_STEP = 1000
_STEP_SECONDS = 0.01
_MAX_SLEEPS_BEFORE_GRID = 3
_REAL_SLEEP = time.sleep

_is_real: ContextVar[bool] = ContextVar("is_real", default=False)


@contextmanager
def real_time() -> Iterator[None]:
    """Give the user's code in this thread the real clock, as a client's has in a worker."""
    token = _is_real.set(True)
    try:
        yield
    finally:
        _is_real.reset(token)


class AppClock:
    """The simulated time as the app sees it. It goes on from that of the clock it replaces."""

    _installed: "AppClock | None" = None

    def __init__(self, clock: Clock) -> None:
        self.was_read = False
        """Set whenever the app reads the time."""
        self.slept: WeakSet[threading.Thread] = WeakSet()
        self._clock = clock
        self._sleeps: WeakKeyDictionary[threading.Thread, int] = WeakKeyDictionary()
        self._earlier_seconds = self._installed._seconds if self._installed else 0.0
        self._last_reading = -1.0
        self._equal_readings = 0

    def install(self) -> None:
        """Replace the functions of `time`, before the app can import them by name."""
        simulated: dict[str, Callable[..., object]] = {"sleep": self._sleep}
        for name, start in {"time": EPOCH, "monotonic": 0.0, "perf_counter": 0.0}.items():
            simulated[name] = lambda start=start: start + self._read()
            simulated[f"{name}_ns"] = lambda start=start: int(start) * 10**9 + self._read_ns()
        for name, function in simulated.items():
            _stand_in_for(name).simulated = function
        vars(timeit)["default_timer"] = time.perf_counter
        AppClock._installed = self

    @classmethod
    def uninstall(cls) -> None:
        """Give all code the real clock again."""
        cls._installed = None
        for function in vars(time).values():
            if isinstance(function, _ByCaller):
                function.simulated = function._real

    def watch_sleeps(self) -> None:
        """In place of `install`, for a run without a fleet: leave time real, but fill `slept`."""

        def sleep(seconds: float) -> None:
            self.slept.add(threading.current_thread())
            _REAL_SLEEP(seconds)

        _stand_in_for("sleep").simulated = sleep

    @property
    def _seconds(self) -> float:
        return self._earlier_seconds + self._clock.now

    def _sleep(self, seconds: float) -> None:
        """A thread that has not used the Grid may be about to, or it may be a monitor.

        A monitor must not move the clock, or be woken for each of a long run's simulated seconds.
        """
        thread, is_enrolled = threading.current_thread(), self._clock.threads.is_enrolled
        self._sleeps[thread] = 0 if is_enrolled else self._sleeps.get(thread, 0) + 1
        if not seconds >= 0 or self._sleeps[thread] > _MAX_SLEEPS_BEFORE_GRID:
            _REAL_SLEEP(seconds)
        elif thread.daemon and not is_enrolled:
            self._clock.doze(seconds)
        else:
            self._clock.sleep(seconds)

    def _read(self) -> float:
        """A loop that only reads the time, until a moment has come, moves it on in steps."""
        clock = self._clock
        if clock.threads.is_enrolled:
            self.was_read = True
            is_equal, self._last_reading = clock.now == self._last_reading, clock.now
            self._equal_readings = self._equal_readings + 1 if is_equal else 0
            if self._equal_readings >= _READINGS_A_STEP:
                clock.sleep(_STEP_SECONDS)
        return self._seconds

    def _read_ns(self) -> int:
        return round(self._read() * 1e9)


class _ByCaller:
    """Stands in for a function of `time`. Libraries, and forks such as workers, get the real one.

    It is an object and not a function, so that it does not become a method in a class's body.
    """

    def __init__(self, name: str) -> None:
        self.__name__ = self.__qualname__ = name
        self.__module__ = "time"
        self._real = self.simulated = getattr(time, name)
        os.register_at_fork(after_in_child=lambda: setattr(self, "simulated", self._real))

    def __call__(self, *args: Any) -> Any:
        caller = sys._getframe().f_back
        is_apps = caller and is_own_module(caller.f_globals.get("__name__"))
        return (self.simulated if is_apps and not _is_real.get() else self._real)(*args)

    def __reduce__(self) -> str:
        return self.__name__


@cache
def _stand_in_for(name: str) -> _ByCaller:
    """A function is replaced only once, since the app may have imported it by name."""
    vars(time)[name] = stand_in = _ByCaller(name)
    return stand_in
