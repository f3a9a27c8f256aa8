from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from umbel.profiling.estimates import Estimates
from umbel.profiling.profile import Profile
from umbel.simulation.pool.capacity import Capacity
from umbel.simulation.pool.scheduler import QueuedCall, ResourceOffer, Scheduler
from umbel.units import MB


def call(seconds=1.0, megabytes=0, load=1.0):
    return Profile(seconds, seconds * load, load, megabytes * MB)


class Machine:
    """Plays the pool's part. Client i has the i-th profile, or is unknown where that is None."""

    def __init__(self, history, cores=2, megabytes=1000):
        self.whole = Capacity(cores, megabytes * MB)
        self.estimates = Estimates()
        self.scheduler = Scheduler(self.estimates, cores)
        self.running = {}
        for client, profile in enumerate(history):
            if profile:
                self.estimates.learn(client, "train", profile)
        for client in range(len(history)):
            self.scheduler.add(QueuedCall(client, client, "train"))

    def free(self):
        needs = [batch.need for batch in self.running.values()]
        return Capacity(
            self.whole.cores - sum(need.cores for need in needs),
            self.whole.memory_bytes - sum(need.memory_bytes for need in needs),
        )

    def start(self):
        """The first client of each batch that starts now."""
        started = []
        while batch := self.scheduler.admit(
            ResourceOffer(self.free(), self.whole, not self.running)
        ):
            started.append(batch.calls[0].client)
            self.running[started[-1]] = batch
        return started

    def end(self, client):
        calls = self.running.pop(client).calls
        for call in calls:
            self.scheduler.finish(call)
        return calls


def test_longest_clients_start_first():
    machine = Machine([call(1), call(9), call(5), call(2)])
    assert machine.start() == [1, 2]
    machine.end(2)
    assert machine.start() == [3]


def test_small_client_passes_a_large_one_that_does_not_fit():
    machine = Machine([call(9, 700), call(8, 400), call(1, 100)])
    assert machine.start() == [0, 2]
    machine.end(2)
    assert machine.start() == []
    machine.end(0)
    assert machine.start() == [1]


def test_clients_that_cannot_share_the_machine_start_before_longer_small_ones():
    assert Machine([call(5), call(5), call(1, 600), call(1, 600)]).start() == [2, 0]


def test_clients_that_wait_share_a_core():
    assert len(Machine([call(load=0.1)] * 20, cores=1).start()) == 8


def test_client_that_waits_keeps_no_core_from_one_that_computes():
    assert Machine([call(9, load=0), call(), call(), call()]).start() == [0, 1, 2]


def test_idle_machine_takes_a_client_that_seems_too_large():
    assert Machine([call(megabytes=5000), call()]).start() == [0]


def test_unknown_clients_start_one_at_first_and_then_more():
    machine = Machine([None] * 20, cores=8)
    assert machine.start() == [0]
    machine.estimates.learn(0, "train", call())
    machine.end(0)
    assert machine.start() == [1, 2]


def test_client_that_ran_out_of_memory_waits_for_an_empty_machine_and_keeps_it():
    machine = Machine([call(3), call(2)])
    machine.start()
    machine.scheduler.retry(replace(machine.running.pop(0).calls[0], alone=True))
    assert machine.start() == []
    machine.end(1)
    machine.scheduler.add(QueuedCall(2, 1, "train"))
    assert machine.start() == [0]
    machine.end(0)
    assert machine.start() == [1]


def test_second_message_for_a_client_waits_for_its_first():
    machine = Machine([call()])
    machine.scheduler.add(QueuedCall(7, 0, "train"))
    assert machine.start() == [0]
    assert [call.number for call in machine.end(0)] == [0]
    assert machine.start() == [0]
    assert [call.number for call in machine.end(0)] == [7]


def test_stream_of_later_messages_cannot_starve_a_large_client():
    machine = Machine([call(9, 600), call(1, 600)])
    machine.estimates.learn(2, "train", call(5))
    machine.scheduler.add(QueuedCall(2, 2, "train", wave=1))
    assert machine.start() == [0]


def test_short_calls_go_in_batches_that_shrink_toward_the_end():
    machine, sizes = Machine([call(0.004)] * 100, cores=1), []
    while started := machine.start():
        sizes.append(len(machine.end(*started)))
    assert (sizes[0], sizes[-1], sum(sizes)) == (12, 1, 100)
    assert sizes == sorted(sizes, reverse=True)


calls = st.builds(call, st.floats(0.001, 10), st.integers(0, 1500), st.floats(0, 3))


@given(st.lists(st.none() | calls, max_size=40), st.randoms(use_true_random=False))
def test_every_job_runs_once_and_company_never_overfills_the_machine(history, random):
    machine, ended = Machine(history), []
    while machine.start() or machine.running:
        if len(machine.running) > 1:
            assert machine.free().cores > -0.5
            assert machine.free().memory_bytes >= 0
        ended += machine.end(random.choice(list(machine.running)))
    assert sorted(call.client for call in ended) == list(range(len(history)))


def test_group_joins_known_and_new_clients_but_keeps_to_half_their_timeout():
    estimates = Estimates()
    estimates.group_sizes["train"] = 64
    for client in range(4):
        estimates.learn(client, "train", Profile(1, 1, 1, MB))
    scheduler, room = Scheduler(estimates, 1), Capacity(1, 1000 * MB)
    for client in range(9):
        scheduler.add(QueuedCall(client, client, "train", limit_seconds=14))
    batch = scheduler.admit(ResourceOffer(room, room, is_idle=True))
    assert batch.is_group
    assert [call.client for call in batch.calls] == list(range(7))
