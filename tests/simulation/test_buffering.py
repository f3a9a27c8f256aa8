"""Whole simulations under `--buffer`."""

import pytest

import umbel
from tests.apps import events, fleet_file
from tests.rounds.buffering.fedbuff import TRAIN, expected_weights, weights_in
from tests.servers import app_with
from tests.simulation.resumes import assert_resumes, crash, outcome, unbroken
from umbel.runs.folder import RunFolder

UNEQUAL = """
    [[device]]
    name = "phone"
    count = 12
    compute = "1s"
    compute_spread = 1.0
    latency = "50ms"
    jitter = "20ms"
    warmup = "300ms"
    uplink = "10kbit/s"
"""
# A client's state is large enough to be kept on disk, and evaluating changes it too.
REMEMBERING = """
memory = context.state.setdefault("memory", model(np.zeros(40_000)))["w"].numpy()
context.state["memory"] = model(memory + np.random.rand())
weights = np.sin(weights) + memory[0] + np.random.rand(len(weights))
"""
EVALUATE = """
@app.evaluate()
def evaluate(message, context):
    context.state["memory"] = model(np.full(40_000, np.random.rand()))
    metrics = MetricRecord({"num-examples": 1, "drawn": random.random()})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
"""
EVALUATING = """
def trip(round, arrays):
    round == 7 and crash_once("power cut")

FedAvg(0.5, 0.4).start(grid, model(np.zeros(300)), config["rounds"], evaluate_fn=trip)
"""


def weights_of(result):
    return weights_in(RunFolder(result.folder).weights_path)


def test_weights_are_those_of_fedbuff_and_faulty_calls_fill_no_buffer(make_app):
    faults = "weights *= np.nan if client == 3 else 1\nassert client != 4\n"
    app = make_app(train=TRAIN + faults)
    result = app.simulate(
        fleet=fleet_file(UNEQUAL + 'dropout = "10%"'),
        run_config={"rounds": 20, "fraction": 0.5},
        buffer=3,
    )
    assert weights_of(result) == pytest.approx(expected_weights(result.rounds), abs=1e-12)
    assert {len(finished.participants) for finished in result.rounds} == {3}
    assert max(max(finished.staleness) for finished in result.rounds) > 2
    assert {client for r in result.rounds for client in r.participants} == {*range(12)} - {3, 4}
    assert {(c, cause) for _, c, cause in app.final_failures() if cause != "dropout"} == {
        (3, "screened"),
        (4, "raised"),
    }
    assert "dropout" in {cause for *_, cause in app.final_failures()}
    assert all(r.failed == len(r.clients) - 3 for r in result.rounds)
    assert events(result.folder, "round")[-1]["staleness"] == list(result.rounds[-1].staleness)


def test_as_many_train_as_the_strategy_asks_for(make_app):
    """With calls of one second, 8 at once give 8 updates a second, and so two rounds of 4."""
    fleet = fleet_file('device = [{ name = "d", count = 40, compute = "1s" }]')
    result = make_app().simulate(
        fleet=fleet, run_config={"rounds": 6}, buffer=4, clients_per_round=8
    )
    assert [finished.simulated_seconds for finished in result.rounds] == [1, 0, 1, 0, 1, 0]


def test_call_that_is_too_stale_is_given_up_and_its_client_keeps_its_state(make_app):
    count = """
calls = context.state.setdefault("calls", MetricRecord({"count": 0}))
calls["count"] += 1
note("calls", [client, calls["count"]])
"""
    app = make_app(train=TRAIN + count)
    devices = '{ name = "slow", compute = "1h" }, { name = "quick", count = 3, compute = "1s" }'
    fleet = fleet_file(f"device = [{devices}]")
    result = app.simulate(fleet=fleet, run_config={"rounds": 6}, buffer=2, max_staleness=1)
    assert [r.round for r in result.rounds if 0 in r.late] == [2, 4, 6]
    assert max(max(finished.staleness) for finished in result.rounds) == 1
    assert [calls for client, calls in app.notes("calls") if client == 0] == [1, 1, 1]
    assert weights_of(result) == pytest.approx(expected_weights(result.rounds), abs=1e-12)


@pytest.mark.parametrize("server", ["secagg", "own loop"])
def test_server_that_waits_for_its_replies_itself_is_refused_before_it_trains(make_app, server):
    with pytest.raises(umbel.InputError, match=r"secure aggregation|loop of its own, but --buffer"):
        (app := app_with(make_app, server)).simulate(4, buffer=2)
    assert app.notes("trained") == []


def test_resume_with_calls_in_flight_and_an_extension_end_as_an_unbroken_run(make_app):
    app = make_app(train=REMEMBERING, main=EVALUATING)
    with (app.path / "client.py").open("a") as file:
        file.write(EVALUATE)
    fleet = fleet_file(f'server_time = "100ms"\n{UNEQUAL}dropout = "10%"\navailability = "90%"')
    options = {"fleet": fleet, "buffer": 2, "select": "utility", "compress": "top20%"}
    weights, rounds, *_ = unbroken(
        app, 12, workers=1, checkpoints=False, run_config={"rounds": 22}, **options
    )
    assert rounds[5].is_evaluating
    assert any(rounds[6].staleness)
    assert any(finished.evaluated_round for finished in rounds[6:19])
    crash(app, 12, run_config={"rounds": 20}, **options)
    options |= {"out": "run", "resume": True}
    assert (
        outcome(app, app.simulate(12, run_config={"rounds": 20}, **options))[1][:19] == rounds[:19]
    )
    assert "computed again" not in app.observer.notices
    assert app.simulate(12, run_config={"rounds": 22}, **options).weights_sha256 == weights


def test_legacy_server_without_a_fleet_resumes_with_calls_in_flight(make_app):
    app = app_with(make_app, "workflow", trip="round == 7 and crash_once('power cut')")
    notices = assert_resumes(app, 12, buffer=2, run_config={"rounds": 10})
    assert "computed again" not in notices


QUERY = """
@app.query()
def query(message, context):
    if message.content["config"]["writes"]:
        context.state["memory"] = model(np.full(40_000, np.random.rand()))
    return Message(RecordDict(), reply_to=message)
"""
QUERYING = """
def trip(round, arrays):
    round == 3 and crash_once("power cut")
    content = RecordDict({{"config": ConfigRecord({{"writes": {writes}}})}})
    if round:
        grid.send_and_receive([Message(content, node, "query") for node in grid.get_node_ids()])

FedAvg(1.0, 0.0).start(grid, model(), 6, evaluate_fn=trip)
"""


@pytest.mark.parametrize("writes", [False, True])
def test_resume_loses_nothing_of_a_query_to_a_client_that_is_training(make_app, writes):
    app = make_app(train=REMEMBERING, main=QUERYING.format(writes=writes))
    with (app.path / "client.py").open("a") as file:
        file.write(QUERY)
    assert ("computed again" in assert_resumes(app, 5, buffer=2)) == writes
