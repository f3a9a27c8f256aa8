"""The gauges that measure the peak of a call's memory."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from tests.apps import wait_until
from umbel.profiling.monitor import CallMonitor
from umbel.profiling.ram import KernelGauge, SamplingGauge, release_free_memory
from umbel.units import MB


def profile_of(work, gauge=None):
    release_free_memory()
    monitor = CallMonitor(gauge)
    monitor.start()
    work()
    return monitor.stop()


def wait_for_sample(gauge):
    """Wait until the gauge's thread has taken a whole sample from now on."""
    with mock.patch.object(gauge, "_sample", wraps=gauge._sample) as sample:
        wait_until(lambda: sample.call_count >= 2)


def spike(megabytes, seen_by=None):
    data = np.ones(megabytes * MB, np.uint8)
    if seen_by:
        wait_for_sample(seen_by)
    del data


def test_kernel_gauge_catches_a_peak_however_short():
    profile = profile_of(lambda: spike(100), KernelGauge())
    assert profile.peak_ram_bytes == pytest.approx(100 * MB, rel=0.1)
    assert profile.kept_ram_bytes == 0


def test_sampling_gauge_catches_a_peak_of_20_ms():
    gauge = SamplingGauge()
    profile = profile_of(lambda: spike(100, seen_by=gauge), gauge)
    assert profile.peak_ram_bytes == pytest.approx(100 * MB, rel=0.1)
    assert gauge._INTERVAL_SECONDS <= 0.02 / 2


@pytest.mark.parametrize("kind", [KernelGauge, SamplingGauge])
def test_one_calls_peak_is_not_charged_to_the_next(kind):
    monitor = CallMonitor(gauge := kind())
    for megabytes in (200, 0):
        monitor.start()
        spike(megabytes, seen_by=gauge)
        profile = monitor.stop()
    assert profile.peak_ram_bytes < 10 * MB


def test_memory_that_a_call_keeps_is_told_apart():
    kept = []
    profile = profile_of(lambda: kept.append(np.ones(60 * MB, np.uint8)) or spike(100))
    assert profile.peak_ram_bytes == pytest.approx(160 * MB, rel=0.1)
    assert profile.kept_ram_bytes == pytest.approx(60 * MB, rel=0.1)


def test_small_group_is_not_charged_the_heap_that_a_large_one_left():
    script = """
from umbel.profiling.monitor import CallMonitor
monitor = CallMonitor()
for members in (100, 100, 2):
    monitor.start(members)
    blocks = [b"x" * 10**6 for _ in range(members)]
    del blocks
    print(monitor.stop().peak_ram_bytes / 10**6)
    monitor.release_memory()
"""
    first, second, small = map(
        float, subprocess.check_output([sys.executable, "-c", script]).split()
    )
    assert 95 < first <= 1.05 * second < 120
    assert small < 10


@pytest.fixture
def mapped(tmp_path):
    """Maps a file of 200 MB, and reads all of it."""
    (path := tmp_path / "data").write_bytes(bytes(200 * MB))

    def read(seen_by=None):
        data = np.memmap(path, np.uint8, "r")
        data[::4096].sum()
        if seen_by:
            wait_for_sample(seen_by)
        return data

    return read


def test_file_that_a_call_maps_and_drops_is_not_its_memory(mapped):
    gauge = KernelGauge()
    assert profile_of(lambda: mapped(seen_by=gauge).size, gauge).peak_ram_bytes < 20 * MB


def test_file_that_stays_mapped_does_not_hide_an_earlier_peak(mapped):
    kept, gauge = [], KernelGauge()
    profile = profile_of(lambda: spike(100, seen_by=gauge) or kept.append(mapped()), gauge)
    assert profile.peak_ram_bytes == pytest.approx(100 * MB, rel=0.1)


def test_file_that_an_earlier_call_mapped_is_not_charged_to_the_one_that_drops_it(mapped):
    kept = [mapped()]
    assert profile_of(kept.clear, KernelGauge()).peak_ram_bytes < 20 * MB
