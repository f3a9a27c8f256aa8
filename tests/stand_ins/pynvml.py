"""NVML's own bindings, with the calls into the driver answered from the board.

On a GPU that is `hidden`, the process ids are the host's, as they are seen from a container.
"""

import importlib.machinery
import importlib.util
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from board import board, used

_elsewhere = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
_spec = importlib.machinery.PathFinder.find_spec("pynvml", _elsewhere)
nvml = sys.modules["pynvml"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(nvml)


def _gpu(handle):
    with board() as gpus:
        return gpus[handle]


def _processes(handle):
    gpu = _gpu(handle)
    return {int(pid) + 10**7 * gpu["hidden"]: p for pid, p in gpu["processes"].items()}


def _count():
    with board() as gpus:
        return len(gpus)


def _memory(handle):
    gpu = _gpu(handle)
    return nvml.c_nvmlMemory_t(gpu["total"], gpu["total"] - used(gpu), used(gpu))


def _rates(handle):
    return nvml.c_nvmlUtilization_t(min(100, sum(p["load"] for p in _processes(handle).values())))


def _samples(handle, since_us):
    samples = [
        nvml.c_nvmlProcessUtilizationSample_t(pid, time.time_ns() // 1000, process["sampled"])
        for pid, process in _processes(handle).items()
        if process["sampled_at"] > since_us
    ]
    if not samples:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_FOUND)
    return samples


vars(nvml).update(
    nvmlInit=lambda: None,
    nvmlDeviceGetCount=_count,
    nvmlDeviceGetHandleByIndex=lambda index: index,
    nvmlDeviceGetUUID=lambda handle: _gpu(handle)["uuid"],
    nvmlDeviceGetName=lambda handle: _gpu(handle)["name"],
    nvmlDeviceGetMemoryInfo=_memory,
    nvmlDeviceGetUtilizationRates=_rates,
    nvmlDeviceGetProcessUtilization=_samples,
    nvmlDeviceGetComputeRunningProcesses=lambda handle: [
        SimpleNamespace(pid=pid, usedGpuMemory=process["bytes"])
        for pid, process in _processes(handle).items()
    ],
)
