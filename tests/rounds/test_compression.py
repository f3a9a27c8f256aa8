"""Each of Flower's strategies, on both APIs: it trains under --compress, or is refused."""

import numpy as np
import pytest
from flwr.common import ndarrays_to_parameters
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as modern

from tests.rounds.buffering.conftest import Federation
from tests.rounds.buffering.test_strategies import CASES, LEGACY, MODERN, others
from umbel.errors import InputError
from umbel.flower.calls import Call
from umbel.flower.codec.compression.client import compress_reply
from umbel.flower.codec.compression.model import ModelCodec
from umbel.flower.codec.compression.scheme import CompressionScheme
from umbel.flower.codec.compression.update import decompress_update
from umbel.flower.patches.internals import new_message
from umbel.flower.patches.privacy import is_privacy_wrapper
from umbel.runtime.compression import MessageCompressor

TARGET = np.random.default_rng(0).normal(size=(16, 16))
BY_COORDINATE = ("FedMedian", "FedTrimmedAvg", "Bulyan")


class CompressedFederation(Federation):
    """Each client moves a tenth of the way to the target, with noise of its own."""

    def __init__(self, bench):
        super().__init__(bench)
        self.records, noise = {}, np.random.default_rng(1)
        self.train = lambda _, values: [v + (noise.normal(TARGET, 0.3) - v) / 10 for v in values]

    def error(self, strategy, rounds, compress, model=None):
        """The distance that is left to the target, as a share of the first."""
        self._compressor = MessageCompressor(CompressionScheme.parse(compress), self.bench.tracker)
        strategy.fraction_evaluate = 0
        model = [0 * TARGET] if model is None else model
        (weights,) = self.run(strategy, rounds, clients=7, model=model, compress=compress)
        return np.linalg.norm(weights - TARGET) / np.linalg.norm(TARGET)

    def _answer(self, message):
        ((records, compression),) = self._compressor.compress([message])
        node, received = message.metadata.dst_node_id, ModelCodec().decompress(records)
        call = Call(node, message.metadata, None, (len(self.sent),), compression=compression)
        reply = super()._answer(new_message(message.metadata, received))
        reply, self.records[node] = compress_reply(
            reply, received, call, self.records.get(node, {})
        )
        return decompress_update(reply, message.content, compression.scheme)


@pytest.fixture
def federation(bench):
    return CompressedFederation(bench)


@pytest.mark.parametrize("compress", ["4bit", "top20%"])
@pytest.mark.parametrize(
    ("api", "name", "settings"), CASES, ids=[f"{a is legacy and 'legacy'}-{n}" for a, n, _ in CASES]
)
def test_strategy_converges_or_is_refused(federation, api, name, settings, compress):
    if "initial_parameters" in settings:
        settings = settings | {"initial_parameters": ndarrays_to_parameters([0 * TARGET])}
    if name in ("FedAdam", "FedYogi", "FedAdagrad"):
        settings = settings | {"eta": 0.3 if name == "FedAdagrad" else 0.07}
    if name == "QFedAvg":
        settings = settings | ({"q_param": 0} if api is legacy else {"q": 0.001})
    strategy = getattr(api, name)(**settings)
    if name in BY_COORDINATE and compress == "top20%":
        with pytest.raises(InputError, match=f"{name} drops the extremes.*use --compress 4bit"):
            federation.error(strategy, 1, compress)
        assert federation.sent == []
    else:
        assert federation.error(strategy, 25, compress) < 0.3
        is_slower = name == "QFedAvg" and compress == "top20%"
        assert ("shortens its steps" in federation.bench.notices) == is_slower


def wrapped(kind):
    settings = {"num_sampled_clients": 7, "noise_multiplier": 0.01}
    if kind.__name__ == "DPFedAvgFixed":
        settings["clip_norm"] = 10
    elif "Fixed" in kind.__name__:
        settings["clipping_norm"] = 10
    elif kind.__name__ != "DPFedAvgAdaptive":
        settings |= {"initial_clipping_norm": 10, "clip_norm_lr": 0.01}
    api = modern if issubclass(kind, modern.Strategy) else legacy
    return kind(api.FedAvg(fraction_evaluate=0), **settings)


@pytest.mark.parametrize("kind", others(modern, MODERN) + others(legacy, LEGACY))
def test_other_strategies_are_refused_unless_they_clip_on_the_server(federation, kind):
    name, model = kind.__name__, None
    if "ServerSide" in name:
        assert federation.error(wrapped(kind), 25, "top20%") < 0.3
        assert "cannot count on amplification by sampling" in federation.bench.notices
        return
    if is_privacy_wrapper(kind):
        strategy, reason = wrapped(kind), "a compressed update can exceed that norm"
    else:
        strategy, reason = kind(), "the model is not made of arrays of floats"
    if kind is legacy.FedAvgAndroid:
        model = strategy.ndarrays_to_parameters([np.zeros(300, np.float32)])
    with pytest.raises(InputError, match=reason):
        federation.error(strategy, 1, "8bit", model)


def test_top_is_refused_with_a_privacy_accountant(federation):
    strategy = wrapped(modern.DifferentialPrivacyServerSideFixedClipping)
    strategy.accountant = object()
    with pytest.raises(InputError, match="the privacy accountant does not count"):
        federation.error(strategy, 1, "top5%")


def test_outlier_that_was_screened_does_not_come_back_through_the_residual(federation):
    honest = federation.train

    def once_faulty(client, values):
        (weights,) = honest(client, values)
        weights[0, :8] += 1e7 * np.arange(8) * (len(federation.sent) == 10)
        return [weights]

    federation.train = once_faulty
    assert federation.error(modern.FedAvg(), 25, "top20%") < 0.3
    assert len(federation.bench.dropped) == 1


@pytest.mark.parametrize("goes_on", [False, True])
def test_residuals_reach_a_second_loop_only_if_it_goes_on_with_the_same_model(federation, goes_on):
    federation.error(modern.FedAvg(), 1, "top5%")
    (trained,) = federation.adapter.arrays.to_numpy_ndarrays()
    federation.train, start = lambda _, values: values, trained if goes_on else TARGET
    federation.error(modern.FedAvg(), 1, "top5%", [start])
    assert np.allclose(*federation.adapter.arrays.to_numpy_ndarrays(), start) != goes_on
