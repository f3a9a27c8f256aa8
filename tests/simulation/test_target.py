"""`--target` in a simulation."""

import json

import pytest

import umbel
from tests.apps import fleet_file, run_umbel
from tests.servers import app_with
from tests.simulation.resumes import assert_resumes

# With three clients, each round adds 1 to the weights, which the server reports as "level".
START = """
    def evaluate(round, arrays):
        level = float(arrays["w"].numpy()[0])
        return MetricRecord({"level": level}) if round %% %d == 0 else None

    def train(arrays, rounds):
        return FedAvg(1, 0).start(grid, arrays, rounds, evaluate_fn=evaluate)

    %s
"""
ONCE = "note('results', list(train(model(), 9).evaluate_metrics_serverapp))"
RESUMABLE = """
    import umbel

    for number in umbel.resumable(context, 9):
        grid.send_and_receive(ask(grid))
        context.state["arrays"] = model(np.full(3, number))
        context.state["metrics"] = MetricRecord({"level": number})
    crash_once("crash")
    note("afterwards", number)
"""


def test_start_returns_as_usual_at_the_round_that_meets_it(make_app):
    app = make_app(main=START % (1, ONCE))
    fleet = fleet_file('[[device]]\nname = "d"\ncount = 3\ncompute = "1s"')
    result = app.simulate(fleet=fleet, target="level>=3")
    assert (len(result.rounds), result.weights()["w"][0]) == (3, 3)
    assert app.notes("results") == [[0, 1, 2, 3]]
    assert result.reached == umbel.Reached(
        round=3,
        simulated_seconds=result.simulated_seconds,
        download_bytes=sum(r.download_bytes for r in result.rounds),
        upload_bytes=sum(r.upload_bytes for r in result.rounds),
        metric="server.level",
        value=3,
    )
    assert "--target goes by server.level" in app.observer.notices


@pytest.mark.parametrize("server", ["legacy", "subclass", "workflow"])
def test_legacy_server_stops_with_the_weights_of_a_run_of_that_length(make_app, server):
    app = app_with(make_app, server)
    short = app.simulate(4, run_config="rounds=2")
    loss = short.rounds[-1].metrics["evaluate"]["loss"]
    result = app.simulate(4, run_config="rounds=9", target=f"loss>={loss!r}")
    assert (result.reached.round, result.weights_sha256) == (2, short.weights_sha256)


def test_resumable_loop_ends_and_a_resume_does_not_train_on(make_app):
    app = make_app(main=RESUMABLE)
    assert_resumes(app, 3, target="level>=4")
    assert app.notes("afterwards") == [4]
    assert app.simulate(3, out="run", resume=True, force=True, target="level>=4").reached.round == 4
    assert app.notes("afterwards") == [4, 4]


def test_later_calls_of_start_hand_the_weights_on_and_do_not_replace_the_runs(make_app):
    main = """arrays = model()
    for _ in range(5):
        arrays = train(arrays, 2).arrays
    note("afterwards", arrays["w"].numpy()[0])
    train(model(), 2)
    crash_once("crash")"""
    app = make_app(main=START % (1, main))
    assert "further loops run no rounds" in assert_resumes(app, 3, target="level>=3")
    result = app.simulate(3, out="run", resume=True, target="level>=3")
    assert (result.reached.round, result.weights()["w"][0], app.notes("afterwards")[-1]) == (3,) * 3


def test_any_other_own_loop_is_refused_before_it_trains(make_app):
    app = app_with(make_app, "own loop")
    with pytest.raises(umbel.InputError, match=r"--target cannot end.*umbel\.resumable"):
        app.simulate(3, target="loss<=1")
    assert app.notes("trained") == []


def test_misspelt_metric_stops_the_run_after_a_round_and_it_can_go_on(make_app):
    app = make_app(main=START % (1, ONCE), train="note('trained', round)")
    with pytest.raises(umbel.InputError, match=r'no number "levl".*did you mean "level"'):
        app.simulate(3, out="run", target="levl>=3")
    assert set(app.notes("trained")) == {1}
    assert app.simulate(3, out="run", resume=True, target="level>=3").reached.round == 3


def test_metric_of_some_rounds_only_is_waited_for_with_a_warning(make_app):
    app = make_app(main=(START % (4, ONCE)).replace("if round %", "if round and round %"))
    assert app.simulate(3, target="level>=3").reached.round == 4
    assert 'so far, the app reports no number "level"' in app.observer.notices


def test_metric_that_never_comes_is_an_error_and_the_run_is_kept(make_app):
    app = make_app(main=START % (1, ONCE))
    with pytest.raises(umbel.InputError, match='no number "f1"'):
        app.simulate(3, out="run", target="f1>=3")
    assert app.simulate(3, out="run", resume=True).weights()["w"][0] == 9


def test_command_gives_the_round_or_says_that_there_was_none(make_app):
    arguments = "simulate", make_app(main=START % (1, ONCE)).path, "--clients", 3, "--target"
    reached = json.loads(run_umbel(*arguments, "level>=2", "--json").stdout)["reached"]
    assert (reached["round"], reached["simulated_seconds"]) == (2, None)
    assert "Target         not met" in run_umbel(*arguments, "level>=99").stdout
