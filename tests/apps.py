"""Small Flower apps, written to disk from a few lines each, and ways to run them."""

import itertools
import json
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import umbel

PYPROJECT = """\
[project]
name = "trial"
version = "1.0.0"

[tool.flwr.app]
publisher = "tests"

[tool.flwr.app.components]
serverapp = "server:app"
clientapp = "client:app"

[tool.flwr.app.config]
rounds = 2
fraction = 1.0
timeout = 3600
"""

# Unless a test says otherwise, client i adds i to the weights, and FedAvg takes the mean.
_CLIENT = """\
{top}
app = ClientApp()

@app.train()
def train(message, context):
    client = context.node_config["partition-id"]
    round = message.content["config"]["server-round"]
    weights = message.content["arrays"]["w"].numpy() + client
    metrics = MetricRecord({{"num-examples": 1, "client": client}})
{train}
    return Message(RecordDict({{"arrays": model(weights), "metrics": metrics}}), reply_to=message)
"""

_SERVER = """\
app = ServerApp()

@app.main()
def main(grid, context):
    config = context.run_config
{main}
"""

_FEDAVG = """
    strategy = FedAvg(config["fraction"], 0.0, min_train_nodes=1, min_available_nodes=1)
    strategy.start(grid, model(), config["rounds"], config["timeout"])
"""


@dataclass
class Recorder(umbel.Observer):
    failures: list = field(default_factory=list)
    output: str = ""
    notices: str = ""

    def noticed(self, notice):
        self.notices += f"{notice.text}\n"

    def client_failed(self, failure):
        self.failures.append(failure)

    def printed(self, text):
        self.output += text
        super().printed(text)


class App:
    """`top` and `train` go into the usual client and `main` into the usual server.

    `client` and `server` are whole modules in their place. All of them see what is in kit.py.
    """

    def __init__(self, path, *, top="", train="", main=_FEDAVG, client=None, server=None):
        self.path = path
        self.observer = Recorder()
        (path / "notes").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("kit.py"), path)
        (path / "pyproject.toml").write_text(PYPROJECT)
        modules = {
            "client": client or _CLIENT.format(top=textwrap.dedent(top), train=_body(train)),
            "server": server or _SERVER.format(main=_body(main)),
        }
        for name, source in modules.items():
            (path / f"{name}.py").write_text("from kit import *\n" + textwrap.dedent(source))

    def simulate(self, clients=None, **options):
        self.observer = Recorder()
        return umbel.simulate(self.path, clients, observer=self.observer, **options)

    def note(self, name, value=True):
        """Leave a value for the app."""
        with (self.path / "notes" / name).open("a") as file:
            file.write(json.dumps(value) + "\n")

    def notes(self, name):
        return read_lines(self.path / "notes" / name)

    def final_failures(self):
        return [(f.round, f.client, f.cause) for f in self.observer.failures if not f.retried]


def _body(source):
    return textwrap.indent(textwrap.dedent(source), "    ")


def read_lines(path):
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def fleet_file(text):
    Path("fleet.toml").write_text(textwrap.dedent(text))
    return "fleet.toml"


def events(folder, name):
    return [e for e in read_lines(Path(folder) / "events.jsonl") if e["event"] == name]


def profiles(result):
    return read_lines(result.folder / "profiles.jsonl")


def max_concurrent(calls):
    steps = [(call["started"], 1) for call in calls]
    steps += [(call["started"] + call["wall_seconds"], -1) for call in calls]
    return max(itertools.accumulate(step for _, step in sorted(steps)))


def command(*arguments):
    return [sys.executable, "-m", "umbel", *map(str, arguments)]


def restore_default_signals():
    """For a child. A shell's `&` and `nohup` ignore these signals, and that is inherited."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def run_umbel(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
