"""A Flower client mod that reports the time and memory that each call used."""

import os
from collections.abc import Callable
from functools import cache

from flwr.app import ConfigRecord, Context, Message

from umbel.profiling.monitor import CallMonitor

PROFILE_KEY = "umbel-profile"


def profile_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """Add the call's profile to its reply, as the record `umbel-profile`.

    It is a `ConfigRecord`, since Flower's strategies allow a reply only one `MetricRecord`.
    """
    monitor = _monitor(os.getpid())
    monitor.start()
    try:
        reply = call_next(message, context)
    finally:
        profile = monitor.stop()
    if profile and reply.has_content():
        fields = {name: value for name, value in profile._asdict().items() if value is not None}
        reply.content[PROFILE_KEY] = ConfigRecord(fields)
    return reply


@cache
def _monitor(_pid: int) -> CallMonitor:
    """Return one monitor per process id, because a forked child would measure its parent."""
    return CallMonitor()
