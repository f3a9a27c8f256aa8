"""What a node does when its disk is full: it leaves the run, and rejoins once there is room.

To the others that looks like a node that was killed and restarted, which loses nothing. Going on
with a part of its work would not be safe: a reply may leave only once it is on the disk.
"""

import asyncio
import shutil
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from umbel.cluster.state.monitor import NodeMonitor
from umbel.cluster.tasks import TICK_SECONDS
from umbel.runs.disk import MIN_FREE_BYTES, DiskFullError
from umbel.runs.events import Notice
from umbel.runs.observer import Observer

_T = TypeVar("_T")

_FIRST_PAUSE_SECONDS = 2.0
_MAX_PAUSE_SECONDS = 300.0


async def outlasting_full_disk(
    take_part: Callable[[], Awaitable[_T]], folder: Path, observer: Observer, monitor: NodeMonitor
) -> _T:
    """Await `take_part()`, and begin again whenever it has found the disk of `folder` full."""
    pause_seconds = _FIRST_PAUSE_SECONDS
    while True:
        began = time.monotonic()
        try:
            return await take_part()
        except DiskFullError as error:
            text = f"{error}; this node stays out of the run until the disk has room"
        reading, monitor.is_out_of_space = monitor.read(), True
        monitor.record("disk_full", {})
        observer.noticed(Notice(round=reading.view.round if reading else 0, text=text))
        if time.monotonic() - began > _MAX_PAUSE_SECONDS:
            pause_seconds = _FIRST_PAUSE_SECONDS
        was_freed = await _wait_for_room(folder, pause_seconds)
        doubled = min(2 * pause_seconds, _MAX_PAUSE_SECONDS)
        pause_seconds = _FIRST_PAUSE_SECONDS if was_freed else doubled


async def _wait_for_room(folder: Path, pause_seconds: float) -> bool:
    """Return True once space has been freed, or False after the pause if there is some anyway.

    How much the node needs is not known, and a quota does not show, so only a new try can tell.
    """
    began, first_bytes = time.monotonic(), shutil.disk_usage(folder).free
    while True:
        await asyncio.sleep(TICK_SECONDS)
        free_bytes = shutil.disk_usage(folder).free
        if free_bytes >= first_bytes + MIN_FREE_BYTES:
            return True
        if free_bytes >= MIN_FREE_BYTES and time.monotonic() - began >= pause_seconds:
            return False
