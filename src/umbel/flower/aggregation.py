"""Screens replies at the places where Flower's own code takes them in, on both of its APIs.

Those are the `aggregate_*` methods of its strategies, its check of replies, and its averaging
functions. What an app's own code can make of a reply is not known, so that code is given them all,
and a reply is dropped only by the part of Flower that could not use it.
"""

import enum
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from flwr.app import Message, MetricRecord, RecordDict
from flwr.server import strategy as legacy_strategies
from flwr.serverapp import strategy as strategies
from flwr.serverapp.exception import InconsistentMessageReplies
from flwr.serverapp.strategy import FedAvg, fedavg, strategy_utils

from umbel.flower.client import in_place_of
from umbel.flower.identity import client_of
from umbel.flower.intake import NO_EXAMPLES, Gate, Intake, NothingToAverageError, Verdict
from umbel.flower.legacy import tensors_of
from umbel.flower.replies import metrics_in
from umbel.flower.strategies import LEGACY_WEIGHT_KEY, fairness_key, is_privacy_wrapper, weight_key
from umbel.flower.updates import Update

_Function = Callable[..., Any]
_Guard = Callable[[Gate, _Function], _Function]

_legacy_averages = import_module("flwr.server.strategy.aggregate")


class _Scope(enum.Enum):
    """Whose code has called the function at hand."""

    APP = enum.auto()
    PRIVACY_WRAPPER = enum.auto()
    """It has counted the replies and scales its noise for them, so none may be dropped now."""
    STRATEGY = enum.auto()
    """One of Flower's, whose replies have been screened."""


_scope = ContextVar("scope", default=_Scope.APP)


def guard_aggregation(gate: Gate) -> None:
    """Have `gate` screen all that Flower aggregates in this process. Call it before the app is
    imported, since that may take its own references."""
    for owner, name, guard in guarded_names():
        stock = getattr(owner, name)
        guarded = functools.wraps(stock)(guard(gate, stock))
        holders = [owner] if isinstance(owner, type) else _modules_of_strategies()
        for holder in (holder for holder in holders if vars(holder).get(name) is stock):
            setattr(holder, name, guarded)


def guarded_names() -> Iterator[tuple[object, str, _Guard]]:
    """Each function of Flower's that takes replies in, by its owner and name, and its guard."""
    methods = (
        (strategies, _guard_method, "aggregate_train"),
        (legacy_strategies, _guard_legacy_method, "aggregate_fit"),
    )
    for package, guard, training in methods:
        for kind in (kind for kind in vars(package).values() if isinstance(kind, type)):
            if training in vars(kind) and kind is not package.Strategy:
                yield kind, training, functools.partial(guard, is_training=True)
            is_averaging = kind is not package.Strategy and not is_privacy_wrapper(kind)
            if "aggregate_evaluate" in vars(kind) and is_averaging:
                yield kind, "aggregate_evaluate", functools.partial(guard, is_training=False)
    yield FedAvg, "_check_and_log_replies", _guard_check
    yield fedavg, "validate_message_reply_consistency", _guard_validation
    yield strategy_utils, "aggregate_arrayrecords", _guard_arrays_mean
    yield strategy_utils, "aggregate_metricrecords", _guard_metrics_mean
    yield _legacy_averages, "aggregate_inplace", _guard_results_mean
    for name in ("aggregate", "aggregate_median", "aggregate_trimmed_avg"):
        yield _legacy_averages, name, _guard_ndarrays_mean
    yield _legacy_averages, "weighted_loss_avg", _guard_loss_mean


def _modules_of_strategies() -> list[object]:
    packages = (strategies.__name__, legacy_strategies.__name__)
    return [module for name, module in sys.modules.items() if name.startswith(packages)]


def _intake_of(strategy: object, *, is_training: bool, is_legacy: bool) -> Intake:
    ancestry = " ".join(k.__name__ for k in type(strategy).__mro__ if "flwr." in k.__module__)
    # Trees grow, and the replies under a wrapper that only adds noise are the inner strategy's.
    is_any_shape = "Xgb" in ancestry or "ClientSide" in ancestry
    return Intake(
        is_training=is_training,
        weight_key=LEGACY_WEIGHT_KEY if is_legacy else weight_key(strategy),
        loss_key=fairness_key(strategy) if is_training else None,
        compares_arrays=is_training and not is_any_shape,
        tolerates_outliers="Bulyan" in ancestry,
        is_legacy=is_legacy,
    )


def _admit(gate: Gate, updates: Mapping[int, Update], intake: Intake) -> Verdict:
    verdict = gate.admit(updates, intake)
    if _scope.get() is _Scope.PRIVACY_WRAPPER and (verdict.faults or verdict.empty):
        raise NothingToAverageError("too few replies are left for the noise that is to be added")
    return verdict


@contextmanager
def _entering(scope: _Scope) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


@contextmanager
def _setting(strategy: object, name: str, value: object) -> Iterator[None]:
    former = getattr(strategy, name)
    setattr(strategy, name, value)
    try:
        yield
    finally:
        setattr(strategy, name, former)


def _run_strategy(
    gate: Gate,
    strategy: Any,
    aggregate: Callable[[], Any],
    usable: int,
    metrics_name: str,
    guard_metrics: Callable[[_Function], _Function],
) -> Any:
    """Call `aggregate`, which has `usable` replies and may call the app's function for metrics."""
    if is_privacy_wrapper(type(strategy)):
        # The noise is divided by this number, so it must not be more than are averaged.
        count = min(strategy.num_sampled_clients, usable or math.inf)
        with _entering(_Scope.PRIVACY_WRAPPER), _setting(strategy, "num_sampled_clients", count):
            result = aggregate()
        if result[0] is not None and count < strategy.num_sampled_clients:
            gate.scaled_noise(usable, strategy.num_sampled_clients)
        return result
    with _entering(_Scope.STRATEGY):
        combine = getattr(strategy, metrics_name, None)
        if combine in (None, strategy_utils.aggregate_metricrecords):
            return aggregate()
        with _setting(strategy, metrics_name, guard_metrics(combine)):
            return aggregate()


def _train(gate: Gate, strategy: object, run: Callable[[], Any], verdict: Verdict) -> Any:
    """Run a strategy's aggregation of training, and tell `gate` if no model came of it."""
    if _scope.get() is _Scope.PRIVACY_WRAPPER:
        return run()
    cause = (
        NO_EXAMPLES if verdict.is_all_empty else f"{type(strategy).__name__} discarded the round"
    )
    try:
        result = run()
    except NothingToAverageError as error:
        result, cause = (None, {} if hasattr(strategy, "aggregate_fit") else None), str(error)
    gate.aggregated(cause if result[0] is None else None)
    return result


def _updates_in(gate: Gate, replies: Sequence[Message], intake: Intake) -> dict[int, Update]:
    return {
        index: gate.examiner.update(client, reply.content, intake.weight_key, intake.is_training)
        for index, reply in enumerate(replies)
        if reply.has_content() and (client := client_of(reply.metadata.src_node_id)) >= 0
    }


def _apply(verdict: Verdict, replies: Sequence[Message]) -> list[Message]:
    return [
        in_place_of(reply, verdict.faults[index]) if index in verdict.faults else reply
        for index, reply in enumerate(replies)
        if index not in verdict.empty
    ]


def _guard_method(gate: Gate, stock: _Function, *, is_training: bool) -> _Function:
    def guard_metrics(combine: _Function) -> _Function:
        return lambda contents, key: gate.combine_metrics(
            [(gate.sender_of(content), metrics_in(content)) for content in contents],
            lambda indices: combine([contents[index] for index in indices], key),
        )

    def aggregate(self: Any, server_round: int, replies: Iterable[Message]) -> Any:
        if _scope.get() is _Scope.STRATEGY:
            return stock(self, server_round, replies)
        intake, given = _intake_of(self, is_training=is_training, is_legacy=False), list(replies)
        verdict = _admit(gate, _updates_in(gate, given, intake), intake)
        passed = _apply(verdict, given)
        run = functools.partial(
            _run_strategy,
            gate,
            self,
            lambda: stock(self, server_round, passed),
            sum(reply.has_content() for reply in passed),
            "train_metrics_aggr_fn" if is_training else "evaluate_metrics_aggr_fn",
            guard_metrics,
        )
        return _train(gate, self, run, verdict) if is_training and given else run()

    return aggregate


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


def _guard_legacy_method(gate: Gate, stock: _Function, *, is_training: bool) -> _Function:
    def aggregate(self: Any, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        if _scope.get() is _Scope.STRATEGY:
            return stock(self, server_round, results, failures)
        updates = _legacy_updates(gate, results, is_training=is_training)
        verdict = _admit(gate, updates, _intake_of(self, is_training=is_training, is_legacy=True))
        passed = verdict.survivors(results)
        failed = [*failures, *(ValueError(fault.reason) for fault in verdict.faults.values())]
        senders = {id(update.metrics): update.client for update in updates.values()}
        del updates  # a wrapper replaces the arrays, which must then be freed

        def guard_metrics(combine: _Function) -> _Function:
            return lambda pairs: gate.combine_metrics(
                [(senders.get(id(metrics)), metrics) for _, metrics in pairs],
                lambda indices: combine([pairs[index] for index in indices]),
            )

        run = functools.partial(
            _run_strategy,
            gate,
            self,
            lambda: stock(self, server_round, passed, failed),
            len(passed),
            "fit_metrics_aggregation_fn" if is_training else "evaluate_metrics_aggregation_fn",
            guard_metrics,
        )
        return _train(gate, self, run, verdict) if is_training and results else run()

    return aggregate


def _guard_check(gate: Gate, stock: _Function) -> _Function:
    def check(self: Any, replies: Iterable[Message], is_train: bool, validate: bool = True) -> Any:
        if validate and _scope.get() is not _Scope.STRATEGY:
            # It compares names alone, so an app that calls it may still merge models of any sizes.
            intake = Intake(is_training=is_train, weight_key=weight_key(self), averages=False)
            replies = list(replies)
            replies = _apply(_admit(gate, _updates_in(gate, replies, intake), intake), replies)
        return stock(self, replies, is_train, validate)

    return check


def _guard_validation(_gate: Gate, stock: _Function) -> _Function:
    def validate(replies: list[RecordDict], weighted_by_key: str, check_arrayrecord: bool) -> None:
        with suppress(InconsistentMessageReplies):
            stock(replies, weighted_by_key, check_arrayrecord)
            return
        # Metrics may differ, since each is averaged over the replies that have it.
        stock(
            [_with_one_metric(r, weighted_by_key) for r in replies],
            weighted_by_key,
            check_arrayrecord,
        )

    return validate


def _with_one_metric(content: RecordDict, key: str) -> RecordDict:
    return RecordDict(
        {
            name: MetricRecord({key: record[key]} if key in record else {})
            if isinstance(record, MetricRecord)
            else record
            for name, record in content.items()
        }
    )


def _average(
    gate: Gate,
    items: Sequence[Any],
    examine: Callable[[], Mapping[int, Update]],
    intake: Intake,
    average: Callable[[Sequence[Any]], Any],
) -> Any:
    """Call an averaging function. It must return a model, so with none left this raises."""
    if _scope.get() is _Scope.STRATEGY or not items:
        return average(items)
    verdict = _admit(gate, examine(), intake)
    if not (passed := verdict.survivors(items)):
        cause = NO_EXAMPLES if verdict.is_all_empty else "no reply was usable"
        gate.aggregated(cause)
        raise NothingToAverageError(cause)
    gate.aggregated(None)
    with _entering(_Scope.STRATEGY):
        return average(passed)


def _guard_arrays_mean(gate: Gate, stock: _Function) -> _Function:
    def mean(records: list[RecordDict], weighting_metric_name: str) -> Any:
        def examine() -> dict[int, Update]:
            return {
                index: gate.examiner.update(client, content, weighting_metric_name, True)
                for index, content in enumerate(records)
                if (client := gate.sender_of(content)) is not None
            }

        intake = Intake(is_training=True, weight_key=weighting_metric_name, compares_arrays=True)
        return _average(gate, records, examine, intake, lambda r: stock(r, weighting_metric_name))

    return mean


_LEGACY_MEAN = Intake(
    is_training=True, weight_key=LEGACY_WEIGHT_KEY, compares_arrays=True, is_legacy=True
)


def _guard_results_mean(gate: Gate, stock: _Function) -> _Function:
    def mean(results: list[Any]) -> Any:
        examine = functools.partial(_legacy_updates, gate, results, is_training=True)
        return _average(gate, results, examine, _LEGACY_MEAN, stock)

    return mean


def _guard_ndarrays_mean(gate: Gate, stock: _Function) -> _Function:
    def mean(results: list[Any], *args: Any, **kwargs: Any) -> Any:
        def examine() -> dict[int, Update]:
            named = ({str(key): array for key, array in enumerate(arrays)} for arrays, _ in results)
            updates = [
                Update(-1, count, {}, {"": gate.examiner.tensors(arrays)})
                for arrays, (_, count) in zip(named, results, strict=True)
            ]
            return gate.trace(updates)

        return _average(gate, results, examine, _LEGACY_MEAN, lambda r: stock(r, *args, **kwargs))

    return mean


def _guard_metrics_mean(gate: Gate, stock: _Function) -> _Function:
    def mean(records: list[RecordDict], weighting_metric_name: str) -> Any:
        replies = [(gate.sender_of(content), metrics_in(content)) for content in records]
        repaired = gate.mean_despite_faults(replies, weighting_metric_name)
        return stock(records, weighting_metric_name) if repaired is None else MetricRecord(repaired)

    return mean


def _guard_loss_mean(_gate: Gate, stock: _Function) -> _Function:
    def mean(results: list[tuple[int, float]]) -> Any:
        usable = [(count, loss) for count, loss in results if count and not math.isnan(loss)]
        return stock(usable) if usable or not results else math.nan

    return mean
