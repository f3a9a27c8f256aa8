"""What can be read from a message, on either of Flower's APIs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import Message, MetricRecord, RecordDict

from umbel.flower.codec.spill import bytes_of
from umbel.flower.patches.arrays import arrays_in

_NUMBER_BYTES = 8
_EXAMPLE_KEYS = ("num-examples", "num_examples")
_LOSS_KEYS = ("train_loss", "train-loss", "loss")


def size_of(content: RecordDict) -> int:
    """The bytes of its keys and values, as Flower's `message_size_mod` counts them."""
    size = 0
    for name, record in content.items():
        size += len(name) + sum(len(key) + _value_bytes(value) for key, value in record.items())
    return size


def sizes_of(messages: Sequence[Message]) -> list[int]:
    """The size of each message. A content that they share is measured once."""
    distinct = {id(message.content): message.content for message in messages}
    sizes = {key: size_of(content) for key, content in distinct.items()}
    return [sizes[id(message.content)] for message in messages]


def _value_bytes(value: Any) -> int:
    if isinstance(value, int | float):
        return 1 if isinstance(value, bool) else _NUMBER_BYTES
    if isinstance(value, str | bytes):
        return len(value)
    return sum(map(_value_bytes, value)) if isinstance(value, list) else bytes_of(value)


def metrics_in(content: RecordDict) -> dict[str, Any]:
    """All its metrics."""
    records = (record for record in content.values() if isinstance(record, MetricRecord))
    return {key: value for record in records for key, value in record.items()}


def legacy_metrics_in(content: RecordDict) -> Mapping[str, Any]:
    """The metrics of a legacy client's `fit` or `evaluate`, which travel as a config."""
    return content.get("fitres.metrics") or content.get("evaluateres.metrics") or {}


def examples_in(content: RecordDict, key: str) -> float | None:
    """How many examples a client says that it used, under a usual name or else `key`."""
    count = _first_number(metrics_in(content), (*_EXAMPLE_KEYS, key))
    return count if count is not None and count >= 0 else None


def worth_of(reply: RecordDict, sent: RecordDict) -> float | None:
    """What a client's data had to teach: its loss, or else the length of its update."""
    if (loss := _first_number(metrics_in(reply), _LOSS_KEYS)) is not None:
        return loss
    before = {k: array for record in arrays_in(sent).values() for k, array in record.items()}
    squares = [
        np.square(array.numpy().astype(np.float32) - before[key].numpy()).sum(dtype=float)
        for record in arrays_in(reply).values()
        for key, array in record.items()
        if key in before and array.shape == before[key].shape and array.dtype.startswith("float")
    ]
    return math.sqrt(sum(squares)) if squares else None


def _first_number(metrics: dict[str, Any], keys: tuple[str, ...]) -> float | None:
    values = (metrics.get(key) for key in keys)
    return next((float(v) for v in values if isinstance(v, int | float) and math.isfinite(v)), None)
