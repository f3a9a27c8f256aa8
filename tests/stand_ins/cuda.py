"""What Umbel sees of `torch.cuda`: a context made on first use, and an allocator that caches."""

import os
import sys
import time
from contextlib import contextmanager

from gpu_state import locked_gpus, used

MB = 10**6
CONTEXT_BYTES = 300 * MB

sys.modules["torch.cuda"] = sys.modules[__name__]
_own = {"gpu": None, "allocated": 0, "reserved": 0, "max_allocated": 0, "max_reserved": 0}


@contextmanager
def tensor(megabytes, load=10, device=0):
    """Hold that much VRAM and keep the GPU so many percent busy. Yields the GPU's name."""
    if _own["gpu"] is None:
        visible = _visible()
        if device >= len(visible):
            raise RuntimeError("CUDA error: invalid device ordinal")
        _reserve(visible[device], 0)
    if _own["allocated"] + megabytes * MB > _own["reserved"]:
        _reserve(_own["gpu"], _own["allocated"] + megabytes * MB)
    _set("allocated", _own["allocated"] + megabytes * MB)
    try:
        yield _work(load=load)
    finally:
        _work(load=0, sampled=load, sampled_at=time.time_ns() // 1000)
        _own["allocated"] -= megabytes * MB


def _visible():
    with locked_gpus() as gpus:
        uuids = [gpu["uuid"] for gpu in gpus]
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(uuids)).split(",")
    return [int(name) if name.isdigit() else uuids.index(name) for name in names if name]


def _reserve(index, size):
    with locked_gpus() as gpus:
        gpu, pid = gpus[index], str(os.getpid())
        own = gpu["processes"].get(pid, {"bytes": 0, "load": 0, "sampled": 0, "sampled_at": 0})
        others = used(gpu) - own["bytes"]
        if gpu["mode"] == "PROHIBITED" or (gpu["mode"] == "EXCLUSIVE_PROCESS" and others):
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        fits = others + CONTEXT_BYTES + size <= gpu["total"] - gpu["reserved"]
        if fits:
            gpu["processes"][pid] = own | {"bytes": CONTEXT_BYTES + size}
    if not fits:
        raise RuntimeError(f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB")
    _own["gpu"] = index
    _set("reserved", size)


def _work(**figures):
    with locked_gpus() as gpus:
        gpus[_own["gpu"]]["processes"][str(os.getpid())].update(figures)
        return gpus[_own["gpu"]]["name"]


def _set(figure, size):
    _own[figure], _own[f"max_{figure}"] = size, max(size, _own[f"max_{figure}"])


def is_initialized():
    return _own["gpu"] is not None


def device_count():
    return 1


def empty_cache():
    _reserve(_own["gpu"], _own["allocated"])


def reset_peak_memory_stats(_index):
    _own.update(max_allocated=_own["allocated"], max_reserved=_own["reserved"])


def memory_allocated(_index):
    return _own["allocated"]


def memory_reserved(_index):
    return _own["reserved"]


def max_memory_allocated(_index):
    return _own["max_allocated"]


def max_memory_reserved(_index):
    return _own["max_reserved"]
