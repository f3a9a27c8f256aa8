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
from umbel.flower.codec.content import metrics_in
from umbel.flower.codec.updates import Update
from umbel.flower.patches.aggregation.intake import (
    Gate,
    Intake,
    Verdict,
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
from umbel.flower.patches.arrays import arrays_in


def _updates_in(gate: Gate, replies: Sequence[Message], intake: Intake) -> dict[int, Update]:
    return {
        index: gate.examiner.update(client, reply.content, intake.weight_key, intake.is_training)
        for index, reply in enumerate(replies)
        if reply.has_content() and (client := client_of(reply.metadata.src_node_id)) >= 0
    }


def _apply(verdict: Verdict, replies: Sequence[Message]) -> list[Message]:
    errors = [in_place_of(replies[index], fault) for index, fault in verdict.faults.items()]
    return verdict.survivors(replies) + errors


def _mend(gate: Gate, contents: Sequence[RecordDict]) -> None:
    """Undo the differences that need not cost an update.

    Those are a record of metrics that the others lack, and arrays in another order, which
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
                gate.name_sender(content, f'sent a record "{name}" that the others do not')
        for record in arrays_in(content).values():
            if (order := usual_orders[frozenset(record)]) != tuple(record):
                for key in order:
                    record[key] = record.pop(key)


def guard_method(gate: Gate, stock: Function, *, is_training: bool) -> Function:
    """For a strategy's `aggregate_train` or `aggregate_evaluate`."""

    def guard_metrics(combine: Function) -> Function:
        return lambda contents, key: gate.combine_metrics(
            [(gate.sender_of(content), metrics_in(content)) for content in contents],
            lambda indices: combine([contents[index] for index in indices], key),
        )

    def aggregate(self: Any, server_round: int, replies: Iterable[Message]) -> Any:
        if scope.get() is Scope.STRATEGY:
            return stock(self, server_round, replies)
        intake, given = intake_of(self, is_training=is_training, is_legacy=False), list(replies)
        _mend(gate, [reply.content for reply in given if reply.has_content()])
        verdict = admit(gate, _updates_in(gate, given, intake), intake)
        passed = _apply(verdict, given)
        run = functools.partial(
            run_strategy,
            gate,
            self,
            lambda: stock(self, server_round, passed),
            sum(reply.has_content() for reply in passed),
            "train_metrics_aggr_fn" if is_training else "evaluate_metrics_aggr_fn",
            guard_metrics,
        )
        return run_training(gate, self, run, verdict) if is_training and given else run()

    return aggregate


def guard_check(gate: Gate, stock: Function) -> Function:
    """For the method by which a strategy checks its replies and sets the errors apart."""

    def check(self: Any, replies: Iterable[Message], is_train: bool, validate: bool = True) -> Any:
        if validate and scope.get() is not Scope.STRATEGY:
            # It compares names alone, so an app that calls it may still merge models of any sizes.
            intake = Intake(is_training=is_train, weight_key=weight_key(self), averages=False)
            replies = list(replies)
            replies = _apply(admit(gate, _updates_in(gate, replies, intake), intake), replies)
        return stock(self, replies, is_train, validate)

    return check


def guard_validation(gate: Gate, stock: Function) -> Function:
    """For the function that raises if replies differ. It passes what the averaging will screen."""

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
            if outline == usual or is_screened or gate.sender_of(content) is None
        ]
        stock(others, weighted_by_key, check_arrayrecord)

    return validate


def _outline(content: RecordDict, weight_key: str) -> Hashable:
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


def guard_arrays_mean(gate: Gate, stock: Function) -> Function:
    """For `aggregate_arrayrecords`. Records that the app has made itself are left alone."""

    def mean(records: list[RecordDict], weighting_metric_name: str) -> Any:
        def examine() -> dict[int, Update]:
            return {
                index: gate.examiner.update(client, content, weighting_metric_name, True)
                for index, content in enumerate(records)
                if (client := gate.sender_of(content)) is not None
            }

        intake = Intake(is_training=True, weight_key=weighting_metric_name, compares_arrays=True)
        return run_average(
            gate, records, examine, intake, lambda r: stock(r, weighting_metric_name)
        )

    return mean


def guard_metrics_mean(gate: Gate, stock: Function) -> Function:
    """For `aggregate_metricrecords`."""

    def mean(records: list[RecordDict], weighting_metric_name: str) -> Any:
        replies = [(gate.sender_of(content), metrics_in(content)) for content in records]
        repaired = gate.mean_despite_faults(replies, weighting_metric_name)
        return stock(records, weighting_metric_name) if repaired is None else MetricRecord(repaired)

    return mean
