"""A client's reply in one form for screening, whichever of Flower's APIs it has come through."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from numpy.typing import NDArray

from umbel.flower.codec.spill import examine, is_spilled
from umbel.flower.patches.arrays import Facts, facts_of, facts_of_values, values_of

Source = Array | bytes | NDArray[Any]
"""An array as a record holds it, as the legacy API's `Parameters` does, or as numpy's own."""


class Tensor(NamedTuple):
    """An array, and what is known of it without reading it again."""

    source: Source
    facts: Facts

    def values(self) -> NDArray[Any] | None:
        """Read it. The result must not be written to, and is None if it is not numbers."""
        source = self.source
        if self.facts.shape is None:
            return None
        if isinstance(source, np.ndarray):
            return source
        return values_of(source if isinstance(source, bytes) else source.data)


Tensors = Mapping[str, Tensor]
"""A model, or a client's version of it, by the arrays' keys."""


class Update(NamedTuple):
    """What one client has replied."""

    client: int
    weight: object
    """The value by which Flower weighs it, usually its number of examples. None if it has none."""
    metrics: Mapping[str, object]
    records: Mapping[str, Tensors]
    """Its arrays, by the name of the record that holds them."""
    record_names: frozenset[str] = frozenset()
    """The records that Flower requires to be named alike in all replies."""

    @property
    def tensors(self) -> Tensors:
        """The arrays of all its records."""
        if len(self.records) == 1:
            return next(iter(self.records.values()))
        return {key: tensor for record in self.records.values() for key, tensor in record.items()}


class Examiner:
    """Reads the facts of arrays, and remembers them, so that no array is read twice."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[bytes, Facts]] = {}  # the bytes are held to keep their id

    def tensors(self, sources: Mapping[str, Source]) -> Tensors:
        """Examine the arrays of one record."""
        return {key: Tensor(source, self._facts(source)) for key, source in sources.items()}

    def update(
        self, client: int, content: RecordDict, weight_key: str, is_training: bool
    ) -> Update:
        """Examine a message's content. Arrays count only in a reply to training."""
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

    def _facts(self, source: Source) -> Facts:
        if not isinstance(source, Array | bytes):
            return facts_of_values(source if isinstance(source, np.ndarray) else None)
        if isinstance(source, Array) and is_spilled(source):
            return examine(source)
        data = source.data if isinstance(source, Array) else source
        if id(data) not in self._known:
            self._known[id(data)] = data, facts_of(data)
        return self._known[id(data)][1]
