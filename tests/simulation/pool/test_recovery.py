import signal

import pytest

from umbel.simulation.pool.recovery import has_leaked, second_chance
from umbel.simulation.pool.scheduler import QueuedCall
from umbel.units import MB

JOB = QueuedCall(0, 0, "train")


def test_crash_gets_two_more_tries():
    second = second_chance(JOB, "crashed", 1)
    third = second_chance(second, "crashed", 1)
    assert not third.alone
    assert second_chance(third, "crashed", 1) is None


def test_lack_of_memory_gets_one_try_alone():
    again = second_chance(JOB, "memory")
    assert again.alone
    assert second_chance(again, "memory") is None


def test_sigkill_is_taken_for_a_lack_of_memory():
    assert second_chance(JOB, "crashed", -signal.SIGKILL).alone


@pytest.mark.parametrize("cause", ["raised", "error", "timeout"])
def test_apps_own_failures_are_final(cause):
    assert second_chance(JOB, cause) is None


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
    second = second_chance(JOB, "vram", vram_bytes=100)
    third = second_chance(second, "vram", vram_bytes=200)
    assert (second.min_vram_bytes, second.alone, third.alone) == (200, False, True)
    assert second_chance(third, "vram", vram_bytes=900) is None


def test_client_that_was_alone_for_memory_still_gets_the_largest_gpu():
    last = second_chance(second_chance(JOB, "memory"), "vram", vram_bytes=100)
    assert last.min_vram_bytes > 10**12
    assert second_chance(last, "vram") is None
