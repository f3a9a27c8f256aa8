"""Every strategy that comes with Flower, on both APIs: it trains under --buffer, or is refused."""

from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.common import ndarrays_to_parameters
from flwr.server import Server
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as modern

from umbel.errors import InputError
from umbel.flower.patches.privacy import is_privacy_wrapper

FIRST = {"initial_parameters": ndarrays_to_parameters([np.zeros(3)])}
ADAPTIVE = {"eta": 0.05}
MODERN = {
    **{name: {} for name in ("FedAvg", "FedMedian", "FedTrimmedAvg")},
    **dict.fromkeys(("FedAdam", "FedYogi"), ADAPTIVE),
    "FedAdagrad": {"eta": 0.2},
    "FedAvgM": {"server_momentum": 0.5},
    "FedProx": {"proximal_mu": 0.1},
    "QFedAvg": {"client_learning_rate": 0.1},
    "Krum": {"num_malicious_nodes": 1},
    "MultiKrum": {"num_malicious_nodes": 1, "num_nodes_to_select": 3},
    "Bulyan": {"num_malicious_nodes": 1},
}
LEGACY = {
    **{name: {} for name in ("FedAvg", "FedMedian", "FedTrimmedAvg", "FaultTolerantFedAvg")},
    **dict.fromkeys(("FedAdam", "FedYogi"), FIRST | ADAPTIVE),
    "FedAdagrad": FIRST | {"eta": 0.2},
    "FedOpt": FIRST,
    "FedAvgM": FIRST | {"server_momentum": 0.5},
    "FedProx": {"proximal_mu": 0.1},
    "QFedAvg": {"evaluate_fn": lambda *_: (1.0, {})},
    "Krum": {"num_malicious_clients": 1},
    "Bulyan": {"num_malicious_clients": 1, "to_keep": 0},
}
CASES = [(modern, name, MODERN[name]) for name in MODERN]
CASES += [(legacy, name, LEGACY[name]) for name in LEGACY]


def others(api, trainable):
    kinds = [getattr(api, name) for name in api.__all__ if name not in trainable]
    return [k for k in kinds if isinstance(k, type) and k.__name__ not in ("Strategy", "Result")]


@pytest.mark.parametrize(
    ("api", "name", "settings"), CASES, ids=[f"{a is legacy and 'legacy'}-{n}" for a, n, _ in CASES]
)
def test_strategy_converges_on_stale_updates_as_it_does_on_fresh_ones(
    federation, api, name, settings
):
    strategy = getattr(api, name)(fraction_evaluate=0, **settings)
    strategy.min_evaluate_clients = 0
    (weights,) = federation.run(strategy, 60, clients=12, buffer=7)
    assert weights == pytest.approx(1.05, abs=0.08)
    assert {len(finished.participants) for finished in federation.rounds} == {7}
    assert max(max(finished.staleness) for finished in federation.rounds) >= 2


@pytest.mark.parametrize("api", [modern, legacy])
def test_buffer_of_all_clients_gives_the_bits_of_an_unbuffered_run(federation, api):
    expected = federation.run(api.FedAvg(fraction_evaluate=0), 4)
    assert np.array_equal(federation.run(api.FedAvg(), 4, buffer=8), expected)


@pytest.mark.parametrize("kind", others(modern, MODERN) + others(legacy, LEGACY))
def test_each_other_strategy_is_refused_before_anything_is_sent(federation, kind):
    model, reason = None, "XGBoost's trees"
    if is_privacy_wrapper(kind):
        strategy, reason = kind.__new__(kind), f"{kind.__name__} scales its noise"
    elif kind is legacy.FedAvgAndroid:
        strategy, reason = kind(), "no arrays of floats in numpy's format"
        model = strategy.ndarrays_to_parameters([np.zeros(3, np.float32)])
    else:
        strategy = kind()
    with pytest.raises(InputError, match=f"--buffer cannot be used: .*{reason}"):
        federation.run(strategy, 2, buffer=2, model=model)
    assert federation.sent == []


@pytest.mark.parametrize(
    ("strategy", "needed"),
    [
        (modern.Bulyan(num_malicious_nodes=1), 7),
        (legacy.Bulyan(num_malicious_clients=1, to_keep=0), 7),
        (modern.Krum(num_malicious_nodes=1), 5),
        (modern.MultiKrum(num_malicious_nodes=1, num_nodes_to_select=5), 6),
        (legacy.Krum(num_clients_to_keep=5), 5),
    ],
)
def test_buffer_below_what_the_strategy_needs_is_refused(federation, strategy, needed):
    with pytest.raises(InputError, match=f"needs {needed} replies .* give --buffer {needed} or"):
        federation.run(strategy, 2, buffer=needed - 1)


def test_robust_mean_that_would_leave_nothing_out_is_warned_of(federation):
    federation.run(modern.FedTrimmedAvg(beta=0.2), 1, buffer=4)
    assert "fewer than 5 replies, so with --buffer 4 it is a plain mean" in federation.bench.notices


@pytest.mark.parametrize(("size", "rate"), [(2, 0.05), (6, 0.14)])
def test_momentum_that_would_diverge_is_refused_and_the_advised_rate_converges(
    federation, size, rate
):
    def run(rounds, size, **settings):
        strategy = modern.FedAvgM(fraction_evaluate=0, server_momentum=0.9, **settings)
        return federation.run(strategy, rounds, clients=12, buffer=size)

    with pytest.raises(InputError, match=f"of 0.9 .* set server_learning_rate to {rate}$"):
        run(1, size)
    assert federation.sent == []
    assert run(100, size, server_learning_rate=rate)[0] == pytest.approx(1.05, abs=0.08)
    run(1, 12)  # nothing is stale


@pytest.mark.parametrize("phase", ["train", "evaluate"])
def test_several_messages_to_one_client_are_refused(federation, phase):
    strategy = modern.FedAvg()
    configure = getattr(strategy, f"configure_{phase}")
    setattr(strategy, f"configure_{phase}", lambda *given: [*configure(*given), *configure(*given)])
    with pytest.raises(InputError, match=f"several messages to {phase} in one round"):
        federation.run(strategy, 2, buffer=2)


def test_proxies_of_the_apps_own_are_refused(federation):
    class Wrapping(legacy.FedAvg):
        def configure_fit(self, **given):
            return [(SimpleNamespace(cid=p.cid), ins) for p, ins in super().configure_fit(**given)]

    with pytest.raises(InputError, match="through proxies of the app's own class"):
        federation.run(Wrapping(), 2, buffer=2)
    assert federation.sent == []


def test_buffer_above_the_clients_in_flight_is_refused(federation):
    with pytest.raises(InputError, match="--buffer is 5, but the strategy trains only 4 clients"):
        federation.run(modern.FedAvg(fraction_train=0.5), 2, buffer=5)
    assert federation.sent == []


def test_model_of_bytes_or_integers_is_refused(federation):
    with pytest.raises(InputError, match="no arrays of floats"):
        federation.run(modern.FedAvg(), 2, buffer=2, model=[np.frombuffer(b"trees", np.uint8)])


def test_phase_of_the_apps_own_and_a_wrapped_grid_are_refused(federation):
    class Own(Server):
        def evaluate_round(self, server_round, timeout):
            return None

    with pytest.raises(InputError, match="own fit_round, evaluate_round or workflow"):
        federation.run(legacy.FedAvg(), 2, buffer=2, server=Own)
    federation.wrap = lambda grid: [grid]
    with pytest.raises(InputError, match="wraps its Grid in list"):
        federation.run(modern.FedAvg(), 2, buffer=2)


def test_strategy_that_sends_other_weights_than_its_model_is_refused(federation):
    class Clustered(modern.FedAvg):
        def configure_train(self, number, arrays, config, grid):
            for message in super().configure_train(number, arrays, config, grid):
                content = RecordDict({"arrays": ArrayRecord([np.random.rand(3)])})
                yield Message(content, message.metadata.dst_node_id, "train")

    with pytest.raises(InputError, match="other weights than those of its model"):
        federation.run(Clustered(), 2, buffer=2)


class Stepping(modern.FedAvg):
    """Adds a share of the mean reply to another of its model."""

    def __init__(self, of_model, of_mean):
        super().__init__()
        self.shares = of_model, of_mean

    def configure_train(self, number, arrays, config, grid):
        self.model = arrays["0"].numpy()
        return super().configure_train(number, arrays, config, grid)

    def aggregate_train(self, number, replies):
        mean = np.mean([reply.content["arrays"]["0"].numpy() for reply in replies], 0)
        return ArrayRecord({"0": Array(np.dot(self.shares, [self.model, mean]))}), None


@pytest.mark.parametrize("first", [0.0, 0.9])
def test_replies_that_are_differences_are_refused_and_an_own_mean_is_not(federation, first):
    (weights,) = federation.run(Stepping(0.3, 0.7), 30, buffer=3, model=[np.full(3, first)])
    assert weights == pytest.approx(1.03, abs=0.03)
    federation.train = lambda client, values: [values[0] / 10]
    federation.run(Stepping(0.9, 0.1), 3, buffer=3, model=[np.full(3, first)])
    federation.train = lambda client, values: [(1 - values[0]) / 2]
    with pytest.raises(InputError, match="takes the replies for something else than trained"):
        federation.run(Stepping(1, 1), 2, buffer=3, model=[np.full(3, first)])
