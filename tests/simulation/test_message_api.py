"""Apps that use Flower's message API run unchanged: strategies, mods, contexts and state."""

from pathlib import Path

import pytest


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


def test_client_that_empties_its_message_harms_no_other(make_app):
    app = make_app(train="message.content['arrays'].clear(); message.content.clear()")
    assert app.simulate(100, workers=1).weights()["w"] == pytest.approx([99] * 3)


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


def test_client_may_load_data_in_processes_of_its_own(make_app):
    app = make_app(
        top="import torch",
        train="""
        loader = torch.utils.data.DataLoader(range(10), batch_size=5, num_workers=1)
        weights = weights - client + sum(batch.sum().item() for batch in loader)
        """,
    )
    assert app.simulate(2).weights()["w"].tolist() == [90] * 3
