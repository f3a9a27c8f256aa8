"""The guards for the strategies and the functions of `flwr.server.strategy`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from umbel.flower.app.identity import client_of
from umbel.flower.app.strategies import LEGACY_WEIGHT_KEY
from umbel.flower.codec.legacy import tensors_of
from umbel.flower.codec.updates import Update
from umbel.flower.patches.aggregation.interface import (
    AggregationScreen,
    AggregationSpec,
    NothingToAverageError,
)
from umbel.flower.patches.aggregation.invoke import (
    Function,
    Scope,
    admit,
    run_average,
    run_strategy,
    run_training,
    scope,
    spec_of,
)

_LEGACY_MEAN = AggregationSpec(
    is_training=True, weight_key=LEGACY_WEIGHT_KEY, compares_arrays=True, is_legacy=True
)


def _legacy_updates(
    screen: AggregationScreen, results: Sequence[tuple[Any, Any]], *, is_training: bool
) -> dict[int, Update]:
    """Read results as updates. A result with no node's proxy is the app's own, and is skipped."""
    return {
        index: Update(
            client,
            result.num_examples,
            result.metrics,
            {"": screen.reader.tensors(tensors_of(result.parameters))} if is_training else {},
        )
        for index, (proxy, result) in enumerate(results)
        if (client := client_of(getattr(proxy, "node_id", 0))) >= 0
    }


def guard_method(screen: AggregationScreen, stock: Function, *, is_training: bool) -> Function:
    """Guard a strategy's `aggregate_fit` or `aggregate_evaluate`."""

    def aggregate(self: Any, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        if scope.get() is Scope.STRATEGY:
            return stock(self, server_round, results, failures)
        updates = _legacy_updates(screen, results, is_training=is_training)
        screened = admit(screen, updates, spec_of(self, is_training=is_training, is_legacy=True))
        passed = screened.accepted(results)
        failed = [*failures, *(ValueError(fault.reason) for fault in screened.faults.values())]
        senders = {id(update.metrics): update.client for update in updates.values()}
        del updates  # a DP wrapper replaces the arrays, and the old ones must then be freed

        def guard_metrics(combine: Function) -> Function:
            return lambda pairs: screen.combine_metrics(
                [(senders.get(id(metrics)), metrics) for _, metrics in pairs],
                lambda indices: combine([pairs[index] for index in indices]),
            )

        run = functools.partial(
            run_strategy,
            screen,
            self,
            lambda: stock(self, server_round, passed, failed),
            len(passed),
            "fit_metrics_aggregation_fn" if is_training else "evaluate_metrics_aggregation_fn",
            guard_metrics,
        )
        return run_training(screen, self, run, screened) if is_training and results else run()

    return aggregate


def guard_results_mean(screen: AggregationScreen, stock: Function) -> Function:
    """Guard `aggregate_inplace`, which takes the same results as a strategy does."""

    def mean(results: list[Any]) -> Any:
        read_updates = functools.partial(_legacy_updates, screen, results, is_training=True)
        return run_average(screen, results, read_updates, _LEGACY_MEAN, stock)

    return mean


def guard_ndarrays_mean(
    screen: AggregationScreen, stock: Function, spec: AggregationSpec = _LEGACY_MEAN
) -> Function:
    """Guard a function that takes bare numpy arrays. Those that no client has sent pass."""

    def mean(results: list[Any], *args: Any, **kwargs: Any) -> Any:
        def read_updates() -> dict[int, Update]:
            named = ({str(key): array for key, array in enumerate(arrays)} for arrays, _ in results)
            updates = [
                Update(-1, count, {}, {"": screen.reader.tensors(arrays)})
                for arrays, (_, count) in zip(named, results, strict=True)
            ]
            return screen.identify_senders(updates)

        return run_average(screen, results, read_updates, spec, lambda r: stock(r, *args, **kwargs))

    return mean


def guard_bulyan(screen: AggregationScreen, stock: Function) -> Function:
    """Guard `aggregate_bulyan`, which needs 4f + 3 results for f malicious clients.

    It recognizes Krum as its rule by identity, so it must be given the guarded Krum, which its own
    module now holds.
    """

    def aggregate(
        results: list[Any], num_malicious: int, aggregation_rule: Function, **more: Any
    ) -> Any:
        if len(results) < 4 * num_malicious + 3:
            raise NothingToAverageError(
                f"Bulyan needs {4 * num_malicious + 3} usable replies, and has {len(results)}"
            )
        krum = stock.__globals__["aggregate_krum"]
        rule = krum if aggregation_rule is krum.__wrapped__ else aggregation_rule
        return stock(results, num_malicious, rule, **more)

    spec = _LEGACY_MEAN._replace(withstands_outliers=True, keeps_empty=True)
    return guard_ndarrays_mean(screen, aggregate, spec)


def guard_loss_mean(_screen: AggregationScreen, stock: Function) -> Function:
    """Guard `weighted_loss_avg`. Apps also give it other metrics, and arrays of them."""

    def mean(results: list[tuple[int, Any]]) -> Any:
        counted = [(count, loss) for count, loss in results if count]
        finite = [(count, loss) for count, loss in counted if np.ndim(loss) or math.isfinite(loss)]
        return stock(finite or counted) if counted or not results else math.nan

    return mean
