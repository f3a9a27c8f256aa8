"""Workers add up the replies for the strategies that need only their weighted sum."""

import json
from pathlib import Path

import pytest
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as strategies

from tests.apps import fleet_file, run_umbel
from umbel.flower.patches.aggregation.weighted_sums import needs_only_sum

IN_WORKERS = """
    from umbel.simulation.pool.worker import manager

    manager.MIN_CORES_FOR_SUMS = 1
"""
UPDATE = """
def updated(arrays, client):
    rng = np.random.default_rng(client)
    return [a + (client if a.dtype.kind == "i" else rng.random(a.shape, a.dtype)) for a in arrays]
"""
CLIENT = f"""
from flwr.client import NumPyClient
{UPDATE}
class Client(NumPyClient):
    def __init__(self, context):
        self.number = context.node_config["partition-id"]

    def fit(self, parameters, config):
        return updated(parameters, self.number), 1 + self.number, {{}}

legacy = ClientApp(client_fn=lambda context: Client(context).to_client())
app = ClientApp()

@app.train()
def train(message, context):
    if "arrays" not in message.content:
        return legacy(message, context)
    client = context.node_config["partition-id"]
    arrays = ArrayRecord(updated(message.content["arrays"].to_numpy_ndarrays(), client))
    metrics = MetricRecord({{"num-examples": 1 + client}})
    return Message(RecordDict({{"arrays": arrays, "metrics": metrics}}), reply_to=message)
"""
# Each strategy runs as it is, and as a subclass whose own method keeps it from being folded.
EVERY_STRATEGY = """
    import io
    from flwr.common import ndarrays_to_parameters
    from flwr.server import LegacyContext, ServerConfig, strategy as legacy
    from flwr.server.workflow import DefaultWorkflow
    from flwr.serverapp import strategy as strategies
    from umbel.flower.codec.spill import Extent

    first = [np.ones(2, "f4"), np.ones((30, 20), "f4"), np.arange(400), np.ones(300)]
    read, reads = Extent.read, []
    Extent.read = lambda extent: reads.append(len(extent)) or read(extent)
    sizes_of_arrays = {128 + array.nbytes for array in first}

    def unfolded(kind, method):
        return type("Own", (kind,), {method: lambda *args: getattr(kind, method)(*args)})

    def on_messages(kind):
        return kind(fraction_evaluate=0).start(grid, ArrayRecord(first), 2).arrays

    def on_legacy(kind, **options):
        parameters = ndarrays_to_parameters(first)
        strategy = kind(fraction_evaluate=0, initial_parameters=parameters, **options)
        DefaultWorkflow()(grid, own := LegacyContext(context, ServerConfig(2), strategy))
        return own.state["parameters"]

    names = ["FedAvg", "FedAvgM", "FedAdam", "FedAdagrad", "FedYogi"]
    runs = [(on_messages, getattr(strategies, name), {}) for name in [*names, "FedProx"]]
    runs += [(on_legacy, getattr(legacy, name), {}) for name in [*names, "FaultTolerantFedAvg"]]
    for run, kind, options in [*runs, (on_legacy, legacy.FedAvg, {"inplace": False})]:
        reads.clear()
        ours = [np.load(io.BytesIO(a.data)) for a in run(kind, **options).values()]
        note("reads", [size for size in reads if size in sizes_of_arrays])
        method = "aggregate_train" if run is on_messages else "aggregate_fit"
        stock = run(unfolded(kind, method), **options)
        stock = [np.load(io.BytesIO(a.data)) for a in stock.values()]
        for index, (one, other) in enumerate(zip(ours, stock, strict=True)):
            np.testing.assert_allclose(one, other, rtol=1e-5 if index else 0, strict=True)
        note("compared", bool((ours[1] != stock[1]).any()))
"""
NOISY = """
    weights = (weights + np.random.rand(len(weights))).astype("f4")
    metrics["num-examples"] = 1 + client * client
"""
MAIN = """
    crash_once("server")
    {strategy}(1.0, 0.0).start(grid, model(np.ones(5000, "f4")), 3)
"""
TWO_SLOW = """
format = 1
device = [
    { name = "quick", count = 10, compute = "1ms" },
    { name = "slow", count = 2, compute = "1s" },
]
"""
OWN = """type("Own", (FedAvg,), dict(aggregate_train=lambda *a: FedAvg.aggregate_train(*a)))"""


def test_fedavg_family_gives_flowers_result_without_reading_the_float_arrays(make_app):
    app = make_app(client=CLIENT, main=IN_WORKERS + EVERY_STRATEGY)
    app.simulate(5)
    assert len(app.notes("compared")) == 13
    assert any(app.notes("compared"))
    integers_only = [128 + 400 * 8] * 5
    # Their first mean makes floats of them. The legacy sum in place zeroes them, and screening
    # then reads the next round's replies as suspects.
    assert app.notes("reads").count(integers_only) == 12


def test_only_flowers_own_weighted_means_are_folded():
    class Sampling(strategies.FedAdam):
        def configure_train(self, *args): ...

    class Own(strategies.FedAvg):
        def aggregate_train(self, *args): ...

    class Mixed(strategies.FedAdam, Own): ...

    replaced = strategies.FedAvg()
    replaced.aggregate_train = print
    private = strategies.DifferentialPrivacyServerSideFixedClipping(strategies.FedAvg(), 1, 1, 2)
    assert needs_only_sum(Sampling())
    assert needs_only_sum(legacy.FedProx(proximal_mu=1))
    others = [strategies.MultiKrum(), strategies.FedMedian(), legacy.Krum(), legacy.QFedAvg()]
    assert not any(map(needs_only_sum, [Own(), Mixed(), replaced, private, *others]))


def test_late_replies_outliers_and_dead_workers_leave_the_bits_of_a_run_without_sums(make_app):
    train = f"""{NOISY}
    if client == 2:
        weights *= 1e12
    if (round, client) == (2, 7) and notes("deadly") and first_time("death"):
        os.kill(os.getpid(), signal.SIGKILL)
    """
    app = make_app(train=train, main=IN_WORKERS + MAIN.format(strategy="FedAvg"))
    app.note("unbroken")
    fleet = fleet_file(TWO_SLOW)
    flags = ("--fleet", fleet, "--deadline", "5s", "--debug", "--json")
    without_sums = json.loads(run_umbel("simulate", app.path, *flags).stdout)
    app.note("deadly")
    result = app.simulate(fleet=fleet, deadline="5s")
    assert result.weights_sha256 == without_sums["weights_sha256"]
    assert [len(finished.late) for finished in result.rounds] == [2] * 3
    assert app.final_failures() == [(number, 2, "screened") for number in (1, 2, 3)]
    assert any(failure.retried for failure in app.observer.failures)


@pytest.mark.parametrize("began_folded", [True, False])
def test_resumed_run_keeps_the_arithmetic_that_it_began_with(make_app, began_folded):
    flowers = make_app(train=NOISY, main=MAIN.format(strategy=OWN))
    flowers.note("unbroken")
    app = make_app(train=NOISY, main=MAIN.format(strategy="FedAvg"))
    assert run_umbel("simulate", app.path, "--clients", 6, "--out", "run").returncode
    if not began_folded:
        manifest = json.loads(Path("run/run.json").read_text())
        del manifest["folds"]
        Path("run/run.json").write_text(json.dumps(manifest))
    resumed = app.simulate(6, out="run", resume=True)
    assert (resumed.weights_sha256 == flowers.simulate(6).weights_sha256) != began_folded
