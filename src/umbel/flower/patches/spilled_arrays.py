"""Lets Flower's `Array` read its bytes from a spill file. `codec/spill.py` makes such arrays."""

from typing import Any

from flwr.app import Array

from umbel.flower.codec.spill import EXTENT_ATTRIBUTE, extent_of


def patch_spilled_arrays() -> None:
    """Make `.data` of a spilled array read from disk, and a copy or a pickle hold the bytes."""
    Array.__getattr__ = _read_missing_attribute  # type: ignore[attr-defined]
    Array.__getstate__ = _state_with_data  # type: ignore[method-assign,assignment]


def _read_missing_attribute(array: Array, name: str) -> bytes:
    if name == "data" and (extent := extent_of(array)):
        return extent.read()
    raise AttributeError(f"'Array' object has no attribute {name!r}")


def _state_with_data(array: Array) -> dict[str, Any]:
    state = {name: value for name, value in vars(array).items() if name != EXTENT_ATTRIBUTE}
    return state | {"data": array.data}
