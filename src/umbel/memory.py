"""Refuses input that needs more memory than this process can get."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from umbel.cgroups import unused_bytes
from umbel.errors import InputError
from umbel.units import MB, format_bytes

_MIN_CHECKED_BYTES = 16 * MB  # for less, asking the system takes longer than allocating
_ADVICE = "give less of it, or use a machine with more memory"


def free_bytes() -> int:
    """How much this process can still allocate without swapping, within cgroups and `ulimit`."""
    import psutil

    free = [psutil.virtual_memory().available, *unused_bytes()]
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, used_bytes in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - used_bytes)
    return max(0, min(free))


def check_memory(needed_bytes: int, owner: object) -> None:
    """Refuse the input `owner` if it needs more memory than is free.

    Call this before allocating: at a cgroup's limit the process is killed, with no `MemoryError`.
    """
    if needed_bytes >= _MIN_CHECKED_BYTES and needed_bytes > (free := free_bytes()):
        # An endless input is refused as soon as it passes the free memory. Its need is not stated.
        amount = f" (about {format_bytes(needed_bytes)})" if needed_bytes > 1.1 * free else ""
        raise InputError(
            f"{owner} needs more memory{amount} than the {format_bytes(free)} that is free; "
            + _ADVICE
        )


@contextmanager
def refusing_memory_errors(owner: object) -> Iterator[None]:
    """Turn a `MemoryError` into an `InputError` about `owner`, in case an estimate was too low."""
    try:
        yield
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)  # their variables hold what filled the memory
        raise InputError(f"{owner} needs more memory than is free; {_ADVICE}") from None
