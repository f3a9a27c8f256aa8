from benchmarks.scheduling import CORES, REPLY_SECONDS, World
from umbel.profiling.estimates import Estimates
from umbel.profiling.profile import Profile
from umbel.simulation.pool.capacity import Capacity, GpuRoom
from umbel.simulation.pool.ray.cluster_scheduler import LOSSES, ClusterScheduler
from umbel.simulation.pool.scheduler import QueuedCall
from umbel.units import MB


def call(seconds=1.0, megabytes=0, vram=0, gpu_load=None):
    return Profile(seconds, seconds, 1, megabytes * MB, 0, None, gpu_load, vram * MB or None)


def machine(cores, megabytes=1000, **gpus):
    rooms = [GpuRoom(i, kind, size * MB) for i, (kind, size) in enumerate(gpus.items())]
    return Capacity(cores, megabytes * MB, tuple(rooms))


def dealer_of(history, estimates=None, **machines):
    dealer = ClusterScheduler(estimates := estimates or Estimates())
    for name, whole in machines.items():
        dealer.update(name, whole, whole, 100)
    for client, profile in enumerate(history):
        if profile:
            estimates.learn(client, "train", profile, "fast")
        dealer.add(QueuedCall(client, client, "train"))
    return dealer


def dealt(dealer):
    return {name: sorted(job.client for job in dealer.collect(name)) for name in dealer.deal()}


def test_thousand_workers_are_kept_busy_by_ten_thousand_clients():
    world = World(10_000, 10.0, REPLY_SECONDS)
    unknown, known = world.play_round(), world.play_round()
    assert sum(CORES) == 1000
    assert unknown.busy > 0.85
    assert known.busy > 0.99
    assert known.seconds < 1.05 * known.min_seconds


def test_large_client_waits_for_the_large_machine_although_a_small_one_is_idle():
    dealer = dealer_of([call(megabytes=3000)] * 2, small=machine(4), large=machine(4, 4000))
    assert dealt(dealer) == {"large": [0]}


def test_client_that_fits_nowhere_tries_the_largest_machine():
    dealer = dealer_of([call(megabytes=9000)], small=machine(4), large=machine(4, 4000))
    assert dealt(dealer) == {"large": [0]}


def test_client_that_failed_for_memory_moves_up_until_no_machine_is_larger():
    dealer = dealer_of([None], small=machine(1), twin=machine(1, 1050), large=machine(1, 4000))
    assert dealt(dealer) == {"small": [0]}
    assert not dealer.finish("small", 0, "memory")
    assert dealt(dealer) == {"large": [0]}
    assert dealer.finish("large", 0, "memory")


def test_slower_kind_of_gpu_gets_fewer_clients():
    estimates = Estimates()
    estimates.learn(99, "train", call(vram=100, gpu_load=0.5), "slow")
    history = [call(vram=100, gpu_load=0.25)] * 20
    dealer = dealer_of(history, estimates, a=machine(16, fast=9000), b=machine(16, slow=9000))
    assert {name: len(clients) for name, clients in dealt(dealer).items()} == {"a": 4, "b": 2}


def test_machine_without_a_gpu_gets_only_clients_that_are_known_to_need_none():
    machines = {"cpu": machine(4), "gpu": machine(1, fast=9000)}
    assert dealt(dealer_of([None] * 3, **machines)) == {"gpu": [0]}
    assert dealt(dealer_of([call(9, vram=100), call(8, vram=100), call()], **machines)) == {
        "gpu": [0],
        "cpu": [2],
    }


def test_short_calls_are_dealt_ahead_and_long_ones_are_not():
    assert len(dealt(dealer_of([call(0.01)] * 100, a=machine(1)))["a"]) >= 15
    assert len(dealt(dealer_of([call(1)] * 100, a=machine(1)))["a"]) == 1


def test_client_under_which_machines_keep_dying_is_given_up():
    dealer, verdicts = dealer_of([call()]), []
    for name in range(LOSSES):
        dealer.update(name, machine(1), machine(1), 1)
        assert dealt(dealer) == {name: [0]}
        verdicts.append(len(dealer.lose(name)[1]))
    assert verdicts == [0] * (LOSSES - 1) + [1]


def test_full_gpu_is_tried_although_a_machine_without_one_is_idle():
    dealer = dealer_of([None], full=machine(4, fast=-100), plain=machine(4))
    assert dealt(dealer) == {"full": [0]}


def test_gpu_client_that_lacks_memory_is_not_retried_for_a_machine_without_a_gpu():
    dealer = dealer_of([call(vram=500)], small=machine(1, fast=8000), plain=machine(1, 4000))
    assert dealt(dealer) == {"small": [0]}
    assert dealer.finish("small", 0, "memory")


def test_client_that_never_came_to_its_gpu_may_move_to_a_machine_without_one():
    dealer = dealer_of([None], small=machine(1, fast=8000), plain=machine(1, 4000))
    assert dealt(dealer) == {"small": [0]}
    assert not dealer.finish("small", 0, "memory")
    assert dealt(dealer) == {"plain": [0]}


def test_early_failure_does_not_show_that_clients_need_no_gpu():
    (estimates := Estimates()).learn(0, "train", call(), has_failed=True)
    dealer = dealer_of([None] * 3, estimates, plain=machine(4), card=machine(4, fast=8000))
    assert dealt(dealer) == {"card": [0, 1, 2]}
