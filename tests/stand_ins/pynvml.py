"""NVML's own bindings, with the calls into the driver answered from the GPUs' state file.

On a GPU that is `hidden`, the process ids are the host's, as they are seen from a container.
"""

import importlib.machinery
import importlib.util
import sys
import time
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

from gpu_state import locked_gpus, used

_elsewhere = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
_spec = importlib.machinery.PathFinder.find_spec("pynvml", _elsewhere)
nvml = sys.modules["pynvml"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(nvml)
_Handle = namedtuple("_Handle", "index is_instance")


def _gpu(handle):
    with locked_gpus() as gpus:
        return gpus[handle.index]


def _is_mig_parent(handle):
    return _gpu(handle)["kind"] == "MIG" and not handle.is_instance


def _by_uuid(uuid):
    with locked_gpus() as gpus:
        return _Handle([gpu["uuid"] for gpu in gpus].index(uuid), is_instance=True)


def _mig_mode(handle):
    if not _is_mig_parent(handle):
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
    return [nvml.NVML_DEVICE_MIG_ENABLE] * 2


def _instance(handle, slot):
    if slot != 2:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_FOUND)
    return handle._replace(is_instance=True)


def _uuid(handle):
    gpu = _gpu(handle)
    return f"GPU-{gpu['name']}" if _is_mig_parent(handle) else gpu["uuid"]


def _processes(handle):
    gpu = _gpu(handle)
    return {int(pid) + 10**7 * gpu["hidden"]: p for pid, p in gpu["processes"].items()}


def _count():
    with locked_gpus() as gpus:
        return len(gpus)


def _memory(handle, version=None):
    gpu = _gpu(handle)
    if gpu["kind"] == "unreadable" or _is_mig_parent(handle):
        raise nvml.NVMLError(nvml.NVML_ERROR_NO_PERMISSION)
    total, reserved = gpu["total"], gpu["reserved"]
    free = total - reserved - used(gpu)
    if version:
        return nvml.c_nvmlMemory_v2_t(version, total, reserved, free, used(gpu))
    return nvml.c_nvmlMemory_t(total, free, total - free)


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
    nvmlDeviceGetHandleByIndex=lambda index: _Handle(index, is_instance=False),
    nvmlDeviceGetHandleByUUID=_by_uuid,
    nvmlDeviceGetUUID=_uuid,
    nvmlDeviceGetMigMode=_mig_mode,
    nvmlDeviceGetMaxMigDeviceCount=lambda handle: 7,
    nvmlDeviceGetMigDeviceHandleByIndex=_instance,
    nvmlDeviceGetComputeMode=lambda h: getattr(nvml, f"NVML_COMPUTEMODE_{_gpu(h)['mode']}"),
    nvmlDeviceGetName=lambda handle: _gpu(handle)["name"],
    nvmlDeviceGetMemoryInfo=_memory,
    nvmlDeviceGetUtilizationRates=_rates,
    nvmlDeviceGetProcessUtilization=_samples,
    nvmlDeviceGetComputeRunningProcesses=lambda handle: [
        SimpleNamespace(pid=pid, usedGpuMemory=process["bytes"])
        for pid, process in _processes(handle).items()
    ],
)
