"""Packs records so that they can be sent to a worker process cheaply.

Pickling a `RecordDict` itself fails once its `object_id` has been read, and copies the weights for
every client. Here the arrays' bytes stay apart from the rest, shared and never copied. Each
`unpack` builds new containers around them, which the receiver is free to change.
"""

import pickle
from collections.abc import Sequence
from typing import NamedTuple

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from umbel.flower.codec.spill import Extent, array_of
from umbel.flower.patches.records import new_record


class Packed(NamedTuple):
    """A snapshot of a `RecordDict`."""

    layout: bytes
    """A pickle of everything but the arrays' bytes."""
    blobs: tuple[bytes, ...]
    """The bytes of each array, in order."""

    @property
    def size(self) -> int:
        """The total size in bytes."""
        return len(self.layout) + sum(map(len, self.blobs))


def pack(records: RecordDict) -> Packed:
    """Take a snapshot that later changes to `records` do not affect."""
    layout: list[tuple[str, str, object]] = []
    blobs: list[bytes] = []
    for name, record in records.items():
        if isinstance(record, ArrayRecord):
            heads = [(key, a.dtype, a.shape, a.stype) for key, a in record.items()]
            layout.append((name, "arrays", heads))
            blobs += [bytes(array.data) for array in record.values()]
        else:
            kind = "metrics" if isinstance(record, MetricRecord) else "config"
            layout.append((name, kind, dict(record.items())))
    return Packed(pickle.dumps(layout, pickle.HIGHEST_PROTOCOL), tuple(blobs))


def outline_of(packed: Packed) -> tuple[list[list[str]], dict[str, object]]:
    """Return the keys in each record of arrays, and all metrics, without building any record."""
    keys, metrics = [], {}
    for _, kind, items in pickle.loads(packed.layout):
        if kind == "arrays":
            keys.append([head[0] for head in items])
        elif kind == "metrics":
            metrics.update(items)
    return keys, metrics


def unpack(packed: Packed, spilled: Sequence[bytes | Extent] = ()) -> RecordDict:
    """Build the records again. If `spilled` is given, the arrays' bytes come from there."""
    records: dict[str, object] = {}
    blobs = iter(spilled or packed.blobs)
    for name, kind, items in pickle.loads(packed.layout):
        if kind == "arrays":
            arrays = {
                key: array_of(dtype, shape, stype, next(blobs))
                for key, dtype, shape, stype in items
            }
            records[name] = new_record(ArrayRecord, arrays)
        elif kind == "metrics":
            records[name] = new_record(MetricRecord, items)
        else:
            records[name] = new_record(ConfigRecord, items)
    return new_record(RecordDict, records)
