"""The guards for the strategies and the functions of `flwr.server.strategy`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from umbel.flower.app.identity import client_of
from umbel.flower.app.strategies import LEGACY_WEIGHT_KEY
from umbel.flower.codec.updates import Update
from umbel.flower.patches.aggregation.intake import (
    Gate,
    Intake,
    NothingToAverageError,
)
from umbel.flower.patches.aggregation.running import (
    Function,
    Scope,
    admit,
    intake_of,
    run_average,
    run_strategy,
    run_training,
    scope,
)
from umbel.flower.patches.legacy_server import tensors_of

_LEGACY_MEAN = Intake(
    is_training=True, weight_key=LEGACY_WEIGHT_KEY, compares_arrays=True, is_legacy=True
)


def _legacy_updates(
    gate: Gate, results: Sequence[tuple[Any, Any]], *, is_training: bool
) -> dict[int, Update]:
    """A result without a proxy of one of the nodes is the app's own, and is left alone."""
    return {
        index: Update(
            client,
            result.num_examples,
            result.metrics,
            {"": gate.examiner.tensors(tensors_of(result.parameters))} if is_training else {},
        )
        for index, (proxy, result) in enumerate(results)
        if (client := client_of(getattr(proxy, "node_id", 0))) >= 0
    }


def guard_method(gate: Gate, stock: Function, *, is_training: bool) -> Function:
    """For a strategy's `aggregate_fit` or `aggregate_evaluate`."""

    def aggregate(self: Any, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        if scope.get() is Scope.STRATEGY:
            return stock(self, server_round, results, failures)
        updates = _legacy_updates(gate, results, is_training=is_training)
        verdict = admit(gate, updates, intake_of(self, is_training=is_training, is_legacy=True))
        passed = verdict.survivors(results)
        failed = [*failures, *(ValueError(fault.reason) for fault in verdict.faults.values())]
        senders = {id(update.metrics): update.client for update in updates.values()}
        del updates  # a wrapper replaces the arrays, which must then be freed

        def guard_metrics(combine: Function) -> Function:
            return lambda pairs: gate.combine_metrics(
                [(senders.get(id(metrics)), metrics) for _, metrics in pairs],
                lambda indices: combine([pairs[index] for index in indices]),
            )

        run = functools.partial(
            run_strategy,
            gate,
            self,
            lambda: stock(self, server_round, passed, failed),
            len(passed),
            "fit_metrics_aggregation_fn" if is_training else "evaluate_metrics_aggregation_fn",
            guard_metrics,
        )
        return run_training(gate, self, run, verdict) if is_training and results else run()

    return aggregate


def guard_results_mean(gate: Gate, stock: Function) -> Function:
    """For `aggregate_inplace`, which takes the results as a strategy does."""

    def mean(results: list[Any]) -> Any:
        examine = functools.partial(_legacy_updates, gate, results, is_training=True)
        return run_average(gate, results, examine, _LEGACY_MEAN, stock)

    return mean


def guard_ndarrays_mean(gate: Gate, stock: Function, intake: Intake = _LEGACY_MEAN) -> Function:
    """For the functions that take bare arrays. Those that no client has sent are left alone."""

    def mean(results: list[Any], *args: Any, **kwargs: Any) -> Any:
        def examine() -> dict[int, Update]:
            named = ({str(key): array for key, array in enumerate(arrays)} for arrays, _ in results)
            updates = [
                Update(-1, count, {}, {"": gate.examiner.tensors(arrays)})
                for arrays, (_, count) in zip(named, results, strict=True)
            ]
            return gate.trace(updates)

        return run_average(gate, results, examine, intake, lambda r: stock(r, *args, **kwargs))

    return mean


def guard_bulyan(gate: Gate, stock: Function) -> Function:
    """For `aggregate_bulyan`, which needs 4f + 3 results, and knows its rule by identity."""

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

    intake = _LEGACY_MEAN._replace(withstands_outliers=True, keeps_empty=True)
    return guard_ndarrays_mean(gate, aggregate, intake)


def guard_loss_mean(_gate: Gate, stock: Function) -> Function:
    """For `weighted_loss_avg`. Apps also give it other metrics, and arrays of them."""

    def mean(results: list[tuple[int, Any]]) -> Any:
        counted = [(count, loss) for count, loss in results if count]
        finite = [(count, loss) for count, loss in counted if np.ndim(loss) or math.isfinite(loss)]
        return stock(finite or counted) if counted or not results else math.nan

    return mean
