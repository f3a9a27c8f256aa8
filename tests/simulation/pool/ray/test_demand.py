import pytest

from umbel.profiling.estimates import Estimates
from umbel.profiling.profile import Profile
from umbel.simulation.pool.ray.demand import demand_of
from umbel.units import MB


def demand(clients, profile=None, unmeasured_seconds=0.0):
    estimates = Estimates()
    if profile:
        estimates.learn(0, "train", profile)
    options = {"unmeasured_seconds": unmeasured_seconds, "gpu_bytes": 11_000 * MB}
    return demand_of(estimates, "train", range(clients), **options)


def test_long_calls_can_use_a_cpu_each():
    assert demand(5000, Profile(60, 60, 1, 0)) == (5000, 0)


def test_short_calls_can_use_only_as_many_cpus_as_the_server_keeps_busy():
    assert demand(5000, Profile(0.005, 0.005, 1, 0)) == (10, 0)


def test_calls_that_mostly_wait_share_cpus():
    assert demand(160, Profile(60, 0, 0, 0)) == (10, 0)


def test_demand_grows_while_the_first_call_has_not_ended():
    assert [demand(50, unmeasured_seconds=seconds).cpus for seconds in (0, 1)] == [0, 50]


@pytest.mark.parametrize(("load", "megabytes", "gpus"), [(0.25, 100, 10), (0.1, 5000, 20)])
def test_gpu_clients_ask_for_gpus_by_their_load_or_their_vram(load, megabytes, gpus):
    profile = Profile(60, 60, 1, 0, gpu_load=load, peak_vram_bytes=megabytes * MB)
    assert demand(40, profile) == (0, gpus)
