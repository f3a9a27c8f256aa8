"""Apps run unchanged: each part of Flower's API behaves as Flower documents it."""

from pathlib import Path

import numpy as np
import pytest
from flwr.common.constant import ErrorCode

import umbel

LEGACY_CLIENT = """
    from flwr.client import NumPyClient
    from flwr.client.mod import secaggplus_mod

    class Client(NumPyClient):
        def __init__(self, context):
            self.number = context.node_config["partition-id"]

        def get_parameters(self, config):
            return [np.zeros(3)]

        def fit(self, parameters, config):
            if self.number in FAILING:
                raise ValueError("no data")
            return [parameters[0] + self.number / 10], 1, {}

        def evaluate(self, parameters, config):
            return float(self.number), 1, {}

    FAILING = %s
    app = ClientApp(client_fn=lambda context: Client(context).to_client(), mods=%s)
"""
LEGACY_SERVER = """
    from flwr.server import ServerAppComponents, ServerConfig, strategy

    class Strategy(strategy.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            note("fits", [len(results), [str(failure) for failure in failures]])
            return super().aggregate_fit(server_round, results, failures)

    def server_fn(context):
        config = ServerConfig(context.run_config["rounds"], context.run_config["timeout"])
        return ServerAppComponents(strategy=Strategy(), config=config)

    app = ServerApp(server_fn=server_fn)
"""
SECAGG = """
    from flwr.server import LegacyContext, ServerConfig, strategy
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

    workflow = DefaultWorkflow(SecAggPlusWorkflow(5, 3, max_weight=1))
    workflow(grid, LegacyContext(context, ServerConfig(2), strategy.FedAvg()))
"""


def test_strategy_start_returns_flowers_result(make_app):
    app = make_app(
        main="""
        result = FedAvg(fraction_evaluate=0).start(
            grid=grid,
            initial_arrays=model(),
            num_rounds=2,
            evaluate_fn=lambda n, arrays: MetricRecord({"w": arrays["w"].numpy()[0].item()}),
        )
        note("train", {n: dict(m) for n, m in result.train_metrics_clientapp.items()})
        note("server", {n: m["w"] for n, m in result.evaluate_metrics_serverapp.items()})
        """
    )
    result = app.simulate(4)
    assert app.notes("train") == [{"1": {"client": 1.5}, "2": {"client": 1.5}}]
    assert app.notes("server") == [{"0": 0, "1": 1.5, "2": 3}]
    assert result.rounds[1].metrics == {"train": {"client": 1.5}, "server": {"w": 3}}
    assert [(r.round, r.clients) for r in result.rounds] == [(1, (0, 1, 2, 3)), (2, (0, 1, 2, 3))]


def test_legacy_app_runs_and_reports_its_rounds(make_app):
    app = make_app(client=LEGACY_CLIENT % ([], []), server=LEGACY_SERVER)
    result = app.simulate(5)
    np.testing.assert_allclose(*result.weights().values(), [0.4] * 3)
    assert [(r.round, r.metrics) for r in result.rounds] == [
        (number, {"evaluate": {"loss": 2.0}}) for number in (1, 2)
    ]


def test_legacy_strategy_is_handed_the_failures(make_app):
    app = make_app(client=LEGACY_CLIENT % ([2], []), server=LEGACY_SERVER)
    assert app.simulate(4).rounds[0].failed == 1
    successes, (failure,) = app.notes("fits")[0]
    assert successes == 3
    assert "client 2 raised ValueError: no data" in failure


def test_legacy_round_timeout_stops_a_client(make_app):
    client = LEGACY_CLIENT.replace('raise ValueError("no data")', "hang()") % ([0], [])
    app = make_app(client=client, server=LEGACY_SERVER)
    app.simulate(3, run_config={"rounds": 1, "timeout": 1})
    assert app.notes("fits")[0][0] == 2
    assert app.final_failures() == [(1, 0, "timeout")]


def test_legacy_round_is_not_capped_by_flowers_thread_pool(make_app, pin_cores):
    pin_cores(2)
    meet = "note('in'); wait_until(lambda: len(notes('in')) == 12)"
    client = LEGACY_CLIENT.replace('raise ValueError("no data")', meet) % ("range(12)", [])
    app = make_app(client=client, server=LEGACY_SERVER)
    assert app.simulate(12, run_config={"rounds": 1}).rounds[0].failed == 0


@pytest.mark.parametrize(("failing", "mean"), [([], 0.2), ([4], 0.15)])
def test_secagg_plus_sums_under_masks_and_survives_a_dropout(make_app, failing, mean):
    app = make_app(client=LEGACY_CLIENT % (failing, "[secaggplus_mod]"), main=SECAGG)
    result = app.simulate(5)
    np.testing.assert_allclose(*result.weights().values(), [2 * mean] * 3, atol=1e-4)
    assert [(r.round, r.failed) for r in result.rounds] == [(1, len(failing)), (2, len(failing))]


def test_secagg_plus_run_in_which_no_client_trains_is_an_error(make_app):
    app = make_app(client=LEGACY_CLIENT % ("range(5)", "[secaggplus_mod]"), main=SECAGG)
    with pytest.raises(umbel.RunError, match="every client failed"):
        app.simulate(5)


def test_legacy_client_without_fit_counts_as_failed(make_app):
    client = LEGACY_CLIENT.replace("def fit", "def train") % ([], [])
    app = make_app(client=client, server=LEGACY_SERVER)
    with pytest.raises(umbel.RunError, match="every client failed"):
        app.simulate(2)
    assert "does not implement `fit`" in app.heard.failures[0].reason


def test_weights_keep_their_order_even_if_the_app_empties_its_result(make_app):
    app = make_app(
        main="""
        class Fixed(FedAvg):
            def aggregate_train(self, number, replies):
                return ArrayRecord([np.array(layer) for layer in range(12)]), None

        Fixed(fraction_evaluate=0).start(grid, model()).arrays.to_numpy_ndarrays(keep_input=False)
        """
    )
    assert list(app.simulate(2).weights().values()) == list(range(12))


def test_mods_and_lifespans_wrap_each_call(make_app):
    app = make_app(
        client="""
        def mod(name):
            def wrap(message, context, call_next):
                note("steps", name)
                return call_next(message, context)
            return wrap

        app = ClientApp(mods=[mod("outer")])

        @app.lifespan()
        def lifespan(context):
            note("steps", "enter")
            yield
            note("steps", "exit")

        @app.query("status", mods=[mod("inner")])
        def status(message, context):
            return Message(RecordDict(), reply_to=message)
        """,
        server="""
        app = ServerApp()

        @app.lifespan()
        def lifespan(context):
            yield
            note("steps", "server's exit")

        @app.main()
        def main(grid, context):
            grid.send_and_receive(ask(grid, "query.status") + ask(grid, "query.status"))
        """,
    )
    app.simulate(1)
    assert app.notes("steps") == [*["enter", "outer", "inner", "exit"] * 2, "server's exit"]


def test_contexts_hold_the_run_config_and_the_partition(make_app):
    app = make_app(
        train="note('client', [context.node_config, context.run_config, context.node_id])",
        main="""
        note("server", [config, grid.get_node_ids(), grid.run.run_id == context.run_id])
        grid.send_and_receive(ask(grid)[1:2])
        """,
    )
    app.simulate(3, run_config="rounds=9")
    config = {"rounds": 9, "fraction": 1.0, "timeout": 3600}
    ((server_config, nodes, same_run),) = app.notes("server")
    assert (server_config, len(set(nodes)), same_run) == (config, 3, True)
    assert app.notes("client") == [[{"partition-id": 1, "num-partitions": 3}, config, nodes[1]]]


def test_state_stays_with_its_node_and_is_undone_by_an_exception(make_app):
    app = make_app(
        train="""
        seen = context.state.setdefault("seen", ConfigRecord({"rounds": [0]}))
        seen["rounds"] = [*seen["rounds"], round]
        own = context.state.setdefault("own", model(np.full(2, client)))
        own.object_id  # after this, a record cannot be pickled
        if (client, round) == (1, 2):
            raise ValueError
        if round == 3:
            note(f"state{client}", [seen["rounds"], own["w"].numpy().tolist()])
        """
    )
    app.simulate(3, run_config={"rounds": 3})
    assert app.notes("state1") == [[[0, 1, 3], [1, 1]]]
    assert app.notes("state2") == [[[0, 1, 2, 3], [2, 2]]]


def test_messages_for_one_node_run_one_at_a_time_and_in_order(make_app):
    app = make_app(
        train="""
        calls = context.state.setdefault("calls", MetricRecord({"count": 0}))
        time.sleep(0.01)
        metrics["count"] = calls["count"] = calls["count"] + 1
        """,
        main="""
        messages = [ask(grid)[0] for _ in range(9)]
        note("replies", describe(grid.send_and_receive(messages)))
        """,
    )
    app.simulate(1, client_cpus=0.1, client_memory="1MB")
    assert [reply["count"] for reply in app.notes("replies")[0]] == list(range(1, 10))


def test_client_that_empties_its_message_harms_no_other(make_app):
    app = make_app(train="message.content['arrays'].clear(); message.content.clear()")
    assert app.simulate(100, workers=1).weights()["w"] == pytest.approx([99] * 3)


def test_each_client_gets_the_arrays_that_were_meant_for_it(make_app):
    app = make_app(
        train="metrics['got'] = weights[0].item() - client",
        main="""
        for step in range(3):
            messages = ask(grid)
            for index, message in enumerate(messages):
                if index % 7 < 3:
                    arrays = model(np.full(3, index + step + 0.0))
                    message.content = RecordDict({**message.content, "arrays": arrays})
            note("got", [reply["got"] for reply in describe(grid.send_and_receive(messages))])
        """,
    )
    app.simulate(200)
    assert app.notes("got") == [[(i + s) * (i % 7 < 3) for i in range(200)] for s in range(3)]


def test_error_reply_of_a_client_reaches_the_server_as_it_is(make_app):
    app = make_app(
        train="if client: return Message(Error(42, 'battery low'), reply_to=message)",
        main="note('replies', describe(grid.send_and_receive(ask(grid))))",
    )
    assert app.simulate(2).rounds[0].failed == 1
    assert app.notes("replies")[0][1] == {"code": 42, "reason": "battery low"}


def test_pushed_messages_are_pulled_once_each(make_app):
    app = make_app(
        train="wait_until(lambda: notes('go'))",
        main="""
        ids = list(grid.push_messages(ask(grid)))
        note("early", len(grid.pull_messages(ids)))
        note("go")
        replies = []
        wait_until(lambda: replies.extend(grid.pull_messages(ids)) or len(replies) == 3)
        note("answered", sorted(r.metadata.reply_to_message_id for r in replies) == ids)
        note("late", len(grid.pull_messages(ids)))
        """,
    )
    app.simulate(3)
    assert [app.notes(name) for name in ("early", "answered", "late")] == [[0], [True], [0]]


def test_grid_serves_many_threads(make_app):
    app = make_app(
        main="""
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(8) as pool:
            replies = pool.map(lambda message: grid.send_and_receive([message])[0], ask(grid))
        note("clients", [reply["client"] for reply in describe(replies)])
        """
    )
    app.simulate(60)
    assert app.notes("clients") == [list(range(60))]


def test_custom_loop_has_rounds_and_keeps_the_weights_in_its_state(make_app):
    app = make_app(
        main="""
        for number in range(3):
            replies = grid.send_and_receive(ask(grid)[number:])
        context.state["parameters"] = replies[-1].content["arrays"]
        """
    )
    result = app.simulate(3)
    assert [r.clients for r in result.rounds] == [(0, 1, 2), (1, 2), (2,)]
    assert result.weights()["w"].tolist() == [2, 2, 2]


def test_loop_that_leaves_no_weights_says_how_to(make_app):
    result = make_app(main="grid.send_and_receive(ask(grid))").simulate(1)
    assert result.weights_sha256 is None
    with pytest.raises(umbel.RunError, match=r"context\.state"):
        result.weights()


def test_strategy_with_a_start_of_its_own_gives_its_weights(make_app):
    app = make_app(
        main="""
        from flwr.serverapp.strategy import Result

        class Own(FedAvg):
            def start(self, grid):
                return Result(arrays=grid.send_and_receive(ask(grid))[-1].content["arrays"])

        Own().start(grid)
        """
    )
    assert app.simulate(4).weights()["w"].tolist() == [3, 3, 3]


def test_grid_answers_unknown_nodes_and_ids_as_flowers_does(make_app):
    app = make_app(
        main="""
        note("status", [node.status for node in grid.get_nodes()])
        stray = Message(RecordDict(), 5, "train")
        note("ids", len(grid.push_messages([stray])))
        note("replies", len(grid.send_and_receive([stray, *ask(grid)])))
        (reply,) = grid.pull_messages(["never sent"])
        note("unknown", [reply.metadata.reply_to_message_id, reply.error.code])
        """
    )
    app.simulate(2)
    assert app.notes("status") == [["online", "online"]]
    assert (app.notes("ids"), app.notes("replies")) == ([0], [2])
    assert app.notes("unknown") == [["never sent", ErrorCode.MESSAGE_UNAVAILABLE]]
    assert "there is no node 5" in app.heard.output


def test_app_runs_in_its_own_folder_wherever_umbel_is_started(make_app):
    app = make_app(
        top='STEP = float(Path("data/step.txt").read_text())',
        train='weights += STEP + float(Path("data/step.txt").read_text())',
        main='FedAvg(1, 0, 1, 0, 1).start(grid, model(), 1); Path("mine.txt").write_text("done")',
    )
    (app.path / "data").mkdir()
    (app.path / "data" / "step.txt").write_text("2")
    assert app.simulate(1, out="run").weights()["w"].tolist() == [4] * 3
    assert (app.path / "mine.txt").read_text() == "done"
    assert Path("run/weights.safetensors").exists()


def test_run_whose_training_reaches_no_node_is_an_error(make_app):
    with pytest.raises(umbel.RunError, match="there is no node 5"):
        make_app(main="grid.send_and_receive([Message(RecordDict(), 5, 'train')])").simulate(9)


def test_client_may_load_data_in_processes_of_its_own(make_app):
    app = make_app(
        top="import torch",
        train="""
        loader = torch.utils.data.DataLoader(range(10), batch_size=5, num_workers=1)
        weights = weights - client + sum(batch.sum().item() for batch in loader)
        """,
    )
    assert app.simulate(2).weights()["w"].tolist() == [90] * 3
