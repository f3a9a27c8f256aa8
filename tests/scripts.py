"""Small scripts that call Flower's `start_simulation`, written to disk from a few lines each."""

import textwrap

import umbel
from tests.apps import App, Recorder

# Unless a test says otherwise, client i adds i and some noise to the weights.
PRELUDE = """\
import flwr as fl
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import FedAvg as LegacyFedAvg

class Site(fl.client.NumPyClient):
    def __init__(self, step):
        self.step = step

    def fit(self, parameters, config):
        return [parameters[0] + self.step()], 1, {}

def noisy(cid):
    return Site(lambda: int(cid) + np.random.rand())

class Strategy(LegacyFedAvg):
    def __init__(self, name="only", crash_in=None):
        first = ndarrays_to_parameters([np.zeros(2)])
        super().__init__(fraction_evaluate=0, initial_parameters=first)
        self.name, self.crash_in, self.seen = name, crash_in, []

    def evaluate(self, server_round, parameters):
        if server_round == self.crash_in:
            crash_once(self.name)
        self.seen.append(float(parameters_to_ndarrays(parameters)[0][0]))
        return self.seen[-1], {}

def simulate(client_fn=noisy, strategy=None, clients=3, rounds=3, **options):
    return fl.simulation.start_simulation(
        client_fn=client_fn,
        num_clients=clients,
        config=fl.server.ServerConfig(rounds),
        strategy=strategy or Strategy(),
        **options,
    )
"""


def write_script(app: App, body):
    """Put `main.py` into an app's folder, where it sees what is in kit.py."""
    path = app.path / "main.py"
    path.write_text(f"from kit import *\n{PRELUDE}\n{textwrap.dedent(body)}")
    return path


def run_script(app: App, *arguments, **options):
    app.observer = Recorder()
    return umbel.run(app.path / "main.py", arguments, observer=app.observer, **options)
