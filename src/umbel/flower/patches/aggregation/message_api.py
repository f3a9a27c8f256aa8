"""The guards for the strategies and the functions of `flwr.serverapp.strategy`."""

import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from flwr.app import Message, MetricRecord, RecordDict
from flwr.serverapp.exception import InconsistentMessageReplies

from umbel.flower.app.identity import client_of
from umbel.flower.app.strategies import weight_key
from umbel.flower.calls import in_place_of
from umbel.flower.codec.content import arrays_in, metrics_in
from umbel.flower.codec.updates import Update
from umbel.flower.patches.aggregation.interface import (
    AggregationScreen,
    AggregationSpec,
    ScreeningResult,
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


def _read_updates(
    screen: AggregationScreen, replies: Sequence[Message], spec: AggregationSpec
) -> dict[int, Update]:
    return {
        index: screen.reader.update(client, reply.content, spec.weight_key, spec.is_training)
        for index, reply in enumerate(replies)
        if reply.has_content() and (client := client_of(reply.metadata.src_node_id)) >= 0
    }


def _screened_replies(screened: ScreeningResult, replies: Sequence[Message]) -> list[Message]:
    errors = [in_place_of(replies[index], fault) for index, fault in screened.faults.items()]
    return screened.accepted(replies) + errors


def _repair(screen: AggregationScreen, contents: Sequence[RecordDict]) -> None:
    """Remove, in place, the differences between replies for which none need be dropped.

    Those are a record of metrics that the other replies lack, and arrays in another order, which
    some strategies would pair up by their positions.
    """
    names = Counter(frozenset(content) for content in contents)
    orders = Counter(tuple(record) for c in contents for record in arrays_in(c).values())
    if len(names) <= 1 and len(orders) <= 1:
        return
    usual_names = names.most_common(1)[0][0]
    usual_orders = {frozenset(order): order for order, _ in reversed(orders.most_common())}
    for content in contents:
        for name in sorted(set(content) - usual_names) if usual_names < set(content) else ():
            if isinstance(content[name], MetricRecord):
                del content[name]
                screen.warn_of_repair(content, f'sent a record "{name}" that the others do not')
        for record in arrays_in(content).values():
            if (order := usual_orders[frozenset(record)]) != tuple(record):
                for key in order:
                    record[key] = record.pop(key)


def guard_method(screen: AggregationScreen, stock: Function, *, is_training: bool) -> Function:
    """Guard a strategy's `aggregate_train` or `aggregate_evaluate`."""

    def guard_metrics(combine: Function) -> Function:
        return lambda contents, key: screen.combine_metrics(
            [(screen.sender_of(content), metrics_in(content)) for content in contents],
            lambda indices: combine([contents[index] for index in indices], key),
        )

    def aggregate(self: Any, server_round: int, replies: Iterable[Message]) -> Any:
        if scope.get() is Scope.STRATEGY:
            return stock(self, server_round, replies)
        spec, given = spec_of(self, is_training=is_training, is_legacy=False), list(replies)
        _repair(screen, [reply.content for reply in given if reply.has_content()])
        screened = admit(screen, _read_updates(screen, given, spec), spec)
        passed = _screened_replies(screened, given)
        run = functools.partial(
            run_strategy,
            screen,
            self,
            lambda: stock(self, server_round, passed),
            sum(reply.has_content() for reply in passed),
            "train_metrics_aggr_fn" if is_training else "evaluate_metrics_aggr_fn",
            guard_metrics,
        )
        return run_training(screen, self, run, screened) if is_training and given else run()

    return aggregate


def guard_check(screen: AggregationScreen, stock: Function) -> Function:
    """Guard `_check_and_log_replies`, in which a strategy checks replies and sets errors apart."""

    def check(self: Any, replies: Iterable[Message], is_train: bool, validate: bool = True) -> Any:
        if validate and scope.get() is not Scope.STRATEGY:
            # Flower compares only names here, so an app may still merge models of any size.
            spec = AggregationSpec(
                is_training=is_train, weight_key=weight_key(self), averages=False
            )
            replies = list(replies)
            replies = _screened_replies(
                admit(screen, _read_updates(screen, replies, spec), spec), replies
            )
        return stock(self, replies, is_train, validate)

    return check


def guard_validation(screen: AggregationScreen, stock: Function) -> Function:
    """Guard `validate_message_reply_consistency`, which raises if replies differ.

    It no longer raises over metrics, or over a client's reply that the averaging will drop anyway.
    """

    def validate(replies: list[RecordDict], weighted_by_key: str, check_arrayrecord: bool) -> None:
        with suppress(InconsistentMessageReplies):
            stock(replies, weighted_by_key, check_arrayrecord)
            return
        outlines = [_outline(content, weighted_by_key) for content in replies]
        usual = Counter(outlines).most_common(1)[0][0]
        is_screened = scope.get() is Scope.STRATEGY
        others = [
            _with_one_metric(content, weighted_by_key)
            for content, outline in zip(replies, outlines, strict=True)
            if outline == usual or is_screened or screen.sender_of(content) is None
        ]
        stock(others, weighted_by_key, check_arrayrecord)

    return validate


def _outline(content: RecordDict, weight_key: str) -> Hashable:
    """Return a reply's record names, its array keys, and whether it has a weight."""
    keys = frozenset(key for record in arrays_in(content).values() for key in record)
    return frozenset(content), keys, isinstance(metrics_in(content).get(weight_key), int | float)


def _with_one_metric(content: RecordDict, key: str) -> RecordDict:
    return RecordDict(
        {
            name: MetricRecord({key: record[key]} if key in record else {})
            if isinstance(record, MetricRecord)
            else record
            for name, record in content.items()
        }
    )


def guard_arrays_mean(screen: AggregationScreen, stock: Function) -> Function:
    """Guard `aggregate_arrayrecords`. Records that the app has made itself pass unchecked."""

    def mean(records: list[RecordDict], weighting_metric_name: str) -> Any:
        def read_updates() -> dict[int, Update]:
            return {
                index: screen.reader.update(client, content, weighting_metric_name, True)
                for index, content in enumerate(records)
                if (client := screen.sender_of(content)) is not None
            }

        spec = AggregationSpec(
            is_training=True, weight_key=weighting_metric_name, compares_arrays=True
        )
        return run_average(
            screen, records, read_updates, spec, lambda r: stock(r, weighting_metric_name)
        )

    return mean


def guard_metrics_mean(screen: AggregationScreen, stock: Function) -> Function:
    """Guard `aggregate_metricrecords`."""

    def mean(records: list[RecordDict], weighting_metric_name: str) -> Any:
        replies = [(screen.sender_of(content), metrics_in(content)) for content in records]
        repaired = screen.robust_metrics_mean(replies, weighting_metric_name)
        return stock(records, weighting_metric_name) if repaired is None else MetricRecord(repaired)

    return mean
