"""`--buffer` on real nodes."""

import pytest

from tests.rounds.buffering.fedbuff import TRAIN, expected_weights, weights_in
from umbel.runs.events import Round, from_record
from umbel.runs.folder import RunFolder

# When the aggregator is lost, client 3 is still at its call of round 1, and two others have given
# the replies for round 3, which has not been committed.
CLIENT = f"""{TRAIN}
wait_until(lambda: client < 3 or notes("released"))
metrics["round"] = round
note("trained", [client, round])
"""
EVALUATE = """
@app.evaluate()
def evaluate(message, context):
    metrics = MetricRecord({"num-examples": 1, "of": message.content["config"]["server-round"]})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
"""
SERVER = """
    class Held(FedAvg):
        def aggregate_train(self, round, replies):
            if round == 3 and first_time("held"):
                metrics = [reply.content["metrics"] for reply in replies]
                note("uncommitted", [[each["client"], each["round"]] for each in metrics])
                hang()
            time.sleep(0.1)
            return super().aggregate_train(round, replies)

        def configure_evaluate(self, *args):
            # Until then a client that evaluates could leave a round waiting for client 3.
            return super().configure_evaluate(*args) if notes("released") else []

    wait_until(lambda: len(grid.get_node_ids()) >= (3 if notes("uncommitted") else 4))
    Held().start(grid, model(), config["rounds"])
"""


def test_failover_with_calls_in_flight_counts_each_update_once(make_app, make_lab):
    app = make_app(train=CLIENT, main=SERVER)
    with (app.path / "client.py").open("a") as file:
        file.write(EVALUATE)
    flags = ["--buffer", 2, "--target", "evaluate.of>0"]  # which all four have to evaluate
    lab = make_lab(app, "abc", "d", rounds=10_000, flags=flags, seed=None)
    lab.start_nodes()
    lab.wait_until(lambda: app.notes("uncommitted"))
    lab.kill(victim := lab.aggregator)
    lab.wait_until(lambda: lab.round >= 3)
    # The server's own time is measured although a call is open.
    lab.wait_until(lambda: (lab.view(lab.aggregator).table.overheads.server_seconds or 0) >= 0.1)
    lab.start_nodes(victim)
    app.note("released")
    lab.finish()

    events = {event["round"]: event for event in lab.all_events("round")}
    rounds = [from_record(Round, events[number]) for number in range(1, lab.round + 1)]
    weights = weights_in(RunFolder(lab.directory / "d/runs/default").weights_path)
    assert weights == pytest.approx(expected_weights(rounds), abs=1e-12)
    used_in = {
        (client, r.round - staleness): r.round
        for r in rounds
        for client, staleness in zip(r.participants, r.staleness, strict=True)
    }
    assert used_in[3, 1] > 3
    for client, number in app.notes("uncommitted")[0]:
        if lab.names[client] != victim:  # it has sent its reply again, without training again
            assert used_in[client, number] >= 3
            assert app.notes("trained").count([client, number]) == 1
    assert rounds[-1].metrics["evaluate"] == {"of": pytest.approx(rounds[-1].evaluated_round)}
    assert {failure["cause"] for failure in lab.all_events("failure")} <= {"dropout"}
    assert len(lab.terms()) >= 2
