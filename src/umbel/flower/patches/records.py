"""Faster ways to make and to read Flower's records, with the same results.

Flower's own methods build a generic type such as `Callable[[K], None]` at each call, only to pass
it to `cast`, and a view such as `array_records` checks and stores each record again. That is most
of what they cost, and one reply makes dozens of calls.
"""

from typing import Any, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from umbel.flower.patches.versions import TypedDict

_Record = TypeVar("_Record", ArrayRecord, ConfigRecord, MetricRecord, RecordDict)

_EMPTY_FIELDS = {k: vars(k()) for k in (ArrayRecord, ConfigRecord, MetricRecord, RecordDict)}


def new_record(kind: type[_Record], items: dict[str, Any]) -> _Record:
    """Build a record that owns `items`. They must come from a record, as they are not checked."""
    record = object.__new__(kind)
    vars(record).update(_EMPTY_FIELDS[kind], _data=items)
    return record


def _view(name: str, kind: type) -> property:
    """A view that, unlike Flower's, is no reference cycle, and so does not keep a reply alive."""
    empty = getattr(RecordDict(), name)

    def view(records: Any) -> Any:
        made = object.__new__(type(empty))
        items = {key: record for key, record in records._data.items() if isinstance(record, kind)}
        vars(made).update(vars(empty), _data=items, recorddict=records)
        return made

    return property(view)


def _set(record: Any, key: object, value: object) -> None:
    record._check_key_fn(key)
    record._check_value_fn(value)
    record._data[key] = value


FAST_ATTRIBUTES: dict[type, dict[str, Any]] = {
    TypedDict: {
        "__setitem__": _set,
        "__getitem__": lambda record, item: record._data[item],
        "__contains__": lambda record, key: key in record._data,
        "__iter__": lambda record: iter(record._data),
        "__len__": lambda record: len(record._data),
        "get": lambda record, key, default=None: record._data.get(key, default),
        "keys": lambda record: record._data.keys(),
        "values": lambda record: record._data.values(),
        "items": lambda record: record._data.items(),
    },
    RecordDict: {
        "array_records": _view("array_records", ArrayRecord),
        "config_records": _view("config_records", ConfigRecord),
        "metric_records": _view("metric_records", MetricRecord),
    },
}


def patch_record_methods() -> None:
    """Replace Flower's methods with the faster ones."""
    for owner, attributes in FAST_ATTRIBUTES.items():
        for name, attribute in attributes.items():
            setattr(owner, name, attribute)
