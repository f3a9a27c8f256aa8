"""Reads the replies of clients that use Flower's legacy API, with `fit` and `evaluate`."""

from collections.abc import Iterator, Mapping
from typing import Any

from flwr.app import Array, RecordDict

from umbel.flower.patches.internals import RECORD_KEY_CONFIGS, Code

FIT_PARAMETERS = "fitres.parameters"
"""The name of the record that holds the arrays in a reply to `fit`."""


def legacy_metrics_in(content: RecordDict) -> Mapping[str, Any]:
    """Return the metrics of a `fit` or `evaluate`, which Flower sends in a config record."""
    return content.get("fitres.metrics") or content.get("evaluateres.metrics") or {}


def is_fit_result(content: RecordDict) -> bool:
    """Whether a content is what a legacy client's `fit` has returned."""
    return FIT_PARAMETERS in content


def is_key_exchange(content: RecordDict) -> bool:
    """Whether a message or a reply is one of SecAgg+ in which nothing is trained."""
    return len(content) == 1 and RECORD_KEY_CONFIGS in content


def legacy_error_in(content: RecordDict) -> str | None:
    """Return a legacy client's status message if its status is not OK, as when it has no `fit`."""
    status = content.get("fitres.status") or content.get("evaluateres.status")
    if status and status.get("code", Code.OK.value) != Code.OK.value:
        return str(status.get("message"))
    return None


class SpilledTensors(list[Any]):
    """The `Parameters.tensors` of a reply that was spilled to disk.

    The list holds `Array`s, but hands out their bytes, which it reads only when they are asked for.
    """

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if isinstance(index, slice):
            return SpilledTensors(item)
        return item.data if isinstance(item, Array) else item

    def __iter__(self) -> Iterator[bytes]:
        return (self[index] for index in range(len(self)))

    def __reversed__(self) -> Iterator[bytes]:
        return (self[index] for index in reversed(range(len(self))))

    def __eq__(self, other: object) -> bool:
        return [*self] == other

    def __ne__(self, other: object) -> bool:
        return [*self] != other

    def __add__(self, other: list[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: list[Any]) -> list[Any]:
        return [*other, *self]

    def __reduce_ex__(self, _protocol: object) -> Any:
        return list, ([*self],)

    def copy(self) -> Any:
        """Return a shallow copy, without reading from disk."""
        return self[:]

    def pop(self, index: Any = -1) -> Any:
        """Remove one tensor, and return its bytes."""
        tensor = self[index]
        del self[index]
        return tensor


def tensors_of(parameters: object) -> dict[str, Array | bytes]:
    """Return the arrays of a `Parameters`, keyed as in a message, without reading from disk."""
    tensors = getattr(parameters, "tensors", [])
    held = list.__iter__(tensors) if isinstance(tensors, list) else tensors
    return {str(index): tensor for index, tensor in enumerate(held)}
