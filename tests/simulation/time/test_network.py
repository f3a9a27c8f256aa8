"""Simulated time, on fleets whose every figure can be worked out by hand."""

import json
import shutil
from pathlib import Path

import pytest

import umbel
from tests.apps import fleet_file

# Client i takes 1, 2, 3 or 100 seconds.
FOUR = """device = [
    {name = "a", compute = 1}, {name = "b", compute = 2},
    {name = "c", compute = 3}, {name = "slow", compute = 100},
]"""
COUNTING = """
    calls = context.state.setdefault("calls", MetricRecord({"count": 0}))
    calls["count"] += 1
    note("calls", [client, calls["count"]])
"""
EVALUATING = """
    app = ClientApp()

    @app.train()
    @app.evaluate()
    def answer(message, context):
        content = RecordDict({"metrics": MetricRecord({"num-examples": 10})})
        if message.metadata.message_type == "train":
            content["arrays"] = message.content["arrays"]
        return Message(content, reply_to=message)
"""


def seconds(result):
    return [finished.simulated_seconds for finished in result.rounds]


def test_client_is_charged_its_round_trip_download_computing_and_upload(make_app):
    app = make_app(
        train='weights = np.zeros(5000); metrics["num-examples"] = 3600',
        main="FedAvg(1, 0, 1, 0, 1).start(grid, model(np.zeros(1000)), 1, timeout=1e6)",
    )
    fleet = """[[device]]
        name = "pi"
        compute = "24s"
        downlink = "8kbit/s"
        uplink = "2kB/s"
        latency = "300ms"
    """
    (finished,) = app.simulate(fleet=fleet_file(fleet)).rounds
    down, up = finished.download_bytes, finished.upload_bytes
    assert (down, up) == pytest.approx((8000, 40_000), abs=250)
    assert finished.simulated_seconds == pytest.approx(0.3 + down / 1000 + 86_400 + up / 2000)


def test_without_a_fleet_there_are_bytes_and_participants_but_no_time(make_app):
    result = make_app().simulate(3)
    assert (result.simulated_seconds, seconds(result)) == (None, [None, None])
    assert all(r.participants == (0, 1, 2) and r.upload_bytes > 3 * 24 for r in result.rounds)


def test_overhead_is_charged_for_each_call_and_warm_up_for_the_first_training(make_app):
    app = make_app(main="FedAvg(1, 1, 1, 1, 1).start(grid, model(), 3)", client=EVALUATING)
    device = 'name = "a", compute = 3, overhead = "1min", warmup = 1000'
    result = app.simulate(fleet=fleet_file(f"device = [{{{device}}}]"))
    assert seconds(result) == [1000 + 120 + 30 + 10, 160, 160]
    result = app.simulate(fleet=fleet_file(f'device = [{{{device}, evaluate = "0.5s"}}]'))
    assert seconds(result) == [1000 + 120 + 30 + 5, 155, 155]


def test_resumed_run_does_not_warm_up_again(make_app):
    app = make_app(
        main="""
        def stop_once(number, arrays):
            if number == 2 and not notes("stopped"):
                note("stopped")
                raise ValueError
        FedAvg(1, 0, 1, 0, 1).start(grid, model(), 3, evaluate_fn=stop_once)
        """
    )
    rest = 'server_warmup = 1000\ndevice = [{name = "a", compute = 1, warmup = 100}]'
    fleet = fleet_file(f"commit_time = 10\n{rest}")
    with pytest.raises(umbel.RunError):
        app.simulate(fleet=fleet, out="run")
    assert seconds(app.simulate(fleet=fleet, out="run", resume=True)) == [1111, 11, 11]
    fleet_file(f"commit_time = 20\n{rest}")
    with pytest.raises(umbel.InputError, match=r"commit_seconds was 10.* and is now 20"):
        app.simulate(fleet=fleet, out="run", resume=True)


@pytest.mark.parametrize(
    "own_loop", [{}, {"main": 'for r in "12": grid.send_and_receive(ask(grid, group_id=r))'}]
)
def test_each_round_is_charged_the_servers_time_and_its_commit(make_app, own_loop):
    fleet = fleet_file(f'server_time = "2s"\ncommit_time = "500ms"\n{FOUR}')
    assert seconds(make_app(**own_loop).simulate(fleet=fleet)) == [102.5, 102.5]


def test_aggregators_own_message_takes_no_share_of_its_link(make_app):
    fleet = """
        device = [{name = "hub", compute = 0, uplink = "1kB/s"}, {name = "pi", compute = 0}]
        latency = [{ms = [[0, 0.001], [0.001, 0]]}]
    """
    finished = make_app().simulate(fleet=fleet_file(fleet)).rounds[0]
    assert finished.simulated_seconds == pytest.approx(finished.download_bytes / 2000, rel=0.01)


def test_clients_share_the_servers_link(make_app):
    fleet = 'server_uplink = "1kB/s"\ndevice = [{name = "pi", count = 5, compute = 0}]'
    finished = make_app().simulate(fleet=fleet_file(fleet)).rounds[0]
    assert finished.simulated_seconds == pytest.approx(finished.download_bytes / 1000)


def test_late_update_never_counts_and_its_client_keeps_its_old_state(make_app):
    app = make_app(train=COUNTING)
    result = app.simulate(fleet=fleet_file(FOUR), deadline="10s")
    assert seconds(result) == [10, 10]
    assert [(r.participants, r.late, r.failed) for r in result.rounds] == [((0, 1, 2), (3,), 1)] * 2
    assert result.weights()["w"][0] == pytest.approx(2)
    assert sorted(app.notes("calls"))[-4:] == [[2, 1], [2, 2], [3, 1], [3, 1]]


def test_apps_own_timeout_holds_in_simulated_time(make_app):
    result = make_app().simulate(fleet=fleet_file(FOUR), run_config={"timeout": 50})
    assert (seconds(result), result.rounds[0].late) == ([50, 50], (3,))


def test_auto_deadline_comes_from_the_rounds_before(make_app):
    result = make_app().simulate(fleet=fleet_file(FOUR), deadline="auto", run_config="rounds=8")
    assert seconds(result) == [100] + [5] * 7


def test_deadline_that_nobody_meets_fails_the_run_and_says_why(make_app):
    with pytest.raises(umbel.RunError, match=r"every client failed.*8 came after --deadline"):
        make_app().simulate(fleet=fleet_file(FOUR), deadline="0.5s")


@pytest.mark.parametrize("spread", [0, 1])
def test_over_selection_asks_more_and_keeps_as_many_as_the_strategy_wanted(make_app, spread):
    fleet = f'device = [{{name = "pi", count = 20, compute = 1, compute_spread = {spread}}}]'
    options = {"fleet": fleet_file(fleet), "run_config": "fraction=0.5 rounds=6"}
    app = make_app()
    result = app.simulate(over_select="30%", **options)
    assert {(len(r.clients), len(r.participants), len(r.late)) for r in result.rounds} == {
        (13, 10, 3)
    }
    assert len({client for r in result.rounds for client in r.participants}) > 13
    assert not spread or result.simulated_seconds < app.simulate(**options).simulated_seconds


def test_offline_nodes_are_hidden_and_dropouts_give_no_update(make_app):
    fleet = """
        availability_period = "1s"
        device = [{name = "phone", count = 40, compute = 1, availability = 0.5, dropout = 0.25}]
    """
    app = make_app()
    result = app.simulate(fleet=fleet_file(fleet), run_config="rounds=20")
    asked = sum(len(finished.clients) for finished in result.rounds)
    assert asked == pytest.approx(400, abs=50)
    assert sum(finished.failed for finished in result.rounds) / asked == pytest.approx(
        0.25, abs=0.07
    )
    assert {cause for *_, cause in app.final_failures()} == {"dropout"}
    for finished in result.rounds:
        mean = sum(finished.participants) / len(finished.participants)
        assert finished.metrics["train"]["client"] == pytest.approx(mean)


def test_strategy_waits_in_simulated_time_until_enough_nodes_are_online(make_app):
    app = make_app(main="FedAvg(1, 0, min_train_nodes=4).start(grid, model(), 3)")
    fleet = 'availability_period = "1h"\n[[device]]\nname = "a"\ncount = 4\ncompute = 1\n'
    result = app.simulate(fleet=fleet_file(f"{fleet}availability = 0.4"))
    assert result.simulated_seconds % 3600 == 3 < result.simulated_seconds
    with pytest.raises(umbel.RunError, match="waits for 4 nodes, but no more than 0"):
        app.simulate(fleet=fleet_file(f"{fleet}availability = 0"))


def test_times_and_weights_do_not_depend_on_the_workers(make_app):
    app = make_app(train='metrics["num-examples"] = 1 + client; compute(random.random() / 200)')
    options = {"fleet": "phones", "select": "utility", "deadline": "auto", "example_time": "5ms"}
    one, many = (
        app.simulate(20, workers=workers, run_config="fraction=0.4 rounds=6", **options)
        for workers in (1, 3)
    )
    assert (one.weights_sha256, seconds(one)) == (many.weights_sha256, seconds(many))


def test_calibration_is_measured_once_kept_and_can_be_given_again(make_app):
    app = make_app(train='metrics["num-examples"] = 10; compute(0.05)')
    options = {"fleet": fleet_file('device = [{name = "pi", count = 3, speed = 0.1}]')}
    result = app.simulate(out="run", **options)
    example = json.loads(Path("run/calibration.json").read_text())["example_seconds"]
    assert example >= 0.005  # the client uses that much CPU time, however busy the machine is
    assert seconds(result) == pytest.approx([100 * example] * 2)
    given = app.observer.notices.split()[-1]
    assert seconds(app.simulate(example_time=given, **options)) == seconds(result)
    shutil.rmtree("run/checkpoints")
    assert seconds(app.simulate(out="run", resume=True, **options)) == seconds(result)
    assert "--example-time" not in app.observer.notices


@pytest.mark.parametrize(
    "sending",
    [
        "grid.send_and_receive(messages)",
        "ids = [grid.push_messages([m])[0] for m in messages]; got = []; "
        "wait_until(lambda: got.extend(grid.pull_messages(ids)) or len(got) == 4)",
    ],
)
def test_loop_of_the_apps_own_is_timed_too(make_app, sending):
    app = make_app(main=f'for r in "12":\n  messages = ask(grid, group_id=r)\n  {sending}')
    assert seconds(app.simulate(fleet=fleet_file(FOUR))) == [100, 100]


@pytest.mark.parametrize("options", [{"select": "utility"}, {"deadline": 5}])
def test_loop_of_the_apps_own_is_told_what_it_cannot_have(make_app, options):
    app = make_app(train='note("trained")', main="grid.send_and_receive(ask(grid))")
    with pytest.raises(umbel.InputError, match=f"loop of its own.* --{next(iter(options))}"):
        app.simulate(fleet=fleet_file(FOUR), **options)
    assert not app.notes("trained")


def test_timeout_of_the_apps_own_loop_holds_in_simulated_time(make_app):
    app = make_app(main='note("replies", len(grid.send_and_receive(ask(grid), timeout=10)))')
    (finished,) = app.simulate(fleet=fleet_file(FOUR)).rounds
    assert (finished.simulated_seconds, finished.late, app.notes("replies")) == (10, (3,), [3])


def test_examples_are_counted_by_the_key_that_the_strategy_weighs_by(make_app):
    app = make_app(
        train='metrics = MetricRecord({"n": 7})',
        main='FedAvg(1, 0, weighted_by_key="n").start(grid, model(), 1)',
    )
    assert seconds(app.simulate(3, fleet=fleet_file(FOUR))) == [21]
