"""A round that is repeated after a failover draws no second update from any client."""

import shutil
from collections import defaultdict

import pytest
from safetensors.numpy import load_file

# Each update is noise, and tells how many updates its client's accountant has counted.
NOISY = """
    record = context.state.setdefault("accountant", MetricRecord({"spent": 0}))
    metrics["spent"] = record["spent"] = record["spent"] + 1
    weights = np.random.default_rng().normal(size=3)
    note("trained", [client, round, record["spent"], message.content["arrays"]["w"].data.hex()])
"""

# The first weights, the clients and the config are drawn anew by each aggregator.
CRASHING = """
    class Watching(FedAvg):
        def configure_train(self, round, arrays, config, grid):
            config["salt"] = random.random()
            return super().configure_train(round, arrays, config, grid)

        def aggregate_train(self, round, replies):
            for reply in replies:
                update = reply.content["arrays"]["w"].data.hex()
                note("seen", [reply.content["metrics"]["client"], round, update])
            crash_once(f"crash {round}")
            return super().aggregate_train(round, replies)

    Watching(0.7, 0, min_available_nodes=3).start(grid, model(np.random.rand(3)), 2)
"""

OWN_LOOP = """
    weights = %s
    wait_until(lambda: len(grid.get_node_ids()) == 2)
    for round in range(1, 5):
        config = ConfigRecord({"server-round": round})
        content = RecordDict({"arrays": model(weights), "config": config})
        replies = grid.send_and_receive([Message(content, n, "train") for n in grid.get_node_ids()])
        weights = np.mean([reply.content["arrays"]["w"].numpy() for reply in replies], 0)
        round == 3 and crash_once("crash")
"""


@pytest.fixture
def make_unseeded_lab(make_lab):
    """Makes clusters of the voter "a" and some clients, which draw from the system's entropy."""
    return lambda app, clients="b", **options: make_lab(app, "a", clients, seed=None, **options)


def counts(app):
    """For each client that has trained, its rounds and what its accountant then said."""
    found = defaultdict(list)
    for client, round_, spent, _ in app.notes("trained"):
        found[client].append((round_, spent))
    return dict(found)


def test_repeated_round_has_the_same_clients_and_updates_and_is_counted_once(
    make_app, make_unseeded_lab
):
    lab = make_unseeded_lab(app := make_app(train=NOISY, main=CRASHING), "bc")
    lab.start_nodes()
    lab.finish()
    assert len(lab.terms()) == 3
    first, again, second, once_more = (app.notes("seen")[i : i + 2] for i in range(0, 8, 2))
    assert (first, second) == (again, once_more)
    assert len(app.notes("trained")) == 4
    for calls in counts(app).values():
        assert [spent for _, spent in calls] == list(range(1, len(calls) + 1))
    assert not (lab.directory / "b" / "runs" / "default" / "replies").exists()


def test_client_that_is_killed_gives_the_reply_that_it_has_given(make_app, make_unseeded_lab):
    main = CRASHING.replace("0.7", "1").replace("nodes=3", "nodes=2")
    main = main.replace('crash_once(f"crash {round}")', 'first_time("held") and hang()')
    lab = make_unseeded_lab(app := make_app(train=NOISY, main=main))
    lab.start_nodes()
    lab.wait_until((app.path / "notes" / "held").exists)
    lab.kill("a")
    lab.kill("b")
    lab.start_nodes()
    lab.finish()
    assert app.notes("seen")[:2] == app.notes("seen")[2:4]
    assert counts(app) == {client: [(1, 1), (2, 2)] for client in (0, 1)}


def test_noisy_model_goes_out_in_one_version_and_is_evaluated_once(make_app, make_unseeded_lab):
    top = """
        class ClientApp(ClientApp):
            def __init__(self):
                super().__init__()

                @self.evaluate()
                def evaluate(message, context):
                    note("evaluated", message.content["arrays"]["w"].data.hex())
                    metrics = MetricRecord({"num-examples": 1, "noise": random.random()})
                    return Message(RecordDict({"metrics": metrics}), reply_to=message)
    """
    main = """
        class Noisy(FedAvg):
            def configure_evaluate(self, round, arrays, config, grid):
                noisy = model(arrays["w"].numpy() + np.random.rand())
                return super().configure_evaluate(round, noisy, config, grid)

            def aggregate_evaluate(self, round, replies):
                note("scores", describe(replies))
                crash_once("crash")

        Noisy().start(grid, model(), 1)
    """
    lab = make_unseeded_lab(app := make_app(top=top, main=main))
    lab.start_nodes()
    lab.finish()
    assert (len(app.notes("evaluated")), len(set(app.notes("evaluated")))) == (2, 1)
    before, after = app.notes("scores")
    assert before == after


def test_own_loop_that_repeats_goes_on_with_the_replies_that_it_has_had(
    make_app, make_unseeded_lab
):
    lab = make_unseeded_lab(app := make_app(train=NOISY, main=OWN_LOOP % "np.zeros(3)"))
    lab.start_nodes()
    assert lab.wait_for_exit() == {"a": 0, "b": 0}
    assert len(lab.terms()) == 2
    assert counts(app) == {client: [(n, n) for n in range(1, 5)] for client in (0, 1)}


def test_own_loop_that_sends_something_else_stops_until_it_is_retried(make_app, make_unseeded_lab):
    lab = make_unseeded_lab(app := make_app(train=NOISY, main=OWN_LOOP % "np.random.rand(3)"))
    lab.start_nodes()
    assert lab.wait_for_exit() == {"a": 1, "b": 1}
    assert "it sends other messages than before" in lab.output_of("b")
    assert counts(app)[1] == [(1, 1), (2, 2), (3, 3)]
    lab.start_nodes(flags=["--retry"])
    assert lab.wait_for_exit() == {"a": 0, "b": 0}
    assert counts(app)[1][3:] == [(1, 4), (2, 5), (3, 6), (4, 7)]


def test_survey_of_random_nodes_gets_one_answer_from_each_for_a_round(make_app, make_unseeded_lab):
    top = """
        class ClientApp(ClientApp):
            def __init__(self):
                super().__init__()

                @self.query()
                def query(message, context):
                    note("asked", [context.node_id, message.metadata.group_id])
                    return Message(RecordDict(), reply_to=message)
    """
    main = """
        wait_until(lambda: len(grid.get_node_ids()) == 3)
        for round in range(1, 13):
            nodes = random.sample(grid.get_node_ids(), 2)
            messages = [Message(RecordDict(), n, "query", group_id=str(round)) for n in nodes]
            assert all(reply.has_content() for reply in grid.send_and_receive(messages))
            round == 11 and crash_once("crash")
    """
    lab = make_unseeded_lab(app := make_app(top=top, main=main), "bc")
    lab.start_nodes()
    assert lab.wait_for_exit() == dict.fromkeys("abc", 0)
    assert len(set(map(tuple, app.notes("asked")))) == len(app.notes("asked")) >= 24


def test_what_a_helper_notes_while_the_messages_are_made_outlives_a_failover(
    make_app, make_unseeded_lab
):
    server = """
        STEP = {}

        def set_step(round):
            STEP["size"] = round

        def get_step():
            return STEP.get("size", 0)

        class Stepping(FedAvg):
            def configure_train(self, round, arrays, config, grid):
                set_step(round)
                self.before = arrays["w"].numpy()
                return super().configure_train(round, arrays, config, grid)

            def aggregate_train(self, round, replies):
                round == 2 and crash_once("crash")
                return model(self.before + get_step()), None

        app = ServerApp()

        @app.main()
        def main(grid, context):
            now = RecordDict({"config": ConfigRecord({"at": time.time()})})  # it may well differ
            grid.send_and_receive([Message(now, node, "query") for node in grid.get_node_ids()])
            Stepping(1, 0).start(grid, model(), 3)
    """
    lab = make_unseeded_lab(make_app(server=server))
    lab.start_nodes()
    lab.finish()
    assert len(lab.terms()) == 2
    assert load_file(lab.directory / "b/runs/default/weights.safetensors")["w"].tolist() == [6] * 3


def test_client_with_a_damaged_state_does_not_go_on_with_an_empty_one(make_app, make_unseeded_lab):
    main = """
        hold = lambda round, arrays: wait_until(lambda: round <= max(notes("allowed"))) and None
        FedAvg(1, 0).start(grid, model(), 3, evaluate_fn=hold)
    """
    lab = make_unseeded_lab(app := make_app(train=NOISY, main=main))
    states = lab.directory / "b" / "runs" / "default" / "states"
    lab.allow(0)
    lab.start_nodes()
    lab.wait_until(lambda: len(lab.events("a", "partial_commit")) == 2)  # round 1 is trained
    lab.kill("b")
    for blob in states.glob("*.blob"):
        blob.write_bytes(b"rot")
    lab.start_nodes("b")
    lab.allow(1)
    lab.wait_for_line("a", "its Context.state is damaged")
    lab.kill("b")
    shutil.rmtree(states)
    lab.start_nodes("b")
    lab.finish()
    assert counts(app)[1] == [(1, 1), (3, 1)]
    assert "Context.state is missing from its disk, and starts empty" in lab.output_of("b")
