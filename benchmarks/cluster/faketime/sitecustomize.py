"""Is imported at the start of each Python process that runs under libfaketime.

Version 0.9.10 of that library shifts the deadline of `clock_nanosleep` even on the monotonic clock,
which it otherwise leaves alone. `time.sleep` would then fail, or last as long as the jump.
"""

import select
import time


def _sleep(seconds: float) -> None:
    select.select([], [], [], seconds)


time.sleep = _sleep  # type: ignore[assignment]
