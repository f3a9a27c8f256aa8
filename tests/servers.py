"""One training, written in each of the ways in which Flower lets a server be written.

Each samples some of the clients at random, and has momentum in a closure. It calls `trip(round)`,
which the test supplies, in the middle of each round. The "subclass" also calls `trip(-round)` when
it has evaluated.
"""

import textwrap

# Each update depends on the client's state and on chance.
CLIENT = """
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod

def trained(context, weights, round):
    calls = context.state.setdefault("calls", MetricRecord({"count": 0}))
    calls["count"] += 1
    note("trained", [context.node_config["partition-id"], round, calls["count"]])
    return weights + np.random.rand(3) / calls["count"]

class Legacy(NumPyClient):
    def __init__(self, context):
        self.own_context = context

    def get_parameters(self, config):
        return [np.zeros(3)]

    def fit(self, parameters, config):
        weights = trained(self.own_context, parameters[0], config.get("round"))
        return [weights], 1, {"loss": float(weights[0])}

    def evaluate(self, parameters, config):
        note("evaluated")
        return float(parameters[0][0]), 1, {}

app = ClientApp()

@app.train()
def train(message, context):
    content = message.content
    weights = trained(context, content["arrays"]["w"].numpy(), content["config"]["server-round"])
    records = {"arrays": model(weights), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(records), reply_to=message)
"""
_LEGACY_APP = "app = ClientApp(lambda context: Legacy(context).to_client(), mods=[{}])"

_TOP = """
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import *
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

def trip(round):
    {trip}

def with_momentum():
    velocity = np.zeros(3)

    def step(round, weights):
        trip(round)
        velocity[:] = 0.5 * velocity + weights
        return velocity / 2

    return step

step = with_momentum()

class Stepping(strategy.FedAvg):
    def __init__(self):
        config = lambda round: {{"round": round, "salt": random.random()}}
        super().__init__(fraction_fit={share}, fraction_evaluate=0.5, on_fit_config_fn=config,
                         min_fit_clients={least}, min_available_clients={least})

    def aggregate_fit(self, round, results, failures):
        self.last = [proxy for proxy, _ in results]
        mean, metrics = super().aggregate_fit(round, results, failures)
        mean = mean and ndarrays_to_parameters([step(round, *parameters_to_ndarrays(mean))])
        return mean, metrics
"""
_MAIN = "app = ServerApp()\n\n@app.main()\ndef main(grid, context):\n"
_COMPONENTS = """
config = lambda context: ServerConfig(context.run_config["rounds"])
app = ServerApp(server_fn=lambda context: ServerAppComponents(config=config(context), {}))
"""
_WORKFLOW = """
    legacy = LegacyContext(context, ServerConfig(context.run_config["rounds"]), Stepping())
    DefaultWorkflow({})(grid, legacy)
    note("results", str(legacy.history))
"""
_OWN_LOOP = """
    weights, rounds = model(np.random.rand(3)), context.run_config["rounds"]
    for round in {}:
        while len(nodes := grid.get_node_ids()) < LEAST:
            time.sleep(0.1)
        nodes = random.sample(nodes, max(LEAST, int(SHARE * len(nodes))))
        config = ConfigRecord(dict([("server-round", round), ("salt", random.random())]))
        content = RecordDict(dict(arrays=weights, config=config))
        replies = grid.send_and_receive([Message(content, node, "train") for node in nodes])
        if updates := [r.content["arrays"]["w"].numpy() for r in replies if r.has_content()]:
            weights = model(step(round, np.mean(updates, 0)))
    context.state["arrays"] = weights
"""
_SERVERS = {
    "start": _MAIN
    + """
    class Stepping(FedAvg):
        def aggregate_train(self, round, replies):
            mean, metrics = super().aggregate_train(round, replies)
            return mean and model(step(round, mean["w"].numpy())), metrics

    strategy = Stepping(SHARE, 0, LEAST, min_available_nodes=LEAST)
    strategy.start(grid, model(), context.run_config["rounds"])
""",
    "legacy": _COMPONENTS.format("strategy=Stepping()"),
    "subclass": """
class TakingTurns(SimpleClientManager):
    turn = 0

    def sample(self, num_clients, min_num_clients=None, criterion=None):
        self.turn += 1
        return super().sample(num_clients, min_num_clients)[:: 1 if self.turn % 2 else -1]

class Decaying(Server):
    rate = 1.0

    def fit_round(self, server_round, timeout):
        self.rate = rate = 0.9 * self.rate
        mean, _, results = super().fit_round(server_round, timeout)
        scaled = mean and ndarrays_to_parameters([rate * parameters_to_ndarrays(mean)[0]])
        return scaled, {"rate": rate, "turn": self.client_manager().turn}, results

    def evaluate_round(self, server_round, timeout):
        result = super().evaluate_round(server_round, timeout)
        trip(-server_round)
        return result
"""
    + _COMPONENTS.format("server=Decaying(client_manager=TakingTurns(), strategy=Stepping())"),
    "workflow": _MAIN + _WORKFLOW.format(""),
    "secagg": _MAIN + _WORKFLOW.format("SecAggPlusWorkflow(1.0, 2, max_weight=1)"),
    "resumable": f"import umbel\n{_MAIN}" + _OWN_LOOP.format("umbel.resumable(context, rounds)"),
    "own loop": _MAIN + _OWN_LOOP.format("range(1, rounds + 1)"),
}


def app_with(make_app, server, *, trip="pass", share=0.6, least=2):
    """`server` is a key of `_SERVERS`, and `trip` is a line of code that sees `round`."""
    client = CLIENT
    if server in ("legacy", "subclass", "workflow", "secagg"):
        client += _LEGACY_APP.format("secaggplus_mod" if server == "secagg" else "")
    top = _TOP.format(trip=trip, share=share, least=least) + f"SHARE, LEAST = {share}, {least}\n"
    return make_app(client=textwrap.dedent(client), server=top + _SERVERS[server])
