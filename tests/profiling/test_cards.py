from types import SimpleNamespace

import pynvml
import pytest

from umbel.profiling.cards import Card


@pytest.mark.parametrize("change", [1000, -1000])
def test_allocation_during_a_reading_is_not_laid_to_other_programs(monkeypatch, change):
    own = SimpleNamespace(pid=1, usedGpuMemory=1300)

    def memory(_):
        used, own.usedGpuMemory = 6500 + own.usedGpuMemory, 1300 + change
        return SimpleNamespace(used=used)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: [own])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda _: SimpleNamespace(gpu=0))
    reading = Card("GPU-a", "a", 10_000, handle=None).read()
    assert reading.used_bytes - reading.process_bytes[1] == 6500
