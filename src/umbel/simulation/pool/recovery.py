"""What to do about a call that went wrong and a worker that grows. Pure."""

import signal
from dataclasses import replace

from umbel.errors import RunError
from umbel.runs.events import Cause
from umbel.simulation.pool.scheduler import QueuedCall
from umbel.units import MB

ATTEMPTS = 3
"""How many workers one call may kill."""

_ALL_VRAM_BYTES = 1 << 50  # it fits nowhere, so it gets the GPU with the most room
_REMEDIES: dict[Cause, str] = {
    "memory": "Raise --memory, or use a machine with more",
    "vram": "Free the GPU, or use a larger one",
}
_LEAK_BYTES = 256 * MB
_MIN_LEAK_BYTES = 32 * MB


def second_chance(
    job: QueuedCall, cause: Cause, exit_code: int | None = None, vram_bytes: int = 0
) -> QueuedCall | None:
    """The job to try next, or None if this failure is final. It had `vram_bytes` on this try."""
    if cause == "vram" and job.min_vram_bytes < _ALL_VRAM_BYTES:
        if job.alone or job.min_vram_bytes or not vram_bytes:
            return replace(job, alone=True, min_vram_bytes=_ALL_VRAM_BYTES)
        return replace(job, min_vram_bytes=2 * vram_bytes)
    if cause == "memory" and not job.alone:
        return replace(job, alone=True)
    if cause == "crashed" and job.deaths + 1 < ATTEMPTS:
        # SIGKILL is how the kernel answers a lack of memory.
        alone = job.alone or exit_code == -signal.SIGKILL
        return replace(job, alone=alone, deaths=job.deaths + 1)
    return None


def host_failure(cause: Cause, reason: str) -> RunError:
    """The error that ends a run when a client has had its last try, and the machine is to blame."""
    return RunError(
        f"{reason}\nThe result would differ without this client, so the run stops here. "
        f"{_REMEDIES.get(cause, 'Mend that')}, and then resume the run or start it again."
    )


def has_leaked(grown_bytes: int, regrown_bytes: int, warm_bytes: int, share_bytes: int) -> bool:
    """Whether a worker has grown enough since it warmed up to be replaced.

    `regrown_bytes` came with clients that it had served before. The rest of the growth may be a
    cache of each client's data, which is worth keeping while memory is plentiful. A worker whose
    warm-up loaded much is dear to replace, so it may grow by as much again. But none may fill more
    than half of its share of the memory with what it does not use.
    """
    allowance = max(min(max(_LEAK_BYTES, warm_bytes), share_bytes // 2), _MIN_LEAK_BYTES)
    return regrown_bytes > allowance or grown_bytes > max(allowance, share_bytes // 4)
