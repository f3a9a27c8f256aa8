"""The rounds of a custom loop have metrics."""

import pytest

from tests.apps import events

WEIGHED = 'metrics["num-examples"] = client + 1'


def test_metrics_are_the_weighted_means_of_the_replies(make_app):
    result = make_app(train=WEIGHED, main="grid.send_and_receive(ask(grid))").simulate(3)
    assert result.rounds[0].metrics == {"train": {"client": (0 + 2 + 6) / 6}}


def test_metrics_in_the_servers_state_are_reported_once_each(make_app):
    main = """
    for number in range(1, 5):
        grid.send_and_receive(ask(grid))
        if number != 3:
            context.state["metrics"] = MetricRecord({"accuracy": min(number, 2) / 10})
    """
    rounds = make_app(main=main).simulate(2).rounds
    assert [r.metrics.get("server", {}).get("accuracy") for r in rounds] == [0.1, 0.2, None, 0.2]
    assert not any("train" in r.metrics for r in rounds)


def test_strategy_with_a_start_of_its_own_reports_what_it_aggregates(make_app):
    main = """
    from flwr.serverapp.strategy import Result

    class OwnStart(FedAvg):
        def start(self, grid, arrays, evaluate_fn):
            evaluate_fn(0, arrays)
            for number in (1, 2):
                messages = self.configure_train(number, arrays, ConfigRecord(), grid)
                arrays, _ = self.aggregate_train(number, grid.send_and_receive(messages))
                evaluate_fn(number, arrays)
            return Result(arrays)

    class Counting(OwnStart):
        def aggregate_train(self, number, replies):
            return super().aggregate_train(number, replies)[0], MetricRecord({"n": len(replies)})

    Counting().start(grid, model(), evaluate_fn=lambda n, _: MetricRecord({"loss": 1 / (n + 1)}))
    """
    assert [r.metrics for r in make_app(main=main).simulate(3).rounds] == [
        {"train": {"n": 3}, "server": {"loss": 1 / (number + 1)}} for number in (1, 2)
    ]


@pytest.mark.parametrize(
    "main",
    [
        """
        score = lambda round, arrays: MetricRecord({"loss": 5.0 - round})
        FedAvg(1.0, 0.0).start(grid, model(), 2, evaluate_fn=score)
        """,
        """
        from flwr.server import LegacyContext, ServerConfig, strategy, workflow
        from flwr.common import ndarrays_to_parameters
        legacy = strategy.FedAvg(
            fraction_fit=0, min_fit_clients=0, fraction_evaluate=0,
            initial_parameters=ndarrays_to_parameters([np.zeros(3)]),
            evaluate_fn=lambda round, *_: (5.0 - round, {}),
        )
        workflow.DefaultWorkflow()(grid, LegacyContext(context, ServerConfig(2), legacy))
        """,
        """
        context.state["metrics"] = MetricRecord({"loss": 5.0})
        grid.send_and_receive(ask(grid))
        """,
    ],
    ids=["strategy", "legacy", "own loop"],
)
def test_evaluation_before_the_first_round_is_recorded_once(make_app, main):
    app = make_app(main=main)
    app.simulate(2, out="run")
    app.simulate(2, out="run", resume=True, force=True)
    first, *later = (event["initial_metrics"] for event in events("run", "round"))
    assert (first, any(later)) == ({"loss": 5.0}, False)
