"""Calls Flower's aggregation once its replies are screened, on either API."""

import enum
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from flwr.serverapp.strategy import strategy_utils

from umbel.flower.app.strategies import (
    LEGACY_WEIGHT_KEY,
    fairness_key,
    is_privacy_wrapper,
    weight_key,
)
from umbel.flower.codec.updates import Update
from umbel.flower.patches.aggregation.intake import (
    NO_EXAMPLES,
    Gate,
    Intake,
    NothingToAverageError,
    Verdict,
)

Function = Callable[..., Any]


class Scope(enum.Enum):
    """Whose code has called the function at hand."""

    APP = enum.auto()
    PRIVACY_WRAPPER = enum.auto()
    """It has counted the replies and scales its noise for them, so none may be dropped now."""
    STRATEGY = enum.auto()
    """One of Flower's, whose replies have been screened."""


scope = ContextVar("scope", default=Scope.APP)


def intake_of(strategy: object, *, is_training: bool, is_legacy: bool) -> Intake:
    """What one of Flower's strategies does with its replies."""
    ancestry = " ".join(k.__name__ for k in type(strategy).__mro__ if "flwr." in k.__module__)
    # Trees grow, and the replies under a wrapper that only adds noise are the inner strategy's.
    is_any_shape = "Xgb" in ancestry or "ClientSide" in ancestry
    return Intake(
        is_training=is_training,
        weight_key=LEGACY_WEIGHT_KEY if is_legacy else weight_key(strategy),
        loss_key=fairness_key(strategy) if is_training else None,
        compares_arrays=is_training and not is_any_shape,
        withstands_outliers="Bulyan" in ancestry or "ServerSide" in ancestry,
        keeps_empty="Bulyan" in ancestry,
        is_legacy=is_legacy,
    )


def admit(gate: Gate, updates: Mapping[int, Update], intake: Intake) -> Verdict:
    """Screen replies. Inside a wrapper for privacy, the loss of any discards the round."""
    verdict = gate.admit(updates, intake)
    if scope.get() is Scope.PRIVACY_WRAPPER and (verdict.faults or verdict.empty):
        raise NothingToAverageError("too few replies are left for the noise that is to be added")
    return verdict


@contextmanager
def _entering(inner: Scope) -> Iterator[None]:
    token = scope.set(inner)
    try:
        yield
    finally:
        scope.reset(token)


@contextmanager
def _setting(strategy: object, name: str, value: object) -> Iterator[None]:
    former = getattr(strategy, name)
    setattr(strategy, name, value)
    try:
        yield
    finally:
        setattr(strategy, name, former)


def run_strategy(
    gate: Gate,
    strategy: Any,
    aggregate: Callable[[], Any],
    usable: int,
    metrics_name: str,
    guard_metrics: Callable[[Function], Function],
) -> Any:
    """Call `aggregate`, which has `usable` replies and may call the app's function for metrics."""
    if is_privacy_wrapper(type(strategy)):
        # The noise is divided by this number, so it must not be more than are averaged.
        count = min(strategy.num_sampled_clients, usable or math.inf)
        with _entering(Scope.PRIVACY_WRAPPER), _setting(strategy, "num_sampled_clients", count):
            result = aggregate()
        if result[0] is not None and count < strategy.num_sampled_clients:
            gate.scaled_noise(usable, strategy.num_sampled_clients)
        return result
    with _entering(Scope.STRATEGY):
        combine = getattr(strategy, metrics_name, None)
        if combine in (None, strategy_utils.aggregate_metricrecords):
            return aggregate()
        with _setting(strategy, metrics_name, guard_metrics(combine)):
            return aggregate()


def run_training(gate: Gate, strategy: object, run: Callable[[], Any], verdict: Verdict) -> Any:
    """Run a strategy's aggregation of training, and tell `gate` if no model came of it."""
    if scope.get() is Scope.PRIVACY_WRAPPER:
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


def run_average(
    gate: Gate,
    items: Sequence[Any],
    examine: Callable[[], Mapping[int, Update]],
    intake: Intake,
    average: Callable[[Sequence[Any]], Any],
) -> Any:
    """Call an averaging function. It must return a model, so with none left this raises."""
    if scope.get() is Scope.STRATEGY or not items:
        return average(items)
    verdict = admit(gate, examine(), intake)
    if not (passed := verdict.survivors(items)):
        cause = NO_EXAMPLES if verdict.is_all_empty else "no reply was usable"
        gate.aggregated(cause)
        raise NothingToAverageError(cause)
    gate.aggregated(None)
    with _entering(Scope.STRATEGY):
        return average(passed)
