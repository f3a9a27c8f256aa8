"""The policies, on real runs."""

import json
from pathlib import Path

import pytest

import umbel
from tests.apps import fleet_file, run_umbel

FIG_1 = """\
,N1,N2,N3,N4
N1,-,237,256,242
N2,229,-,43,51
N3,252,40,-,37
N4,257,64,54,-
"""
HALF = {"run_config": {"fraction": 0.5, "rounds": 4}}


def story(result):
    return [(finished.aggregator, finished.clients) for finished in result.rounds]


@pytest.mark.parametrize("threshold", [None, "200ms"])
def test_fig_1_n1_picks_n2_and_n3_the_role_moves_and_n2_picks_n3_and_n4(make_app, threshold):
    app = make_app()
    result = app.simulate(fleet="four-pis", select="latency", max_latency=threshold, **HALF)
    assert story(result) == [("N1", (1, 2)), *[("N2", (2, 3))] * 3]
    assert "moves from N1 (mean latency 249 ms) to N2 (mean latency 119 ms)" in app.heard.notices
    assert "never picked 1 of the 4 clients, so their data is unused" in app.heard.notices


def test_bare_matrix_does_the_same_from_the_command_line_and_the_handover_is_charged(make_app):
    Path("fig1.csv").write_text(FIG_1)
    flags = [
        "--fleet",
        "fig1.csv",
        "--select",
        "latency",
        "--example-time",
        "0",
        "--json",
        "--run-config",
    ]
    finished = run_umbel("simulate", make_app().path, *flags, "fraction=0.5 rounds=3")
    rounds = json.loads(finished.stdout)["rounds"]
    assert [r["clients"] for r in rounds] == [[1, 2], [2, 3], [2, 3]]
    assert [r["simulated_seconds"] for r in rounds] == pytest.approx([0.252, 0.229 + 0.064, 0.064])
    assert rounds[1]["download_bytes"] > rounds[2]["download_bytes"]


def test_handover_carries_the_strategys_state_over_the_link(make_app):
    app = make_app(
        main="""
        strategy = FedAvg(fraction_evaluate=0)
        strategy.momentum = np.zeros(100_000, "u1")
        strategy.start(grid, model(), 3)
        """
    )
    fleet = """
        device = [{name = "far", count = 3, compute = 0, uplink = "100kB/s"}]
        latency = [{ms = [[0, 900, 900], [900, 0, 9], [900, 9, 0]]}]
    """
    _, moving, settled = app.simulate(fleet=fleet_file(fleet)).rounds
    assert moving.simulated_seconds - settled.simulated_seconds == pytest.approx(1.9, abs=0.01)


def test_role_can_be_pinned(make_app):
    result = make_app().simulate(fleet="four-pis", select="latency", move_above="never", **HALF)
    assert {aggregator for aggregator, _ in story(result)} == {"N1"}


def test_random_on_a_fleet_picks_as_flower_does_without_one(make_app):
    app = make_app()
    fleet = fleet_file('device = [{name = "pi", count = 8, compute = 1, latency = "1s"}]')
    assert story(app.simulate(fleet=fleet, **HALF)) == story(app.simulate(8, **HALF))


@pytest.mark.parametrize("select", ["random", "utility"])
def test_node_over_the_threshold_sits_out_until_it_recovers(make_app, select):
    fleet = """device = [
        {name = "flaky", compute = 1, latency = {"0s" = "300ms", "10s" = "0ms"}},
        {name = "steady", count = 3, compute = 1},
    ]"""
    result = make_app().simulate(
        fleet=fleet_file(fleet), select=select, max_latency=0.2, run_config="fraction=0.5 rounds=20"
    )
    took_part = [0 in finished.clients for finished in result.rounds]
    assert not any(took_part[:10])
    assert any(took_part[10:])


def test_evaluation_stays_uniform(make_app):
    app = make_app(
        client="""
        app = ClientApp()

        @app.train()
        @app.evaluate()
        def answer(message, context):
            note(message.metadata.message_type, context.node_config["partition-id"])
            content = {"arrays": model(), "metrics": MetricRecord({"num-examples": 1})}
            return Message(RecordDict(content), reply_to=message)
        """,
        main="FedAvg(0.2, 0.2).start(grid, model(), 40)",
    )
    fleet = 'device = [{name = "pi", count = 10, compute = 1, latency = 1, latency_spread = 1}]'
    app.simulate(fleet=fleet_file(fleet), select="latency")
    assert (len(set(app.notes("train"))), len(set(app.notes("evaluate")))) == (2, 10)


def test_utility_learns_worth_from_the_update_when_there_is_no_loss(make_app):
    app = make_app(train='weights = message.content["arrays"]["w"].numpy() + (client < 5)')
    result = app.simulate(10, select="utility", run_config="fraction=0.2 rounds=60")
    turns = [client < 5 for finished in result.rounds for client in finished.clients]
    assert 0.6 < sum(turns) / len(turns) < 0.95


SCORES = """
    def battery(candidate):
        assert candidate.name == f"{candidate.traits['kind']}-{candidate.client % 3}"
        return candidate.traits["kind"] == "mains" or candidate.metrics.get("battery", 1) > 0.2

    def broken(candidate):
        return -1
"""
MAINS = """device = [
    {name = "mains", count = 3, compute = 1, traits = {kind = "mains"}},
    {name = "phone", count = 3, compute = 1, traits = {kind = "phone"}},
]"""


def test_own_score_sees_traits_and_last_metrics(make_app):
    app = make_app(top=SCORES, train='metrics["battery"] = 0.1')
    options = {"fleet": fleet_file(MAINS), "select": "utility"}
    result = app.simulate(score="client:battery", run_config="fraction=0.34 rounds=20", **options)
    phones = [client for finished in result.rounds for client in finished.clients if client >= 3]
    assert sorted(phones) == [3, 4, 5]
    with pytest.raises(umbel.RunError, match="--score gave -1 for client 0"):
        app.simulate(score="client:broken", **options)
    with pytest.raises(umbel.InputError, match='client has no "missing"'):
        app.simulate(score="client:missing", **options)


def test_strategy_that_picks_by_itself_is_not_overruled_but_the_user_is_told(make_app):
    app = make_app(
        main="""
        class Picky(FedAvg):
            def configure_train(self, number, arrays, config, grid):
                return ask(grid)[-1:]

        Picky(fraction_evaluate=0).start(grid, model(), 2)
        """
    )
    assert [r.clients for r in app.simulate(4, select="utility").rounds] == [(3,), (3,)]
    assert "picks its clients by itself" in app.heard.notices


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": "utilty"}, 'did you mean "utility"'),
        ({"select": "latency"}, "--select latency needs simulated devices"),
        ({"deadline": 0}, '--deadline is "0"'),
        ({"deadline": "5s"}, "--deadline needs simulated devices"),
        ({"fleet": "phones", "max_latency": "soon"}, '--max-latency is "soon"'),
        ({"fleet": "phones", "over_select": 1.3}, '--over-select is "1.3"'),
        ({"fleet": "phones", "profiling": False}, "give --example-time"),
        ({"fleet": "phones", "unit": "us"}, '--unit is "us"'),
        ({"score": "client:battery"}, "add --select utility"),
        ({"resume": True}, "--resume needs --out"),
        ({"force": True}, "--force has no use without --resume"),
    ],
)
def test_wrong_rule_is_refused_before_anything_is_written(make_app, options, message):
    with pytest.raises(umbel.InputError, match=message):
        make_app().simulate(4, **options)
    assert not Path("umbel-runs").exists()


@pytest.mark.parametrize("evaluates", [0, 1])
def test_aggregator_that_is_cut_off_loses_the_role_and_the_dead_node_trains_no_more(
    make_app, evaluates
):
    app = make_app(
        main=f"FedAvg(1, {evaluates}).start(grid, model(), 4)",
    )
    fleet = """
        device = [{name = "a", compute = 1}, {name = "b", compute = 1}, {name = "c", compute = 1}]
        latency = [{ms = [[0, 10, 10], [10, 0, 10], [10, 10, 0]]}]
        link = [
            {at = 1.5, from = "a", to = "b", loss = 1}, {at = 1.5, from = "a", to = "c", loss = 1}
        ]
    """
    result = app.simulate(fleet=fleet_file(fleet))
    assert story(result)[-1] == ("b", (1, 2))
    assert result.simulated_seconds < 20
    assert "moves from a (cut off) to b" in app.heard.notices


@pytest.mark.parametrize("rule", [{"deadline": "auto"}, {"over_select": "50%"}, {"deadline": 5}])
def test_utility_waits_for_the_slow_in_the_end_or_else_the_user_is_warned(make_app, rule):
    fleet = """device = [
        {name = "quick", count = 10, compute = 1}, {name = "slow", count = 2, compute = 50}
    ]"""
    app = make_app()
    result = app.simulate(
        fleet=fleet_file(fleet), select="utility", run_config="fraction=0.34 rounds=20", **rule
    )
    is_fixed = rule == {"deadline": 5}
    used = {client for finished in result.rounds for client in finished.participants}
    assert len(used) == (10 if is_fixed else 12)
    assert ("2 of the 12 clients came late whenever" in app.heard.notices) == is_fixed


def test_over_selection_drops_nothing_from_a_strategy_that_sends_to_fewer(make_app):
    app = make_app(
        main="""
        class Halving(FedAvg):
            def configure_train(self, *arguments):
                return super().configure_train(*arguments)[:3]

        Halving(0.5, 0).start(grid, model(), 1)
        """
    )
    fleet = fleet_file('device = [{name = "pi", count = 12, compute = 1, compute_spread = 1}]')
    assert len(app.simulate(fleet=fleet, over_select=0.5).rounds[0].participants) == 3
