"""What is measured, and how the machine is packed by it, in real runs."""

import resource

import pytest

import umbel
from tests.apps import most_at_once, profiles, run_umbel

MEET = "note(f'in{round}'); wait_until(lambda: len(notes(f'in{round}')) >= %d)"


@pytest.mark.parametrize("cores", [1, 2])
def test_busy_clients_fill_the_cores_in_the_affinity_mask_and_no_more(make_app, pin_cores, cores):
    pin_cores(cores)
    assert make_app(train="compute(0.15)").simulate(5).workers == cores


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
    app = make_app(train="time.sleep(0.1)")
    finished = run_umbel(
        *("simulate", app.path, "--clients", 40, "--client-cpus", 0.01, "--client-memory", "1MB"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
    )
    assert finished.returncode == 0, finished.stderr
    assert "failed" not in finished.stdout


def test_cores_fixed_by_hand_win_over_the_profile(make_app, pin_cores):
    pin_cores(2)
    assert make_app(train="time.sleep(0.15)").simulate(4, client_cpus=2).workers == 1


def test_memory_fixed_by_hand_wins_over_the_profile(make_app):
    result = make_app(train="time.sleep(0.15)").simulate(4, memory="1GB", client_memory="600MB")
    assert result.workers == 1


def test_longest_client_goes_first_once_it_is_known(make_app):
    app = make_app(train="note('order', client); compute(0.3 * (client == 2))")
    app.simulate(4, workers=1)
    assert app.notes("order")[0] != 2 == app.notes("order")[4]


def test_later_run_starts_from_stored_profiles(make_app):
    app = make_app(train="note('order', client); compute(0.3 * (client == 2))")
    options = {"workers": 1, "run_config": {"rounds": 1}}
    earlier = app.simulate(4, **options)
    app.simulate(4, profiles=earlier.folder, **options)
    assert app.notes("order")[0] != 2 == app.notes("order")[4]


def test_damaged_profiles_are_refused_by_line(make_app):
    app = make_app()
    earlier = app.simulate(2)
    with (earlier.folder / "profiles.jsonl").open("a") as file:
        file.write('{"client": 0, "message_type": "train"}\n')
    with pytest.raises(umbel.InputError, match=r'line 5: "wall_seconds" must be a number'):
        app.simulate(2, profiles=earlier.folder)


def test_first_client_runs_alone(make_app):
    calls = profiles(make_app().simulate(6, run_config={"rounds": 1}))
    assert most_at_once(sorted(calls, key=lambda call: call["started"])[:2]) == 1


def test_every_call_is_profiled(make_app):
    result = make_app(
        train="""
        if client == 0:
            compute(0.2)
        if client == 1:
            time.sleep(0.2)
        if client == 2:
            fill(150)
        """
    ).simulate(3, workers=1)
    calls = {(call["round"], call["client"]): call for call in profiles(result)}
    assert len(calls) == 6
    for number in (1, 2):
        busy, idle, big = (calls[number, client] for client in range(3))
        assert busy["cpu_seconds"] >= 0.2 > idle["cpu_seconds"]
        assert busy["cpu_load"] > 0.5 > idle["cpu_load"]
        assert big["peak_ram_bytes"] == pytest.approx(150e6, abs=10e6)
        assert busy["peak_ram_bytes"] < 10e6
    (summary,) = result.calls
    assert (summary.message_type, summary.calls) == ("train", 6)


def test_without_profiling_nothing_is_measured(make_app):
    result = make_app().simulate(4, profiling=False)
    assert (result.calls, profiles(result)) == ((), [])
    assert result.weights()["w"].tolist() == [3, 3, 3]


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
