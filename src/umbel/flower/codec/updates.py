"""Gives a client's reply one form for screening, whichever of Flower's APIs it came through."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from numpy.typing import NDArray

from umbel.flower.codec.arrays import ArraySummary, summarize_bytes, summarize_values, values_of
from umbel.flower.codec.spill import is_spilled, summarize_array

Source = Array | bytes | NDArray[Any]
"""An array in any of its forms: from a record, from the legacy `Parameters`, or from numpy."""


class Tensor(NamedTuple):
    """An array together with its summary, so that most checks need not read its values again."""

    source: Source
    summary: ArraySummary

    def values(self) -> NDArray[Any] | None:
        """Read the values, which must not be changed. None if they are not numbers."""
        source = self.source
        if self.summary.shape is None:
            return None
        if isinstance(source, np.ndarray):
            return source
        return values_of(source if isinstance(source, bytes) else source.data)


Tensors = Mapping[str, Tensor]
"""The arrays of a model, or of a client's version of it, by their keys."""


class Update(NamedTuple):
    """One client's reply, as screening sees it."""

    client: int
    weight: object
    """The reply's weight in the mean, usually its number of examples. None if it gives none."""
    metrics: Mapping[str, object]
    records: Mapping[str, Tensors]
    """The reply's arrays, by the name of the record that holds them."""
    record_names: frozenset[str] = frozenset()
    """The names of the records that Flower requires to be the same in all replies."""

    @property
    def tensors(self) -> Tensors:
        """The arrays of all the reply's records, in one mapping."""
        if len(self.records) == 1:
            return next(iter(self.records.values()))
        return {key: tensor for record in self.records.values() for key, tensor in record.items()}


class UpdateReader:
    """Turns replies into `Update`s. It caches the summaries, so no array is read twice."""

    def __init__(self) -> None:
        # By the id of the bytes, which are held so that no other object can take that id.
        self._cache: dict[int, tuple[bytes, ArraySummary]] = {}

    def tensors(self, sources: Mapping[str, Source]) -> Tensors:
        """Summarize the arrays of one record."""
        return {key: Tensor(source, self._summarize(source)) for key, source in sources.items()}

    def update(
        self, client: int, content: RecordDict, weight_key: str, is_training: bool
    ) -> Update:
        """Read a reply's content. Its arrays are included only if it is a reply to training."""
        metrics: dict[str, object] = {}
        records, names = {}, []
        for name, record in content.items():
            if isinstance(record, MetricRecord):
                metrics.update(record.items())
                names.append(name)
            elif is_training and isinstance(record, ArrayRecord):
                records[name] = self.tensors(record)
                names.append(name)
        return Update(client, metrics.get(weight_key), metrics, records, frozenset(names))

    def _summarize(self, source: Source) -> ArraySummary:
        if not isinstance(source, Array | bytes):
            return summarize_values(source if isinstance(source, np.ndarray) else None)
        if isinstance(source, Array) and is_spilled(source):
            return summarize_array(source)
        data = source.data if isinstance(source, Array) else source
        if id(data) not in self._cache:
            self._cache[id(data)] = data, summarize_bytes(data)
        return self._cache[id(data)][1]
