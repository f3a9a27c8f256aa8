"""A cluster for the tests, and an app whose weights change if a round is lost or repeated."""

import itertools
import os
import sqlite3
import sys
import textwrap
from contextlib import closing

from benchmarks.cluster.lab import Lab
from umbel.cluster.demo.local_cluster import free_ports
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

# The strategy has momentum, and draws global random numbers. `AppLab.allow` holds its rounds back.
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
        start = model(np.random.default_rng().random(3))
        strategy.start(grid, start, context.run_config["rounds"], evaluate_fn=hold)
"""


# It is given the whole command, `python -m umbel node ...`, as its arguments.
_RUN_COMMAND = """
import runpy, sys
del sys.argv[1:4]
runpy.run_module("umbel", run_name="__main__")
"""


def stateful_app(make_app, needs, *, train="", aggregate=""):
    """`needs` is the number of nodes that the strategy waits for. The others are lines of code."""
    return make_app(
        client=CLIENT.format(train=train),
        server=SERVER.format(needs=needs, aggregate=aggregate),
    )


def loopback_nodes(count):
    """The names and free addresses of nodes n0, n1 and so on, for `umbel.init_cluster`."""
    ports = itertools.islice(free_ports(), count)
    return {f"n{index}": f"127.0.0.1:{port}" for index, port in enumerate(ports)}


class AppLab(Lab):
    """Runs one app on every node. `patch` is code that each node runs before it starts."""

    timeout_seconds = 240  # enough for a busy machine, and less than pytest's limit for a test

    def __init__(
        self, directory, app, *names, rounds=3, flags=(), seed=0, lease="2s", patch="", **options
    ):
        self.app, self.rounds, self._patch = app, rounds, textwrap.dedent(patch)
        arguments = ["--app", app.path, "--run-config", f"rounds={rounds}", *flags]
        arguments += [] if seed is None else ["--seed", seed]
        super().__init__(directory, arguments, *names, lease=lease, **options)

    def start(self, name, *arguments, prefix=()):
        if self._patch:
            prefix = [*prefix, sys.executable, "-c", self._patch + _RUN_COMMAND]
        super().start(name, *arguments, prefix=prefix)

    def allow(self, last_round):
        """Let the run go up to this round. The round after it is trained, but does not end."""
        self.app.note("allowed", last_round)

    def run_to(self, last_round):
        self.allow(last_round)
        self.wait_until(lambda: self.round >= last_round)

    def wait_for_line(self, name, text):
        self.wait_until(lambda: self.log_path(name).exists() and text in self.output_of(name))

    def finish(self):
        """Let the run end, and give the hash of the weights that every node then has."""
        self.allow(self.rounds)
        statuses = self.wait_for_exit()
        assert set(statuses.values()) == {0}, {name: self.output_of(name) for name in statuses}
        (digest,) = {self.weights_of(name) for name in statuses}
        return digest

    def weights_of(self, name, run="default"):
        return RunFolder(self.directory / name / "runs" / run).weights_sha256()

    def simulated(self):
        """The hash of the weights that the simulator gives for the same run."""
        return self.app.simulate(len(self.names), run_config={"rounds": self.rounds}).weights_sha256

    def clients_by_round(self):
        return {event["round"]: event["participants"] for event in self.all_events("round")}

    def view(self, name):
        return (
            NodeRunFolder(self.directory / name, "default").read_view()
            or NodeView.model_construct()
        )

    def holds(self, name, round_):
        """Whether a node has this round as its last, with the checkpoint on its disk."""
        view = self.view(name)
        return view.model and view.model.round == view.round == round_

    def damage(self, name):
        """Flip a bit of a node's last checkpoint, as a bad disk does: its size and times stay."""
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
