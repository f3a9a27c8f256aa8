import signal

import pytest

from umbel.simulation.pool.recovery import has_leaked, next_attempt
from umbel.simulation.pool.scheduler import QueuedCall
from umbel.units import MB

JOB = QueuedCall(0, 0, "train")


def test_crash_gets_two_more_tries():
    second = next_attempt(JOB, "crashed", 1)
    third = next_attempt(second, "crashed", 1)
    assert not third.alone
    assert next_attempt(third, "crashed", 1) is None


def test_lack_of_memory_gets_one_try_alone():
    again = next_attempt(JOB, "memory")
    assert again.alone
    assert next_attempt(again, "memory") is None


def test_sigkill_is_taken_for_a_lack_of_memory():
    assert next_attempt(JOB, "crashed", -signal.SIGKILL).alone


@pytest.mark.parametrize("cause", ["raised", "error", "timeout"])
def test_apps_own_failures_are_final(cause):
    assert next_attempt(JOB, cause) is None


@pytest.mark.parametrize(
    ("grown", "regrown", "warm", "share", "leaks"),
    [
        (200, 200, 10, 9000, False),
        (300, 300, 10, 9000, True),
        (300, 300, 900, 9000, False),
        (2000, 0, 10, 9000, False),
        (2500, 0, 10, 9000, True),
        (200, 0, 10, 300, True),
        (20, 20, 10, 10, False),
    ],
)
def test_leak_is_judged_against_the_warm_size_and_the_budget(grown, regrown, warm, share, leaks):
    assert has_leaked(grown * MB, regrown * MB, warm * MB, share * MB) is leaks


def test_lack_of_vram_gets_a_try_with_twice_as_much_and_then_one_alone():
    second = next_attempt(JOB, "vram", vram_bytes=100)
    third = next_attempt(second, "vram", vram_bytes=200)
    assert (second.min_vram_bytes, second.alone, third.alone) == (200, False, True)
    assert next_attempt(third, "vram", vram_bytes=900) is None


def test_client_that_was_alone_for_memory_still_gets_the_largest_gpu():
    last = next_attempt(next_attempt(JOB, "memory"), "vram", vram_bytes=100)
    assert last.min_vram_bytes > 10**12
    assert next_attempt(last, "vram") is None
