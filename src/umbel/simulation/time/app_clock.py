"""Makes `sleep` and the clocks of `time` follow simulated time, for the ServerApp's own modules."""

import os
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

from umbel.flower.app.modules import is_own_module
from umbel.simulation.time.clock import Clock

EPOCH = 1_700_000_000.0
"""What `time.time()` gives when a run begins."""

_READINGS_A_STEP = 1000
_STEP_SECONDS = 0.01


class AppClock:
    """The simulated time as the app sees it."""

    def __init__(self, clock: Clock) -> None:
        self.was_read = False
        """Set whenever the app reads the time."""
        self._clock = clock
        self._last_reading = -1.0
        self._equal_readings = 0

    def install(self) -> None:
        """Replace the functions of `time`, before the app can import them by name."""
        simulated: dict[str, Callable[..., object]] = {"sleep": self._sleep}
        for name, start in {"time": EPOCH, "monotonic": 0.0, "perf_counter": 0.0}.items():
            simulated[name] = lambda start=start: start + self._read()
            simulated[f"{name}_ns"] = lambda start=start: int(start) * 10**9 + self._read_ns()
        self._real_sleep = time.sleep
        vars(time).update({name: _ByCaller(name, own) for name, own in simulated.items()})
        vars(timeit)["default_timer"] = time.perf_counter

    def _sleep(self, seconds: float) -> None:
        """A thread that has nothing to do with the Grid, such as a monitor, really sleeps."""
        if seconds >= 0 and self._clock.threads.is_enrolled:
            self._clock.sleep(seconds)
        else:
            self._real_sleep(seconds)

    def _read(self) -> float:
        """A loop that only reads the time, until a moment has come, moves it on in steps."""
        clock = self._clock
        if clock.threads.is_enrolled:
            self.was_read = True
            is_equal, self._last_reading = clock.now == self._last_reading, clock.now
            self._equal_readings = self._equal_readings + 1 if is_equal else 0
            if self._equal_readings >= _READINGS_A_STEP:
                clock.sleep(_STEP_SECONDS)
        return clock.now

    def _read_ns(self) -> int:
        return round(self._read() * 1e9)


class _ByCaller:
    """Stands in for a function of `time`. Libraries, and forks such as workers, get the real one.

    It is an object and not a function, so that it does not become a method in a class's body.
    """

    def __init__(self, name: str, simulated: Callable[..., object]) -> None:
        self.__name__ = self.__qualname__ = name
        self.__module__ = "time"
        self._real = getattr(time, name)
        self._simulated = simulated
        os.register_at_fork(after_in_child=lambda: setattr(self, "_simulated", self._real))

    def __call__(self, *args: Any) -> Any:
        caller = sys._getframe().f_back
        is_apps = caller and is_own_module(caller.f_globals.get("__name__"))
        return (self._simulated if is_apps else self._real)(*args)

    def __reduce__(self) -> str:
        return self.__name__
