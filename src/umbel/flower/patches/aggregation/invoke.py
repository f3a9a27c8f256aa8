"""Calls Flower's aggregation with screened replies. The guards of both APIs share this."""

import enum
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from flwr.serverapp.strategy import strategy_utils

from umbel.flower.app.strategies import LEGACY_WEIGHT_KEY, fairness_key, flower_classes, weight_key
from umbel.flower.codec.updates import Update
from umbel.flower.patches.aggregation.interface import (
    NO_EXAMPLES,
    AggregationScreen,
    AggregationSpec,
    NothingToAverageError,
    ScreeningResult,
)
from umbel.flower.patches.privacy import is_privacy_wrapper

Function = Callable[..., Any]


class Scope(enum.Enum):
    """Whose code is calling the guarded function.

    Guarded functions call one another, and this keeps a reply from being screened twice.
    """

    APP = enum.auto()
    PRIVACY_WRAPPER = enum.auto()
    """A DP wrapper. It has scaled its noise for the number of replies, so none may be dropped."""
    STRATEGY = enum.auto()
    """One of Flower's strategies or averaging functions, whose replies are screened already."""


scope = ContextVar("scope", default=Scope.APP)


def spec_of(strategy: object, *, is_training: bool, is_legacy: bool) -> AggregationSpec:
    """Describe what one of Flower's strategies does with its replies."""
    ancestry = " ".join(flower_classes(strategy))
    # XGBoost's trees differ in size. A client-side DP wrapper only adds noise, and leaves the
    # replies to its inner strategy.
    is_any_shape = "Xgb" in ancestry or "ClientSide" in ancestry
    return AggregationSpec(
        is_training=is_training,
        weight_key=LEGACY_WEIGHT_KEY if is_legacy else weight_key(strategy),
        loss_key=fairness_key(strategy) if is_training else None,
        compares_arrays=is_training and not is_any_shape,
        withstands_outliers="Bulyan" in ancestry or "ServerSide" in ancestry,
        keeps_empty="Bulyan" in ancestry,
        is_legacy=is_legacy,
    )


def admit(
    screen: AggregationScreen, updates: Mapping[int, Update], spec: AggregationSpec
) -> ScreeningResult:
    """Screen replies. Inside a DP wrapper, dropping any of them discards the round."""
    screened = screen.admit(updates, spec)
    if scope.get() is Scope.PRIVACY_WRAPPER and (screened.faults or screened.empty):
        raise NothingToAverageError("too few replies are left for the noise that is to be added")
    return screened


@contextmanager
def _in_scope(inner: Scope) -> Iterator[None]:
    token = scope.set(inner)
    try:
        yield
    finally:
        scope.reset(token)


@contextmanager
def _with_attribute(strategy: object, name: str, value: object) -> Iterator[None]:
    former = getattr(strategy, name)
    setattr(strategy, name, value)
    try:
        yield
    finally:
        setattr(strategy, name, former)


def run_strategy(
    screen: AggregationScreen,
    strategy: Any,
    aggregate: Callable[[], Any],
    usable: int,
    metrics_name: str,
    guard_metrics: Callable[[Function], Function],
) -> Any:
    """Call `aggregate`, a strategy's stock method, which has been given `usable` replies.

    If the strategy's attribute `metrics_name` holds the app's own function for metrics, that is
    wrapped with `guard_metrics` during the call.
    """
    if is_privacy_wrapper(type(strategy)):
        # The wrapper divides its noise by this number, so it must not exceed the usable replies.
        count = min(strategy.num_sampled_clients, usable or math.inf)
        with (
            _in_scope(Scope.PRIVACY_WRAPPER),
            _with_attribute(strategy, "num_sampled_clients", count),
        ):
            result = aggregate()
        if result[0] is not None and count < strategy.num_sampled_clients:
            screen.warn_of_scaled_noise(usable, strategy.num_sampled_clients)
        return result
    with _in_scope(Scope.STRATEGY):
        combine = getattr(strategy, metrics_name, None)
        if combine in (None, strategy_utils.aggregate_metricrecords):
            return aggregate()
        with _with_attribute(strategy, metrics_name, guard_metrics(combine)):
            return aggregate()


def run_training(
    screen: AggregationScreen, strategy: object, run: Callable[[], Any], screened: ScreeningResult
) -> Any:
    """Call `run`, which aggregates a round's training, and tell `screen` if a model came of it."""
    if scope.get() is Scope.PRIVACY_WRAPPER:
        return run()
    cause = (
        NO_EXAMPLES if screened.is_all_empty else f"{type(strategy).__name__} discarded the round"
    )
    try:
        result = run()
    except NothingToAverageError as error:
        result, cause = (None, {} if hasattr(strategy, "aggregate_fit") else None), str(error)
    screen.aggregated(cause if result[0] is None else None)
    return result


def run_average(
    screen: AggregationScreen,
    items: Sequence[Any],
    read_updates: Callable[[], Mapping[int, Update]],
    spec: AggregationSpec,
    average: Callable[[Sequence[Any]], Any],
) -> Any:
    """Call one of Flower's averaging functions with the items that pass screening.

    Raises:
        NothingToAverageError: None has passed. Such a function has no way to return no model.
    """
    if scope.get() is Scope.STRATEGY or not items:
        return average(items)
    screened = admit(screen, read_updates(), spec)
    if not (passed := screened.accepted(items)):
        cause = NO_EXAMPLES if screened.is_all_empty else "no reply was usable"
        screen.aggregated(cause)
        raise NothingToAverageError(cause)
    screen.aggregated(None)
    with _in_scope(Scope.STRATEGY):
        return average(passed)
