"""Stops a ServerApp whose own loop waits for nodes that will never come."""

import threading
import time

from umbel.errors import InputError
from umbel.units import format_count

_MAX_WAIT_SECONDS = 15.0
_MIN_POLLS = 5


class WaitDetector:
    """Notices when an app keeps polling the Grid for more nodes, and does nothing else.

    Only the main thread is watched, since the legacy API always polls from a thread of its own. The
    waits in Flower's own code are handled in `patches/waiting.py`.
    """

    def __init__(self, clients: int) -> None:
        self._clients = clients
        self._polls = 0
        self._since = self._cpu_since = 0.0

    def did_other_work(self) -> None:
        """Record that the app has sent or pulled messages, so it is not stuck."""
        self._polls = 0

    def asked_for_nodes(self) -> None:
        """Record one poll, and raise if the app has only slept or polled for too long."""
        if threading.current_thread() is not threading.main_thread():
            return
        now, cpu = time.monotonic(), time.process_time()
        if not self._polls:
            self._since, self._cpu_since = now, cpu
        self._polls += 1
        elapsed = now - self._since
        if self._polls < _MIN_POLLS or elapsed < _MAX_WAIT_SECONDS:
            return
        sleeps = cpu - self._cpu_since < 0.1 * elapsed
        spins = self._polls > 100 * elapsed
        if sleeps or spins:
            raise InputError(
                f"the ServerApp keeps waiting for more than its "
                f"{format_count(self._clients, 'node')}, or for more than are ever online at "
                "once; raise --clients"
            )
        self._polls = 0
