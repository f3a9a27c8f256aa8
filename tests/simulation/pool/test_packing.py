"""How many clients run at once, given the cores, the flags and what the clients do."""

import resource

import pytest

from tests.apps import max_concurrent, profiles, run_umbel

MEET = "meet(f'round{round}', %d)"
# Where a test expects no second worker, a slow machine only gives the pool more time to err.
WAITS = "time.sleep(0.15)"


@pytest.mark.parametrize("cores", [1, 2])
def test_busy_clients_fill_the_cores_in_the_affinity_mask_and_no_more(make_app, pin_cores, cores):
    pin_cores(cores)
    app = make_app(train=f"round == 2 and meet('busy', {cores}, compute_until); compute(0.15)")
    assert app.simulate(cores + 2).workers == cores


def test_clients_that_wait_are_packed_above_the_core_count(make_app, pin_cores):
    pin_cores(1)
    result = make_app(train=MEET % 6).simulate(6)
    assert [r.failed for r in result.rounds] == [0, 0]
    assert result.workers == 6


def test_workers_flag_caps_even_clients_that_wait(make_app):
    result = make_app(train=MEET % 3).simulate(9, workers=3)
    assert result.workers == 3


def test_many_workers_do_not_run_out_of_file_descriptors(make_app):
    app = make_app(train=MEET % 24)
    finished = run_umbel(
        *("simulate", app.path, "--clients", 24, "--client-cpus", 0.01, "--client-memory", "1MB"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024)),
    )
    assert "on 24 workers" in finished.stdout, finished.stderr


def test_hard_limit_on_file_descriptors_caps_the_workers(make_app):
    app = make_app(train=MEET % 6)
    finished = run_umbel(
        *("simulate", app.path, "--clients", 40, "--client-cpus", 0.01, "--client-memory", "1MB"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
    )
    assert finished.returncode == 0, finished.stderr
    assert "failed" not in finished.stdout
    assert "on 6 workers" in finished.stdout


def test_cores_fixed_by_hand_win_over_the_profile(make_app, pin_cores):
    pin_cores(2)
    assert make_app(train=WAITS).simulate(4, client_cpus=2).workers == 1


def test_memory_fixed_by_hand_wins_over_the_profile(make_app):
    result = make_app(train=WAITS).simulate(4, memory="1GB", client_memory="600MB")
    assert result.workers == 1


def test_first_client_runs_alone(make_app):
    calls = profiles(make_app().simulate(6, run_config={"rounds": 1}))
    assert max_concurrent(sorted(calls, key=lambda call: call["started"])[:2]) == 1


@pytest.mark.parametrize(("options", "threads"), [({}, 1), ({"threads": 2}, 2)])
def test_client_gets_one_thread_unless_the_user_asks(
    make_app, monkeypatch, pin_cores, options, threads
):
    pin_cores(2)
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    app = make_app(
        top="import threadpoolctl, torch",
        train="""
        note("threads", torch.get_num_threads())
        for pool in threadpoolctl.threadpool_info():
            note("threads", pool["num_threads"])
        """,
    )
    app.simulate(2, **options)
    assert set(app.notes("threads")) == {threads}


def test_idle_clients_are_never_called(make_app):
    app = make_app(train="note('called', client)")
    result = app.simulate(100_000, run_config={"fraction": 0.0001})
    assert sorted(app.notes("called")) == sorted(c for r in result.rounds for c in r.clients)
    assert len(app.notes("called")) == 20
