"""Decides whether a failed call is tried again, and whether a worker has leaked. Pure."""

import signal
from dataclasses import replace

from umbel.errors import RunError
from umbel.runs.events import Cause
from umbel.simulation.pool.scheduler import QueuedCall
from umbel.units import MB

MAX_CRASHES = 3
"""How many workers one call may crash before it fails for good."""

_ALL_VRAM_BYTES = 1 << 50  # it fits nowhere, so it gets the GPU with the most room
_REMEDIES: dict[Cause, str] = {
    "memory": "Raise --memory, or use a machine with more",
    "vram": "Free the GPU, or use a larger one",
    "timeout": "If it does not hang, raise --host-timeout",
}
_LEAK_BYTES = 256 * MB
_MIN_LEAK_BYTES = 32 * MB


def next_attempt(
    call: QueuedCall, cause: Cause, exit_code: int | None = None, vram_bytes: int = 0
) -> QueuedCall | None:
    """The call as it is to be tried again, or None if this failure is final.

    `vram_bytes` is what the failed attempt had.
    """
    if cause == "vram" and call.min_vram_bytes < _ALL_VRAM_BYTES:
        if call.alone or call.min_vram_bytes or not vram_bytes:
            return replace(call, alone=True, min_vram_bytes=_ALL_VRAM_BYTES)
        return replace(call, min_vram_bytes=2 * vram_bytes)
    if cause == "memory" and not call.alone:
        return replace(call, alone=True)
    if cause == "crashed" and call.crashes + 1 < MAX_CRASHES:
        # SIGKILL is how the kernel answers a lack of memory.
        alone = call.alone or exit_code == -signal.SIGKILL
        return replace(call, alone=alone, crashes=call.crashes + 1)
    return None


def host_failure(cause: Cause, reason: str) -> RunError:
    """The error that ends a run when a call's last attempt has failed because of the machine."""
    return RunError(
        f"{reason}\nThe result would differ without this client, so the run stops here. "
        f"{_REMEDIES.get(cause, 'Mend that')}, and then resume the run or start it again."
    )


def has_leaked(grown_bytes: int, regrown_bytes: int, warm_bytes: int, share_bytes: int) -> bool:
    """Whether a worker has grown so much since its first calls that it should be replaced.

    `regrown_bytes` is the part of `grown_bytes` that came with clients it had served before, and so
    is no cache. That may reach 256 MB, or as much as its first calls loaded (`warm_bytes`), since
    such a worker is slow to replace. It may never pass half of the worker's share of the memory. A
    worker that caches its clients' data may grow to a quarter of its share before it is replaced.
    """
    allowance = max(min(max(_LEAK_BYTES, warm_bytes), share_bytes // 2), _MIN_LEAK_BYTES)
    return regrown_bytes > allowance or grown_bytes > max(allowance, share_bytes // 4)
