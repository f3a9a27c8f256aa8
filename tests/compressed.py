"""Apps on both of Flower's APIs whose model is large enough for `--compress` to apply."""

import textwrap

import numpy as np

SHAPE = (40, 100)

# Each client moves the model a part of the way to a target, with noise of its own.
_SHARED = f"""
from flwr.client import NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig, strategy as legacy

TARGET = np.random.default_rng(1).normal(size={SHAPE}).astype("f")

def first():
    return np.random.default_rng(2).normal(size={SHAPE}).astype("f")

def trained(context, weights, round):
    client = context.node_config["partition-id"]
    weights = weights + 0.3 * (TARGET - weights) + np.random.normal(0, 0.01, {SHAPE}).astype("f")
TRAIN
    return weights
"""
_CLIENT = """
app = ClientApp()

@app.train()
def train(message, context):
    weights = message.content["arrays"]["w"].numpy()
    weights = trained(context, weights, message.content["config"]["server-round"])
    records = {"arrays": model(weights), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(records), reply_to=message)

@app.evaluate()
def evaluate(message, context):
    loss = float(np.square(message.content["arrays"]["w"].numpy() - TARGET).mean())
    metrics = MetricRecord({"num-examples": 1, "loss": loss, "records": len(context.state)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
"""
_LEGACY_CLIENT = """
class Legacy(NumPyClient):
    def __init__(self, context):
        self.own_context = context

    def fit(self, parameters, config):
        return [trained(self.own_context, parameters[0], config["round"])], 1, {}

    def evaluate(self, parameters, config):
        return float(np.square(parameters[0] - TARGET).mean()), 1, {}

app = ClientApp(lambda context: Legacy(context).to_client())
"""
_LEGACY_SERVER = """
strategy = legacy.FedAvg(
    initial_parameters=ndarrays_to_parameters([first()]),
    on_fit_config_fn=lambda round: {"round": round},
)
config = lambda context: ServerConfig(context.run_config["rounds"])
app = ServerApp(server_fn=lambda c: ServerAppComponents(strategy=strategy, config=config(c)))
"""
_MAIN = "app = ServerApp()\n\n@app.main()\ndef main(grid, context):\n"
_FEDAVG = 'FedAvg().start(grid, model(first()), context.run_config["rounds"])'


def parts(*, train="", main=_FEDAVG, is_legacy=False):
    """The keywords for `make_app`. `train` sees `client`, `round` and `weights`."""
    shared = _SHARED.replace("TRAIN", _indented(train))
    if is_legacy:
        return {"client": shared + _LEGACY_CLIENT, "server": shared + _LEGACY_SERVER}
    return {"client": shared + _CLIENT, "server": shared + _MAIN + _indented(main)}


def target():
    return np.random.default_rng(1).normal(size=SHAPE).astype("f")


def _indented(source):
    return textwrap.indent(textwrap.dedent(source), "    ")
