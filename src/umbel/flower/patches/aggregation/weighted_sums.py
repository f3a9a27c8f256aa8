"""Has the strategies that need only a weighted sum of the replies take it from the present fold.

Flower's own code still averages the arrays that the fold leaves to it.
"""

from contextvars import ContextVar
from dataclasses import replace
from importlib import import_module
from typing import Any

from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from flwr.common import Parameters
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as strategies
from flwr.serverapp.strategy import strategy_utils
from numpy.typing import NDArray

from umbel.flower.codec.content import arrays_in, metrics_in
from umbel.flower.codec.fold import present_fold
from umbel.flower.codec.legacy import SpilledTensors, tensors_of
from umbel.flower.codec.partial_sum import WeightedReply
from umbel.flower.codec.spill import MIN_BYTES, Extent, extent_of
from umbel.flower.patches.aggregation.install import replace_everywhere
from umbel.flower.patches.aggregation.invoke import Function
from umbel.flower.patches.records import new_record

_NAMES = ("Strategy", "FedAvg", "FedAvgM", "FedAdagrad", "FedAdam", "FedYogi")
_SUMMING = {
    "aggregate_train": {getattr(strategies, name) for name in _NAMES},
    "aggregate_fit": {getattr(legacy, name) for name in (*_NAMES, "FaultTolerantFedAvg")},
}
"""For each API's method, the classes whose version of it reads no single reply's arrays."""

_legacy_means: ContextVar[dict[str, NDArray[Any]]] = ContextVar("legacy_means")


def needs_only_sum(strategy: object) -> bool:
    """Whether all of a strategy's aggregation is Flower's, and goes through one weighted mean."""
    method = "aggregate_train" if hasattr(strategy, "aggregate_train") else "aggregate_fit"
    owners = {kind for kind in type(strategy).__mro__ if method in vars(kind)}
    is_replaced = method in getattr(strategy, "__dict__", {})
    return bool(owners) and owners <= _SUMMING[method] and not is_replaced


def patch_weighted_sums() -> None:
    """Install the patches. Call this before `patch_aggregation`, so that screening comes first."""
    averages = import_module("flwr.server.strategy.aggregate")
    for owner, name, patch in (
        (strategy_utils, "aggregate_arrayrecords", _arrays_mean),
        (legacy.FedAvg, "aggregate_fit", _without_folded),
        (legacy.FedAvgM, "aggregate_fit", _without_folded),
        (legacy.FaultTolerantFedAvg, "aggregate_fit", _without_folded),
        (averages, "aggregate", _with_folded),
        (averages, "aggregate_inplace", _with_folded),
    ):
        replace_everywhere(owner, name, patch(getattr(owner, name)))


def _arrays_mean(stock: Function) -> Function:
    def mean(records: list[RecordDict], weighting_metric_name: str) -> Any:
        fold, key = present_fold.get(), weighting_metric_name
        arrays = [[*arrays_in(content).values()] for content in records] if fold else []
        if not fold or not records or any(len(found) != 1 for found in arrays):
            return stock(records, key)
        models = [model for (model,) in arrays]
        if not any(len(_data_of(array)) >= MIN_BYTES for array in models[0].values()):
            return stock(records, key)
        weights: list[Any] = [metrics_in(content).get(key) for content in records]
        means = fold.means(
            [
                WeightedReply(weight, {name: _data_of(array) for name, array in model.items()})
                for weight, model in zip(weights, models, strict=True)
            ]
        )
        if not means:
            return stock(records, key)
        names = dict.fromkeys(name for model in models for name in model)
        rest = {}
        if len(means) < len(names):
            pairs = zip(weights, models, strict=True)
            rest = stock([_content(key, weight, model, means) for weight, model in pairs], key)
        return ArrayRecord({n: Array(means[n]) if n in means else rest[n] for n in names})

    return mean


def _content(key: str, weight: Any, model: ArrayRecord, without: dict[str, Any]) -> RecordDict:
    rest = new_record(ArrayRecord, {name: a for name, a in model.items() if name not in without})
    metrics = new_record(MetricRecord, {key: weight})
    return new_record(RecordDict, {"arrays": rest, "metrics": metrics})


def _without_folded(stock: Function) -> Function:
    """Patch a legacy `aggregate_fit`, which may read all arrays before it asks for their mean."""

    def aggregate_fit(self: Any, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        fold = present_fold.get()
        models = [tensors_of(result.parameters) for _, result in results] if fold else []
        terms = [
            WeightedReply(
                result.num_examples, {name: _data_of(tensor) for name, tensor in model.items()}
            )
            for (_, result), model in zip(results, models, strict=False)
        ]
        if not (fold and terms and (means := fold.means(terms))):
            return stock(self, server_round, results, failures)
        lightened = []
        for (proxy, result), model in zip(results, models, strict=True):
            rest = SpilledTensors(tensor for name, tensor in model.items() if name not in means)
            parameters = Parameters(rest, result.parameters.tensor_type)
            lightened.append((proxy, replace(result, parameters=parameters)))
        token = _legacy_means.set(means)
        try:
            return stock(self, server_round, lightened, failures)
        finally:
            _legacy_means.reset(token)

    return aggregate_fit


def _with_folded(stock: Function) -> Function:
    """Patch a legacy averaging function, to put back what `_without_folded` has taken out."""

    def mean(results: list[Any]) -> Any:
        arrays, means = stock(results), _legacy_means.get({})
        for position in list(means):  # once only: the app's function for metrics may call this too
            arrays.insert(int(position), means.pop(position))
        return arrays

    return mean


def _data_of(array: Array | bytes) -> bytes | Extent:
    return (extent_of(array) or array.data) if isinstance(array, Array) else array
