from benchmarks.scheduling import CORES, World
from umbel.profiling.estimates import Estimates
from umbel.profiling.profile import Profile
from umbel.simulation.pool.capacity import Capacity, GpuRoom
from umbel.simulation.pool.ray.cluster_scheduler import MAX_MACHINE_LOSSES, ClusterScheduler
from umbel.simulation.pool.scheduler import QueuedCall
from umbel.units import MB


def call(seconds=1.0, megabytes=0, vram=0, gpu_load=None):
    return Profile(seconds, seconds, 1, megabytes * MB, 0, None, gpu_load, vram * MB or None)


def machine(cores, megabytes=1000, **gpus):
    rooms = [GpuRoom(i, kind, size * MB) for i, (kind, size) in enumerate(gpus.items())]
    return Capacity(cores, megabytes * MB, tuple(rooms))


def scheduler_of(history, estimates=None, **machines):
    scheduler = ClusterScheduler(estimates := estimates or Estimates())
    for name, whole in machines.items():
        scheduler.update(name, whole, whole, 100)
    for client, profile in enumerate(history):
        if profile:
            estimates.learn(client, "train", profile, "fast")
        scheduler.add(QueuedCall(client, client, "train"))
    return scheduler


def assigned(scheduler):
    return {
        name: sorted(call.client for call in scheduler.collect(name)) for name in scheduler.assign()
    }


def test_thousand_workers_are_kept_busy_by_ten_thousand_clients():
    world = World(10_000, 10.0, reply_seconds=0.0005)
    unknown, known = world.play_round(), world.play_round()
    assert sum(CORES) == 1000
    assert unknown.busy > 0.85
    assert known.busy > 0.99
    assert known.seconds < 1.05 * known.min_seconds


def test_large_client_waits_for_the_large_machine_although_a_small_one_is_idle():
    scheduler = scheduler_of([call(megabytes=3000)] * 2, small=machine(4), large=machine(4, 4000))
    assert assigned(scheduler) == {"large": [0]}


def test_client_that_fits_nowhere_tries_the_largest_machine():
    scheduler = scheduler_of([call(megabytes=9000)], small=machine(4), large=machine(4, 4000))
    assert assigned(scheduler) == {"large": [0]}


def test_client_that_failed_for_memory_moves_up_until_no_machine_is_larger():
    scheduler = scheduler_of(
        [None], small=machine(1), twin=machine(1, 1050), large=machine(1, 4000)
    )
    assert assigned(scheduler) == {"small": [0]}
    assert not scheduler.finish("small", 0, "memory")
    assert assigned(scheduler) == {"large": [0]}
    assert scheduler.finish("large", 0, "memory")


def test_slower_kind_of_gpu_gets_fewer_clients():
    estimates = Estimates()
    estimates.learn(99, "train", call(vram=100, gpu_load=0.5), "slow")
    history = [call(vram=100, gpu_load=0.25)] * 20
    scheduler = scheduler_of(history, estimates, a=machine(16, fast=9000), b=machine(16, slow=9000))
    assert {name: len(clients) for name, clients in assigned(scheduler).items()} == {
        "a": 11,
        "b": 5,
    }


def test_machine_without_a_gpu_gets_only_clients_that_are_known_to_need_none():
    machines = {"cpu": machine(4), "gpu": machine(1, fast=9000)}
    assert assigned(scheduler_of([None] * 3, **machines)) == {"gpu": [0]}
    assert assigned(scheduler_of([call(9, vram=100), call(8, vram=100), call()], **machines)) == {
        "gpu": [0],
        "cpu": [2],
    }


def test_short_calls_are_assigned_ahead_and_long_ones_are_not():
    assert len(assigned(scheduler_of([call(0.01)] * 100, a=machine(1)))["a"]) >= 15
    assert len(assigned(scheduler_of([call(1)] * 100, a=machine(1)))["a"]) == 1


def test_client_under_which_machines_keep_dying_is_given_up():
    scheduler, given_up = scheduler_of([call()]), []
    for name in range(MAX_MACHINE_LOSSES):
        scheduler.update(name, machine(1), machine(1), 1)
        assert assigned(scheduler) == {name: [0]}
        given_up.append(len(scheduler.lose(name)[1]))
    assert given_up == [0] * (MAX_MACHINE_LOSSES - 1) + [1]


def test_full_gpu_is_tried_although_a_machine_without_one_is_idle():
    scheduler = scheduler_of([None], full=machine(4, fast=-100), plain=machine(4))
    assert assigned(scheduler) == {"full": [0]}


def test_gpu_client_that_lacks_memory_is_not_retried_for_a_machine_without_a_gpu():
    scheduler = scheduler_of([call(vram=500)], small=machine(1, fast=8000), plain=machine(1, 4000))
    assert assigned(scheduler) == {"small": [0]}
    assert scheduler.finish("small", 0, "memory")


def test_client_that_never_came_to_its_gpu_may_move_to_a_machine_without_one():
    scheduler = scheduler_of([None], small=machine(1, fast=8000), plain=machine(1, 4000))
    assert assigned(scheduler) == {"small": [0]}
    assert not scheduler.finish("small", 0, "memory")
    assert assigned(scheduler) == {"plain": [0]}


def test_early_failure_does_not_show_that_clients_need_no_gpu():
    (estimates := Estimates()).learn(0, "train", call(), has_failed=True)
    scheduler = scheduler_of([None] * 3, estimates, plain=machine(4), card=machine(4, fast=8000))
    assert assigned(scheduler) == {"card": [0, 1, 2]}
