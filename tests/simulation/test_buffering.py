"""Whole simulations under `--buffer`."""

import pytest

from tests.apps import events, fleet_file
from tests.rounds.buffering.fedbuff import TRAIN, expected_weights, weights_in
from tests.servers import app_with
from tests.simulation.resumes import crash, outcome, unbroken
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


@pytest.mark.parametrize(
    ("server", "options"),
    [
        ("start", {"select": "utility", "max_staleness": 3}),
        ("legacy", {}),
        ("workflow", {"fleet": None}),
    ],
)
def test_resume_with_calls_in_flight_ends_as_an_unbroken_run_with_other_workers(
    make_app, server, options
):
    app = app_with(make_app, server, trip="round == 7 and crash_once('power cut')")
    fleet = fleet_file(f'server_time = "100ms"\n{UNEQUAL}dropout = "10%"\navailability = "90%"')
    options = {"fleet": fleet, "buffer": 2, "run_config": {"rounds": 12}} | options
    expected = unbroken(app, 12, workers=1, checkpoints=False, **options)
    assert any(max(finished.staleness) > 1 for finished in expected[1][6:8])
    crash(app, 12, **options)
    assert outcome(app, app.simulate(12, out="run", resume=True, **options)) == expected
    assert "computed again" not in app.observer.notices
