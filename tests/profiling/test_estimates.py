import pytest

from umbel.profiling.estimates import MIN_CORES, Estimates, Need
from umbel.profiling.profile import Profile


def learnt(*calls, **options):
    estimates = Estimates(**options)
    for client, message_type, profile in calls:
        estimates.learn(client, message_type, profile)
    return estimates


def test_own_history_counts_for_each_message_type():
    estimates = learnt(
        (0, "train", Profile(8, 8, 1, 1000)),
        (0, "evaluate", Profile(1, 1, 1, 100)),
        (1, "train", Profile(2, 2, 1, 9000)),
    )
    assert estimates.need(0, "train") == Need(1, 1050, 8)
    assert estimates.need(0, "evaluate") == Need(1, 105, 1)


def test_unknown_client_is_taken_for_the_others_mean_time_and_worst_peak():
    estimates = learnt((0, "train", Profile(8, 8, 1, 1000)), (1, "train", Profile(2, 2, 1, 3000)))
    assert estimates.need(9, "train") == Need(1, 3150, 5)
    assert not estimates.knows(9, "train")


def test_memory_estimate_rises_at_once_and_falls_slowly():
    estimates, seen = Estimates(), []
    for peak in (1000, 5000, 1000):
        estimates.learn(0, "train", Profile(1, 1, 1, peak))
        seen.append(estimates.need(0, "train").memory_bytes)
    assert seen == [1050, 5250, 3150]


def test_data_that_one_call_loaded_for_good_is_not_charged_to_every_newcomer():
    others = [(client, "train", Profile(1, 1, 1, 0)) for client in range(1, 50)]
    estimates = learnt((0, "train", Profile(1, 1, 1, 5000, kept_ram_bytes=5000)), *others)
    assert estimates.need(99, "train").memory_bytes == pytest.approx(105, abs=1)


@pytest.mark.parametrize(
    ("load", "threads", "cores"),
    [(0, 1, MIN_CORES), (0.2, 1, 0.25), (0.7, 1, 1), (2.8, 1, 3), (1.1, 4, 4)],
)
def test_only_clients_that_mostly_wait_get_part_of_a_core(load, threads, cores):
    assert Estimates(threads).cores_at(load) == cores


def test_client_that_waits_for_its_gpu_keeps_a_core():
    estimates = learnt((0, "train", Profile(1, 0.1, 0.1, 0, peak_vram_bytes=10**9)))
    assert estimates.need(0, "train").cores == 1


def test_users_figures_win():
    estimates = learnt((0, "train", Profile(8, 8, 1, 1000)), cores=0.5, memory_bytes=7)
    assert estimates.need(0, "train") == Need(0.5, 7, 8)
