"""The policies that select clients, on whole runs."""

from pathlib import Path

import pytest

import umbel
from tests.apps import fleet_file

HALF = {"run_config": {"fraction": 0.5, "rounds": 4}}


def test_random_on_a_fleet_picks_as_flower_does_without_one(make_app):
    app = make_app()
    fleet = fleet_file('device = [{name = "pi", count = 8, compute = 1, latency = "1s"}]')
    on_fleet, plain = app.simulate(fleet=fleet, **HALF), app.simulate(8, **HALF)
    assert [(r.aggregator, r.clients) for r in on_fleet.rounds] == [
        (r.aggregator, r.clients) for r in plain.rounds
    ]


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
    assert "picks its clients by itself" in app.observer.notices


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
    assert ("2 of the 12 clients came late whenever" in app.observer.notices) == is_fixed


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


def test_biased_selection_under_qfedavg_is_warned_of(make_app):
    app = make_app(
        train='metrics["train_loss"] = 1.0',
        main="""
        from flwr.serverapp.strategy import QFedAvg

        QFedAvg(0.1, fraction_train=0.5, fraction_evaluate=0).start(grid, model(), 1)
        """,
    )
    app.simulate(fleet="four-pis", select="latency")
    assert "QFedAvg is meant to be fair" in app.observer.notices
