"""Resuming, selection and deadlines work however the server is written."""

import random

import pytest
from flwr.server import strategy as legacy_strategies

import umbel
from tests.apps import events, fleet_file
from tests.servers import app_with
from tests.simulation.resumes import assert_resumes, crash, outcome, unbroken

UNRELIABLE = """
    [[device]]
    name = "phone"
    count = 8
    compute = "20s"
    compute_spread = 1
    jitter = "30ms"
    latency = "80ms"
    availability = 0.7
    dropout = 0.1
"""
ONE_SLOW = """
    device = [
        {name = "near", count = 4, compute = 1, latency = "1ms"},
        {name = "far", compute = 100, latency = "900ms"},
    ]
"""
# The server is killed at these lines of Umbel's or the app's code, counted from a trip.
KILL_AT_A_LINE = """plans = notes("plans")[0]; done = len(notes("kills"))
    if done < len(plans) and round == plans[done][0] and not (NOTES / "unbroken").exists():
        lines = iter(range(plans[done][1]))
        def count(*_):
            if next(lines, None) is None:
                note("kills")
                os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(count)"""


@pytest.mark.parametrize("server", ["start", "legacy", "subclass", "workflow", "resumable"])
def test_server_that_is_killed_at_random_points_ends_as_an_unbroken_one(make_app, server):
    chance = random.Random(server)
    plans = [(number, chance.randrange(20_000)) for number in (1, 4, 7, 10)]
    app = app_with(make_app, server, trip=KILL_AT_A_LINE)
    options = {"fleet": fleet_file(UNRELIABLE), "run_config": "rounds=16"}
    app.note("plans", plans)
    expected = unbroken(app, 8, **options)
    app.note("plans", plans)
    notices = ""
    for _ in plans:
        crash(app, 8, resume=True, **options)
        notices += app.observer.notices
    assert outcome(app, app.simulate(8, out="run", resume=True, **options)) == expected
    assert [event["round"] for event in events("run", "round")] == list(range(1, 17))
    notices += app.observer.notices
    assert notices.count("resuming after") >= 3
    assert "computed again" not in notices
    assert "unchecked" not in notices


def test_custom_loop_without_checkpoints_is_computed_again(make_app):
    app = app_with(make_app, "own loop", trip="round == 2 and crash_once('crash')")
    assert "checkpoints only with umbel.resumable" in assert_resumes(app, 4)


def test_secure_aggregation_goes_on_from_its_checkpoint(make_app):
    app = app_with(make_app, "secagg", trip="round == 4 and crash_once('crash')", least=3)
    crash(app, 3, run_config="rounds=4")
    assert len(app.simulate(3, out="run", resume=True, run_config="rounds=4").rounds) == 4
    assert "computed again" not in app.observer.notices
    assert min(number for _, number, _ in app.notes("trained")[12:]) == 3


@pytest.mark.parametrize("server", ["legacy", "subclass", "workflow", "secagg"])
def test_legacy_server_has_selection_and_deadlines(make_app, server):
    fleet = fleet_file(ONE_SLOW)
    selected = app_with(make_app, server, least=3).simulate(fleet=fleet, select="latency")
    assert [4 in r.clients for r in selected.rounds] == [False, False]
    result = app_with(make_app, server, share=1).simulate(fleet=fleet, deadline=10)
    assert [(r.participants, r.late) for r in result.rounds] == [((0, 1, 2, 3), (4,))] * 2
    assert result.weights_sha256


def test_secure_aggregation_survives_the_fleets_dropouts(make_app):
    fleet = fleet_file('device = [{name = "a", count = 8, compute = 7, dropout = 0.2}]')
    app = app_with(make_app, "secagg", trip="note('aggregated')", share=1)
    result = app.simulate(fleet=fleet, run_config="rounds=3")
    assert len(app.notes("aggregated")) == 3
    assert result.simulated_seconds == pytest.approx(3 * (7 + 7 / 3))
    assert sum(finished.failed for finished in result.rounds) > 0


def test_secure_aggregation_refuses_the_cutoffs_that_it_cannot_have(make_app):
    with pytest.raises(umbel.InputError, match=r"SecAgg\+.*--over-select cannot apply"):
        app_with(make_app, "secagg").simulate(fleet=fleet_file(ONE_SLOW), over_select="30%")


def test_legacy_app_can_be_planned(make_app):
    app, fleet = app_with(make_app, "legacy"), fleet_file(ONE_SLOW)
    plan = umbel.plan_app(app.path, fleet, "loss>=0.01", max_devices=2, repeats=2)
    assert [cohort.devices for cohort in plan.curve] == [1, 2]


EVERY_LEGACY_STRATEGY = """
    from flwr.common import Parameters, ndarrays_to_parameters
    from flwr.server import Server, ServerConfig, SimpleClientManager, strategy as s
    from flwr.server.compat import start_grid

    arguments = {
        "FedAvgM": {"server_momentum": 0.9},
        "FedProx": {"proximal_mu": 0.1},
        "Bulyan": {"num_malicious_clients": 1, "to_keep": 0},
        "DPFedAvgFixed": {"num_sampled_clients": 7, "clip_norm": 1},
        "DPFedAvgAdaptive": {"num_sampled_clients": 7, "clip_count_stddev": 1},
    }
    for name in notes("strategies")[0]:
        def evaluate(number, *_):
            number == 3 and crash_once(name)
            return 1 + random.random(), {}

        first = ndarrays_to_parameters([np.ones(3)])
        usual = {"fraction_fit": 0.5, "initial_parameters": first, "evaluate_fn": evaluate}
        if "Privacy" in name:
            options = {"clipping_norm": 1} if "Fixed" in name else {"clipped_count_stddev": 1}
            strategy = getattr(s, name)(s.FedYogi(**usual), 0.5, num_sampled_clients=7, **options)
        elif "DP" in name:
            strategy = getattr(s, name)(s.FedAvg(**usual), **arguments[name])
        else:
            if "Xgb" in name or "Android" in name:
                tensors = [np.ones(3, "f4").tobytes()] if "Android" in name else []
                usual["initial_parameters"] = Parameters(tensors, "")
            strategy = getattr(s, name)(**usual, **arguments.get(name, {}))
            strategy.evaluate = lambda number, parameters: evaluate(number)
        strategy.on_fit_config_fn = lambda _: {"strategy": name}
        server = Server(client_manager=SimpleClientManager(), strategy=strategy)
        history = start_grid(grid=grid, server=server, config=ServerConfig(4))
        assert server.parameters != usual["initial_parameters"], name
        note("results", [name, str(history), repr(server.parameters.tensors)])
"""
ANY_LEGACY_CLIENT = """
    from flwr.client import Client
    from flwr.common import *

    class Any(Client):
        def __init__(self, context):
            self.calls = context.state.setdefault("calls", MetricRecord({"count": 0}))

        def fit(self, ins):
            self.calls["count"] += 1
            name, change = ins.config.get("strategy", ""), np.random.rand(3) / self.calls["count"]
            if "Xgb" in name:
                trees = {
                    "gbtree_model_param": {"num_trees": "1", "num_parallel_tree": "1"},
                    "iteration_indptr": [0, 1],
                    "tree_info": [0],
                    "trees": [{"leaf": change[0]}],
                }
                text = json.dumps({"learner": {"gradient_booster": {"model": trees}}})
                parameters = Parameters([text.encode()], "")
            elif "Android" in name:
                weights = np.frombuffer(ins.parameters.tensors[0], "f4") + change.astype("f4")
                parameters = Parameters([weights.tobytes()], "")
            else:
                weights = parameters_to_ndarrays(ins.parameters)[0] + change
                parameters = ndarrays_to_parameters([weights])
            bit = bool(self.calls["count"] % 2)
            metrics = {"norm_bit": bit, "dpfedavg_norm_bit": bit}
            return FitRes(Status(Code.OK, ""), parameters, 1, metrics)

        def evaluate(self, ins):
            return EvaluateRes(Status(Code.OK, ""), random.random(), 1, {})

    app = ClientApp(lambda context: Any(context))
"""


def test_every_built_in_legacy_strategy_resumes_to_the_same_result(make_app):
    # FedXgbNnAvg hands its clients objects that no message can carry, under Flower too.
    names = [n for n in legacy_strategies.__all__ if n not in ("Strategy", "FedXgbNnAvg")]
    app, same = (make_app(client=ANY_LEGACY_CLIENT, main=EVERY_LEGACY_STRATEGY) for _ in range(2))
    for each in (app, same):
        each.note("strategies", names)
    (same.path / "notes" / "unbroken").touch()
    expected = outcome(same, same.simulate(14))
    for _ in names:
        crash(app, 14, resume=True)
        assert "again" not in app.observer.notices
        assert "unchecked" not in app.observer.notices
    assert outcome(app, app.simulate(14, out="run", resume=True)) == expected
    assert app.notes("results")[-len(names) :] == same.notes("results")
    assert len(names) == 22
