"""This process's use of NVIDIA GPUs, through NVML and PyTorch's allocator."""

import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple, Self

import pynvml

_INTERVAL_SECONDS = 0.01
_DUTY = 0.02  # the most of its time that the sampler may spend inside a slow driver


class GpuUse(NamedTuple):
    """The GPU's part of a profile."""

    seconds: float | None = None
    load: float | None = None
    peak_vram_bytes: int | None = None


class GpuMonitor:
    """Samples VRAM while a call runs, and asks the driver for the load afterwards."""

    def __init__(self, devices: list[Any]) -> None:
        self._devices = devices
        self._pid = os.getpid()
        self._peak_bytes = 0
        self._started_us = 0
        self._stopped = threading.Event()
        self._sampler: threading.Thread | None = None

    @classmethod
    def detect(cls) -> Self | None:
        """A monitor of all GPUs, or None on a machine that has none."""
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError:
            return None
        devices = []
        for index in range(count):
            with suppress(pynvml.NVMLError):  # a GPU that this user may not open
                devices.append(pynvml.nvmlDeviceGetHandleByIndex(index))
        return cls(devices) if devices else None

    def start(self) -> None:
        """Begin to watch a call."""
        self._peak_bytes = 0
        self._started_us = time.time_ns() // 1000
        if cuda := _torch_cuda():
            for index in range(cuda.device_count()):
                cuda.reset_peak_memory_stats(index)
        self._stopped.clear()
        self._sampler = threading.Thread(target=self._watch, name="umbel-gpu", daemon=True)
        self._sampler.start()

    def stop(self, wall_seconds: float) -> GpuUse:
        """What the call used. The load is None if the driver took no sample of this process."""
        self._stopped.set()
        if self._sampler:
            self._sampler.join()
        self._sample_vram()
        if cuda := _torch_cuda():
            # The allocator misses no peak, and still answers where NVML cannot see our pid.
            reserved = sum(cuda.max_memory_reserved(index) for index in range(cuda.device_count()))
            self._peak_bytes = max(self._peak_bytes, reserved)
        loads = [load for device in self._devices if (load := self._load(device)) is not None]
        if not loads:
            return GpuUse(peak_vram_bytes=self._peak_bytes or None)
        return GpuUse(sum(loads) * wall_seconds, sum(loads), self._peak_bytes or None)

    def _watch(self) -> None:
        pause = _INTERVAL_SECONDS
        while not self._stopped.wait(pause):
            began = time.thread_time()
            self._sample_vram()
            pause = max(_INTERVAL_SECONDS, (time.thread_time() - began) / _DUTY)

    def _sample_vram(self) -> None:
        used = 0
        for device in self._devices:
            with suppress(pynvml.NVMLError):
                processes = pynvml.nvmlDeviceGetComputeRunningProcesses(device)
                used += sum(p.usedGpuMemory or 0 for p in processes if p.pid == self._pid)
        self._peak_bytes = max(self._peak_bytes, used)

    def _load(self, device: Any) -> float | None:
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(device, self._started_us)
        except pynvml.NVMLError:  # NOT_FOUND if nothing ran since then, NOT_SUPPORTED under MIG
            return None
        percents: list[int] = [sample.smUtil for sample in samples if sample.pid == self._pid]
        return sum(percents) / len(percents) / 100 if percents else None


def _torch_cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and cuda.is_initialized() else None
