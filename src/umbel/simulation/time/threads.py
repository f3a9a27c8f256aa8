"""Finds out when all of the ServerApp's threads have come to rest, so that the clock may move.

A thread may wait for a queue, a lock or another thread, of which Umbel sees nothing. So the kernel
is asked: a thread rests if it sleeps, and has not run for longer than Python would leave it waiting
for the interpreter.
"""

import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from umbel.flower.app.modules import is_own_module
from umbel.units import format_seconds

_MAX_RESTLESS_SECONDS = 10.0
_STATUS = re.compile(r"^(?:State|\w+_ctxt_switches):\s*(\w+)", re.MULTILINE)


@dataclass(slots=True)
class _ThreadWatch:
    """What has been seen of one thread. Times are the host's."""

    status: list[str] | None = None
    """Its state, and its counts of context switches."""
    changed_at: float = 0.0
    restless_since: float | None = field(default_factory=time.monotonic)


class AppThreads:
    """Watches the threads that could send a message next."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._enrolled = weakref.WeakSet([threading.main_thread()])
        self._ignored: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._working: set[threading.Thread] = set()
        self._watches: weakref.WeakKeyDictionary[threading.Thread, _ThreadWatch] = (
            weakref.WeakKeyDictionary()
        )

    def enrol(self) -> None:
        """Record that this thread uses the Grid, and so lives in simulated time."""
        self._enrolled.add(threading.current_thread())

    @property
    def is_enrolled(self) -> bool:
        """Whether this thread is the main one, or has used the Grid."""
        return threading.current_thread() in self._enrolled

    @contextmanager
    def working(self) -> Iterator[None]:
        """Count this thread as running, even if it waits for the host or for a lock of Umbel's."""
        thread = threading.current_thread()
        is_outermost = thread not in self._working
        self._working.add(thread)
        try:
            yield
        finally:
            if is_outermost:
                self._watches.pop(thread, None)
                self._working.discard(thread)

    def are_at_rest(self, besides: Container[threading.Thread]) -> bool:
        """Whether all other threads rest. If they do not, ask again a little later."""
        others = [t for t in threading.enumerate() if t not in besides and self._may_send(t)]
        # Twice, since a thread that has been looked at may be woken by one that then rests.
        return all([self._rests(thread) for thread in others * 2])  # noqa: C419 - look at each

    def _may_send(self, thread: threading.Thread) -> bool:
        """A daemon that runs none of the app's code, as Umbel's and Ray's do, cannot."""
        if thread in self._ignored:
            return False
        code = getattr(thread, "_target", None) or type(thread)
        is_apps = is_own_module(getattr(code, "__module__", None))
        return is_apps or not thread.daemon or thread in self._enrolled

    def _rests(self, thread: threading.Thread) -> bool:
        if thread in self._working:
            return False
        watch, now = self._watches.setdefault(thread, _ThreadWatch()), time.monotonic()
        status = _status_of(thread)
        if status != watch.status or status[0] != "S":
            watch.status, watch.changed_at = status, time.monotonic()
        elif now - watch.changed_at > 1.5 * sys.getswitchinterval():
            watch.restless_since = None
            return True
        watch.restless_since = watch.restless_since or now
        if now - watch.restless_since > _MAX_RESTLESS_SECONDS:
            self._ignored.add(thread)
            self._warn(
                f"the ServerApp's thread {thread.name} has not paused for "
                f"{format_seconds(_MAX_RESTLESS_SECONDS)} while others wait for replies; they no "
                "longer wait for it, so the run may not repeat"
            )
        return False


def _status_of(thread: threading.Thread) -> list[str]:
    if thread.native_id is None:
        return ["starting"]
    # After a fork, Python keeps the parent's id for the main thread.
    task = os.getpid() if thread is threading.main_thread() else thread.native_id
    with suppress(OSError):  # it has just ended, or this is not Linux
        return _STATUS.findall(Path(f"/proc/self/task/{task}/status").read_text())
    return ["S"]
