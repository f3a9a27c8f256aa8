"""An app whose weights tell of any round that is lost or repeated, and a cluster to run it."""

import os
import sqlite3
from contextlib import closing

from benchmarks.cluster.lab import Lab
from umbel.cluster.state.records import NodeView
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.runs.folder import RunFolder

# Each client counts its calls, and scales its update by that count and by a random number.
CLIENT = """
    app = ClientApp()

    def count(context):
        record = context.state.setdefault("calls", MetricRecord({{"count": 0}}))
        record["count"] += 1
        return record["count"]

    @app.train()
    def train(message, context):
        client = context.node_config["partition-id"]
        round = message.content["config"]["server-round"]
        weights = message.content["arrays"]["w"].numpy()
        weights = np.sin(weights) + count(context) * (client + np.random.rand())
        metrics = MetricRecord({{"num-examples": 1 + client, "loss": 1.0}})
        {train}
        content = RecordDict({{"arrays": model(weights), "metrics": metrics}})
        return Message(content, reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        metrics = MetricRecord({{"num-examples": 1, "calls": count(context)}})
        return Message(RecordDict({{"metrics": metrics}}), reply_to=message)
"""

# The strategy has momentum, and draws from the global source. The test says how far it may go.
SERVER = """
    from flwr.serverapp.strategy import FedAvgM

    class Shaken(FedAvgM):
        def aggregate_train(self, round, replies):
            arrays, metrics = super().aggregate_train(round, replies)
            {aggregate}
            return arrays and model(arrays["w"].numpy() + random.random()), metrics

    def hold(round, arrays):
        while round > max(notes("allowed"), default=round):
            time.sleep(0.005)

    app = ServerApp()

    @app.main()
    def main(grid, context):
        strategy = Shaken(min_available_nodes={needs}, min_train_nodes=1, min_evaluate_nodes=1,
                          fraction_train=context.run_config["fraction"], server_momentum=0.5)
        start = model(np.random.default_rng().random({size}))
        strategy.start(grid, start, context.run_config["rounds"], evaluate_fn=hold)
"""


def telltale(make_app, needs, *, train="", aggregate="", size=3):
    return make_app(
        client=CLIENT.format(train=train),
        server=SERVER.format(needs=needs, aggregate=aggregate, size=size),
    )


class TrialLab(Lab):
    def __init__(self, directory, app, *names, rounds=3, flags=(), seed=0, lease="2s", **options):
        self.app, self.rounds = app, rounds
        arguments = ["--app", app.path, "--run-config", f"rounds={rounds}", *flags]
        arguments += [] if seed is None else ["--seed", seed]
        super().__init__(directory, arguments, *names, lease=lease, **options)

    def allow(self, last_round):
        """The round after it is trained, but does not end."""
        self.app.note("allowed", last_round)

    def run_to(self, last_round):
        self.allow(last_round)
        self.wait_until(lambda: self.round >= last_round)

    def wait_for_line(self, name, text):
        self.wait_until(lambda: self.log_path(name).exists() and text in self.printed(name))

    def finish(self):
        """Let the run end, and give the hash of the weights that every node then has."""
        self.allow(self.rounds)
        statuses = self.exits()
        assert set(statuses.values()) == {0}, {name: self.printed(name) for name in statuses}
        (digest,) = {self.weights_of(name) for name in statuses}
        return digest

    def weights_of(self, name, run="default"):
        return RunFolder(self.directory / name / "runs" / run).weights_sha256()

    def simulated(self):
        return self.app.simulate(len(self.names), run_config={"rounds": self.rounds}).weights_sha256

    def clients_by_round(self):
        return {event["round"]: event["participants"] for event in self.everywhere("round")}

    def view(self, name):
        return (
            NodeRunFolder(self.directory / name, "default").read_view()
            or NodeView.model_construct()
        )

    def holds(self, name, round_):
        view = self.view(name)
        return view.model and view.model.round == view.round == round_

    def damage(self, name):
        """Flip a bit of a node's last checkpoint, as rot does: its size and times stay."""
        path = (
            NodeRunFolder(self.directory / name, "default").blobs
            / f"{self.view(name).model.blob}.blob"
        )
        intact, times = path.read_bytes(), path.stat()
        path.write_bytes(intact[:-1] + bytes([intact[-1] ^ 1]))
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        return path, intact

    def is_sqlite_unlocked(self):
        with closing(sqlite3.connect(self.directory / "_ledger.sqlite", timeout=0.2)) as ledger:
            try:
                ledger.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:
                return False
        return True
