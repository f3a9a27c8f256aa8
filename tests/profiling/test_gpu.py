"""The GPU monitor, against a stand-in for the driver that answers as NVML documents."""

import os
import sys
import time
from types import SimpleNamespace

import pynvml
import pytest

from tests.apps import wait_until
from umbel.profiling.cards import visible_cards
from umbel.profiling.gpu import GpuMonitor, GpuUse
from umbel.profiling.monitor import CallMonitor

OURS, THEIRS = os.getpid(), os.getpid() + 1


class Gpu:
    def __init__(self):
        self.vram = {}
        self.samples = []
        self.readings = 0

    def processes(self):
        found = [SimpleNamespace(pid=p, usedGpuMemory=size) for p, size in dict(self.vram).items()]
        self.readings += 1
        return found

    def work(self, pid, percent):
        stamp = time.time_ns() // 1000 + 1
        self.samples.append(pynvml.c_nvmlProcessUtilizationSample_t(pid, stamp, percent))

    def utilization(self, since_us):
        if samples := [sample for sample in self.samples if sample.timeStamp > since_us]:
            return samples
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)


@pytest.fixture
def gpus(monkeypatch):
    gpus = [Gpu(), Gpu()]
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": gpus.__len__,
        "nvmlDeviceGetHandleByIndex": gpus.__getitem__,
        "nvmlDeviceGetHandleByUUID": lambda uuid: gpus[0],
        "nvmlDeviceGetUUID": lambda gpu: f"GPU-{gpus.index(gpu)}f3",
        "nvmlDeviceGetName": lambda gpu: "Tesla T4",
        "nvmlDeviceGetMemoryInfo": lambda gpu, version=None: pynvml.c_nvmlMemory_v2_t(0, 16_000),
        "nvmlDeviceGetComputeRunningProcesses": Gpu.processes,
        "nvmlDeviceGetProcessUtilization": Gpu.utilization,
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return gpus


def test_profile_has_the_peak_the_load_and_the_time_of_this_process_alone(gpus):
    gpu, monitor = gpus[1], CallMonitor()
    monitor.start()
    gpu.vram = {OURS: 3000, THEIRS: 9000}
    readings = gpu.readings
    wait_until(lambda: gpu.readings > readings + 1)
    gpu.vram = {OURS: 500, THEIRS: 9000}
    for pid, percent in ((OURS, 20), (THEIRS, 40), (OURS, 60)):
        gpu.work(pid, percent)
    profile = monitor.stop()
    assert (profile.peak_vram_bytes, profile.gpu_load) == (3000, 0.4)
    assert profile.gpu_seconds == pytest.approx(0.4 * profile.wall_seconds)


def test_call_that_leaves_the_gpu_alone_has_no_gpu_figures(gpus):
    gpus[0].vram = {THEIRS: 9000, OURS: None}  # None is NVML's "not available"
    monitor = GpuMonitor.detect()
    monitor.start()
    assert monitor.stop(1.0) == GpuUse(None, None, None)


def test_allocator_answers_where_nvml_cannot_see_the_process(gpus, monkeypatch):
    peaks = [7000]
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 1,
        reset_peak_memory_stats=lambda index: peaks.__setitem__(index, 0),
        max_memory_reserved=peaks.__getitem__,
        max_memory_allocated=peaks.__getitem__,
        memory_reserved=lambda index: 0,
        memory_allocated=lambda index: 0,
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    monitor = GpuMonitor.detect()
    monitor.start()
    peaks[0] = max(peaks[0], 2000)
    assert monitor.stop(1.0).peak_vram_bytes == 2000


@pytest.mark.parametrize(
    ("variable", "uuids"),
    [
        ("", []),
        ("-1", []),
        ("1, 0", ["GPU-1f3", "GPU-0f3"]),
        ("1,-1,0", ["GPU-1f3"]),
        ("GPU-1", ["GPU-1f3"]),
        ("GPU-", []),
        ("0,0", []),
        ("MIG-5a", ["GPU-0f3"]),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(gpus, monkeypatch, variable, uuids):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert [card.uuid for card in visible_cards()] == uuids


def test_machine_without_a_driver_has_no_monitor(monkeypatch):
    def refuse():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", refuse)
    assert GpuMonitor.detect() is None
