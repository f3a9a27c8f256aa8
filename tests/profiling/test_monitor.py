import subprocess
import sys
import time

import numpy as np
import pytest

from umbel.profiling.monitor import CallMonitor
from umbel.profiling.ram import KernelGauge, SamplingGauge, release_free_memory
from umbel.units import MB


def profile_of(work, gauge=None):
    release_free_memory()
    monitor = CallMonitor(gauge)
    monitor.start()
    work()
    return monitor.stop()


def spike(megabytes, seconds):
    data = np.ones(megabytes * MB, np.uint8)
    time.sleep(seconds)  # the length of the peak
    del data


def test_kernel_gauge_catches_a_peak_however_short():
    profile = profile_of(lambda: spike(100, 0), KernelGauge())
    assert profile.peak_ram_bytes == pytest.approx(100 * MB, rel=0.1)
    assert profile.kept_ram_bytes == 0


def test_sampling_gauge_catches_a_peak_of_20_ms():
    # The sampler is a thread, which a busy machine may keep waiting for longer than that.
    peaks = (profile_of(lambda: spike(100, 0.02), SamplingGauge()).peak_ram_bytes for _ in range(5))
    assert any(peak == pytest.approx(100 * MB, rel=0.1) for peak in peaks)


@pytest.mark.parametrize("gauge", [KernelGauge, SamplingGauge])
def test_one_calls_peak_is_not_charged_to_the_next(gauge):
    monitor = CallMonitor(gauge())
    for megabytes in (200, 0):
        monitor.start()
        spike(megabytes, 0.02)
        profile = monitor.stop()
    assert profile.peak_ram_bytes < 10 * MB


def test_memory_that_a_call_keeps_is_told_apart():
    kept = []
    profile = profile_of(lambda: kept.append(np.ones(60 * MB, np.uint8)) or spike(100, 0))
    assert profile.peak_ram_bytes == pytest.approx(160 * MB, rel=0.1)
    assert profile.kept_ram_bytes == pytest.approx(60 * MB, rel=0.1)


def test_cpu_time_includes_the_processes_that_a_call_ran():
    busy = "import time\nwhile time.process_time() < 0.2: pass"
    profile = profile_of(lambda: subprocess.run([sys.executable, "-c", busy], check=True))
    assert profile.cpu_seconds >= 0.19


def test_waiting_for_a_core_is_not_taken_for_idleness(pin_cores):
    work = """if True:
        import time
        from umbel.profiling.monitor import Monitor
        monitor, end = Monitor(), time.process_time() + 0.2
        monitor.start()
        time.sleep(0.001)
        while time.process_time() < end:
            pass
        profile = monitor.stop()
        print(profile.cpu_load, profile.cpu_seconds / profile.wall_seconds)
    """
    pin_cores(1)
    rivals = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(3)]
    try:
        load, share = map(float, subprocess.check_output([sys.executable, "-c", work]).split())
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()
    assert load > 0.5 > share


def test_cpu_time_includes_a_child_that_lives_on():
    busy = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    monitor = CallMonitor()
    monitor.start()
    with subprocess.Popen([sys.executable, "-c", busy], **pipes) as child:
        child.stdout.readline()
        assert monitor.stop().cpu_seconds >= 0.25
        monitor.start()
        child.communicate(b"\n")
    assert monitor.stop().cpu_seconds < 0.25


def test_small_group_is_not_charged_the_heap_that_a_large_one_left():
    script = """
from umbel.profiling.monitor import Monitor
monitor = Monitor()
for members in (100, 100, 2):
    monitor.start(members)
    blocks = [b"x" * 10**6 for _ in range(members)]
    del blocks
    print(monitor.stop().peak_ram_bytes / 10**6)
    monitor.tidy()
"""
    first, second, small = map(
        float, subprocess.check_output([sys.executable, "-c", script]).split()
    )
    assert 95 < first <= 1.05 * second < 120
    assert small < 10


@pytest.fixture
def mapped(tmp_path):
    """Maps a file of 200 MB, and reads it for long enough to be seen."""
    (path := tmp_path / "data").write_bytes(bytes(200 * MB))

    def read():
        data = np.memmap(path, np.uint8, "r")
        for _ in range(3):
            data.sum()
        return data

    return read


def test_file_that_a_call_maps_and_drops_is_not_its_memory(mapped):
    assert profile_of(lambda: mapped().size, KernelGauge()).peak_ram_bytes < 20 * MB


def test_file_that_stays_mapped_does_not_hide_an_earlier_peak(mapped):
    kept = []
    profile = profile_of(lambda: spike(100, 0.1) or kept.append(mapped()), KernelGauge())
    assert profile.peak_ram_bytes == pytest.approx(100 * MB, rel=0.1)


def test_file_that_an_earlier_call_mapped_is_not_charged_to_the_one_that_drops_it(mapped):
    kept = [mapped()]
    assert profile_of(kept.clear, KernelGauge()).peak_ram_bytes < 20 * MB
