"""Reads sizes, arrays and metrics from the content of a message."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from umbel.flower.codec.arrays import values_of
from umbel.flower.codec.legacy import legacy_metrics_in
from umbel.flower.codec.spill import data_size

_NUMBER_BYTES = 8
_WIRE_SIZE = "_umbel_wire_size"
EXAMPLE_KEYS = ("num-examples", "num_examples")
_LOSS_KEYS = ("train_loss", "train-loss", "loss")


def size_of(content: RecordDict) -> int:
    """Count the bytes of a content's keys and values, as Flower's `message_size_mod` does."""
    size = 0
    for name, record in content.items():
        size += len(name) + sum(len(key) + _value_bytes(value) for key, value in record.items())
    return size


def wire_size(message: Message) -> int:
    """Return the bytes that a message or a reply counts for: fewer if it travels compressed."""
    if not message.has_content():
        return 0
    return vars(message).get(_WIRE_SIZE) or size_of(message.content)


def set_wire_size(message: Message, size_bytes: int) -> None:
    """Record the size of a message's content in its compressed form."""
    vars(message)[_WIRE_SIZE] = size_bytes


def keep_wire_size(original: Message, rebuilt: Message) -> None:
    """Give a message that was made from another the compressed size of that, if it has one."""
    if _WIRE_SIZE in vars(original):
        set_wire_size(rebuilt, vars(original)[_WIRE_SIZE])


def sizes_of(messages: Sequence[Message]) -> list[int]:
    """Return the `wire_size` of each message. Content that several share is measured only once."""
    distinct = {id(m.content): m.content for m in messages if _WIRE_SIZE not in vars(m)}
    sizes = {key: size_of(content) for key, content in distinct.items()}
    return [
        vars(m)[_WIRE_SIZE] if _WIRE_SIZE in vars(m) else sizes[id(m.content)] for m in messages
    ]


def _value_bytes(value: Any) -> int:
    if isinstance(value, int | float):
        return 1 if isinstance(value, bool) else _NUMBER_BYTES
    if isinstance(value, str | bytes):
        return len(value)
    return sum(map(_value_bytes, value)) if isinstance(value, list) else data_size(value)


def arrays_in(content: RecordDict) -> dict[str, ArrayRecord]:
    """Return a content's array records, by name."""
    return {name: record for name, record in content.items() if isinstance(record, ArrayRecord)}


def metrics_in(content: RecordDict) -> dict[str, Any]:
    """Return the metrics of all of a content's metric records, in one dict."""
    records = (record for record in content.values() if isinstance(record, MetricRecord))
    return {key: value for record in records for key, value in record.items()}


def all_metrics_in(content: RecordDict) -> dict[str, Any]:
    """Return a reply's metrics on either API. The legacy API sends most in a config record."""
    return {**metrics_in(content), **legacy_metrics_in(content)}


def is_valid_weight(value: object) -> bool:
    """Whether a value is a finite number that is not negative."""
    return isinstance(value, int | float) and 0 <= value < math.inf


def examples_in(content: RecordDict, key: str) -> float | None:
    """Return how many examples a client reports, under one of the usual names or else `key`."""
    count = _first_number(metrics_in(content), (*EXAMPLE_KEYS, key))
    return count if count is not None and count >= 0 else None


def statistical_utility(reply: RecordDict, sent: RecordDict) -> float | None:
    """Estimate how useful a client's data is: by its loss, or else by the norm of its update."""
    if (loss := _first_number(all_metrics_in(reply), _LOSS_KEYS)) is not None:
        return loss
    before = {k: array for record in arrays_in(sent).values() for k, array in record.items()}
    pairs = (
        (values_of(array.data), values_of(before[key].data))  # a legacy array states no shape
        for record in arrays_in(reply).values()
        for key, array in record.items()
        if key in before
    )
    squares = [
        np.square(new.astype(np.float32) - old).sum(dtype=float)
        for new, old in pairs
        if new is not None and old is not None and new.shape == old.shape and new.dtype.kind == "f"
    ]
    return math.sqrt(sum(squares)) if squares else None


def _first_number(metrics: dict[str, Any], keys: tuple[str, ...]) -> float | None:
    values = (metrics.get(key) for key in keys)
    return next((float(v) for v in values if isinstance(v, int | float) and math.isfinite(v)), None)
