"""The CPU time and the load that the monitor measures for a call."""

import subprocess
import sys

from umbel.profiling.monitor import CallMonitor
from umbel.profiling.ram import release_free_memory


def profile_of(work, gauge=None):
    release_free_memory()
    monitor = CallMonitor(gauge)
    monitor.start()
    work()
    return monitor.stop()


def test_cpu_time_includes_the_processes_that_a_call_ran():
    busy = "import time\nwhile time.process_time() < 0.2: pass"
    profile = profile_of(lambda: subprocess.run([sys.executable, "-c", busy], check=True))
    assert profile.cpu_seconds >= 0.19


def test_waiting_for_a_core_is_not_taken_for_idleness(pin_cores):
    work = """if True:
        import time
        from umbel.profiling.monitor import CallMonitor
        monitor, end = CallMonitor(), time.process_time() + 0.2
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
