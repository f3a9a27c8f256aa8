"""Faster methods for the base class of Flower's records, with the same checks and results.

Flower's own methods build a generic type such as `Callable[[K], None]` at each call, only to pass
it to `cast`. That is most of what they cost, and one reply makes dozens of calls.
"""

from typing import Any

from umbel.flower.patches.versions import TypedDict


def _set(record: Any, key: object, value: object) -> None:
    record._check_key_fn(key)
    record._check_value_fn(value)
    record._data[key] = value


FAST_METHODS: dict[str, Any] = {
    "__setitem__": _set,
    "__getitem__": lambda record, item: record._data[item],
    "__contains__": lambda record, key: key in record._data,
    "__iter__": lambda record: iter(record._data),
    "__len__": lambda record: len(record._data),
    "keys": lambda record: record._data.keys(),
    "values": lambda record: record._data.values(),
    "items": lambda record: record._data.items(),
}


def patch_record_methods() -> None:
    """Replace Flower's methods with the faster ones."""
    for name, method in FAST_METHODS.items():
        setattr(TypedDict, name, method)
