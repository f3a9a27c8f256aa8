"""Lists the functions in which Flower aggregates, and replaces each with its guarded version."""

import functools
import sys
from collections.abc import Callable, Iterator
from importlib import import_module

from flwr.server import strategy as legacy_strategies
from flwr.serverapp import strategy as strategies
from flwr.serverapp.strategy import FedAvg, fedavg, strategy_utils

from umbel.flower.patches.aggregation import legacy_api, message_api
from umbel.flower.patches.aggregation.interface import AggregationScreen
from umbel.flower.patches.aggregation.invoke import Function
from umbel.flower.patches.privacy import is_privacy_wrapper

_Guard = Callable[[AggregationScreen, Function], Function]


def patch_aggregation(screen: AggregationScreen) -> None:
    """Have `screen` check all replies that Flower aggregates in this process.

    Call this before the app is imported, since the app may import Flower's functions by name.
    """
    for owner, name, guard in guarded_names():
        replace_everywhere(owner, name, guard(screen, getattr(owner, name)))


def replace_everywhere(owner: object, name: str, replacement: Function) -> None:
    """Replace a method, or a function in each of the strategies' modules that has imported it."""
    stock, packages = getattr(owner, name), (strategies.__name__, legacy_strategies.__name__)
    functools.update_wrapper(replacement, stock)
    modules = (module for path, module in sys.modules.items() if path.startswith(packages))
    for holder in [owner] if isinstance(owner, type) else modules:
        if vars(holder).get(name) is stock:
            setattr(holder, name, replacement)


def guarded_names() -> Iterator[tuple[object, str, _Guard]]:
    """Yield the class or module, the name and the guard of each function that is replaced."""
    methods = (
        (strategies, message_api.guard_method, "aggregate_train"),
        (legacy_strategies, legacy_api.guard_method, "aggregate_fit"),
    )
    for package, guard, training in methods:
        kinds = (kind for kind in vars(package).values() if isinstance(kind, type))
        for kind in (kind for kind in kinds if kind is not package.Strategy):
            if training in vars(kind):
                yield kind, training, functools.partial(guard, is_training=True)
            if "aggregate_evaluate" in vars(kind) and not is_privacy_wrapper(kind):
                yield kind, "aggregate_evaluate", functools.partial(guard, is_training=False)
    yield FedAvg, "_check_and_log_replies", message_api.guard_check
    yield fedavg, "validate_message_reply_consistency", message_api.guard_validation
    yield strategy_utils, "aggregate_arrayrecords", message_api.guard_arrays_mean
    yield strategy_utils, "aggregate_metricrecords", message_api.guard_metrics_mean
    averages = import_module("flwr.server.strategy.aggregate")
    yield averages, "aggregate_inplace", legacy_api.guard_results_mean
    for name in ("aggregate", "aggregate_median", "aggregate_trimmed_avg", "aggregate_krum"):
        yield averages, name, legacy_api.guard_ndarrays_mean
    yield averages, "aggregate_bulyan", legacy_api.guard_bulyan
    yield averages, "weighted_loss_avg", legacy_api.guard_loss_mean
