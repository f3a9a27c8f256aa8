"""The types that a checkpoint can hold, and the serializer of each.

A serializer splits a value into a list of simpler values, its parts, and makes the value again from
them. The serializers' names and the order of their parts are stored in checkpoints, so neither may
change.
"""

import datetime
import enum
import importlib
import math
import random
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, reduce
from pathlib import Path, PosixPath
from typing import Any, NamedTuple

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    Metadata,
    MetricRecord,
    RecordDict,
)

from umbel.flower.app.modules import is_own_module
from umbel.flower.codec import tensors
from umbel.flower.codec.kinds import is_only_attributes, is_plain_torch_module, is_tensor, name_of
from umbel.flower.codec.legacy import SpilledTensors
from umbel.flower.patches.arrays import from_numpy
from umbel.flower.patches.client_manager import GridClientProxy, proxy_for
from umbel.flower.patches.internals import new_array, new_message

Parts = list[Any]

MAX_DEPTH = 64

_PLAIN = {type(None), bool, int, str}
_METADATA_FIELDS = (
    *("run_id", "message_id", "src_node_id", "dst_node_id", "reply_to_message_id"),
    *("group_id", "created_at", "ttl", "message_type"),
)


class Serializer(NamedTuple):
    """Splits the values of one type into parts, and makes them again."""

    name: str
    split: Callable[[Any], Parts]
    make: Callable[..., Any]
    fill: Callable[..., object] | None = None
    """For a mutable type: puts the parts into an existing value, keeping its identity."""
    fixed: int | None = None
    """How many of the first parts `make` takes, or None for all of them.

    If this is set, a value is made first and filled afterwards, so it may contain itself.
    """

    @property
    def is_data(self) -> bool:
        """Whether this is for an array, a container or the like, and not for just any object."""
        return self not in (OBJECT, STATE_DICT)


def is_plain(value: object) -> bool:
    """Whether JSON holds a value as it is."""
    return type(value) in _PLAIN or (type(value) is float and math.isfinite(value))


def array_bytes(value: Any) -> int | None:
    """The size of a numpy array or a tensor, or None for any other value."""
    if is_tensor(value):
        return int(value.numel() * value.element_size())
    return value.nbytes if type(value) is np.ndarray else None


def path_step(serializer: Serializer, parts: Parts, index: int) -> str:
    """Return what the part at `index` adds to the path of its owner, such as `.name` or `[3]`."""
    if serializer is OBJECT:
        return f".{parts[index - 1]}" if index else ".__class__"
    place = index - (serializer.fixed or 0)
    is_mapping = serializer.name.lower().endswith(("dict", "record", "counter"))
    is_value = is_mapping and place > 0 and place % 2 == 1
    if is_value and isinstance(parts[index - 1], int | str):
        return f"[{parts[index - 1]!r}]"
    return f"[{place}]" if serializer.name in ("list", "tuple", "deque") else f"<{place}>"


def find_by_name(name: str) -> Any:
    """Return the class or the function that has this name, or None.

    A checkpoint must not run arbitrary imports, so only the app's modules and PyTorch are imported.
    """
    module, _, path = name.partition(":")
    with suppress(AttributeError, KeyError, ImportError, ValueError):
        package = module.partition(".")[0]
        if module not in sys.modules and (package == "torch" or is_own_module(package)):
            importlib.import_module(module)
        return reduce(getattr, path.split("."), sys.modules[module])
    return None


def _refill(container: Any, *items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _split_set(items: set[Any]) -> Parts:
    """List a set's items, and refill the set with them.

    A set's order depends on all that it has ever held. Once refilled, it iterates in the same order
    as its restored copy will.
    """
    parts = list(items)
    _refill(items, *parts)
    return parts


def _split_message(message: Message) -> Parts:
    metadata = {name: getattr(message.metadata, name) for name in _METADATA_FIELDS}
    error = message.error if message.has_error() else None
    return [metadata, (error.code, error.reason) if error else message.content]


def _make_message(metadata: dict[str, Any], body: Any) -> Message:
    return new_message(Metadata(**metadata), Error(*body) if isinstance(body, tuple) else body)


def _flatten(mapping: Any) -> Parts:
    return [part for pair in list(mapping.items()) for part in pair]


def _pairs(parts: tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
    return zip(parts[::2], parts[1::2], strict=True)


def _refill_mapping(mapping: Any, *parts: Any) -> None:
    mapping.clear()
    for key, value in _pairs(parts):
        mapping[key] = value


def _to_npy(values: Any) -> Parts:
    return [from_numpy(np.asarray(values)).data]


def _from_npy(data: bytes) -> Any:
    return new_array("", (), "numpy.ndarray", data).numpy()


def _fill_ndarray(values: Any, data: bytes) -> None:
    if values.flags.writeable:
        values[...] = _from_npy(data)


def _make_generator(state: dict[str, Any]) -> np.random.Generator:
    bits = getattr(np.random, state["bit_generator"])(0)
    bits.state = state
    return np.random.Generator(bits)


def _attributes(instance: Any) -> Parts:
    """Split an object into its class, and the names and values of its attributes."""
    state = object.__getstate__(instance)  # type: ignore[arg-type,unused-ignore]
    fields, slots = state if isinstance(state, tuple) else (state, None)
    return [type(instance), *_flatten({**(fields or {}), **(slots or {})})]


def _set_attributes(instance: Any, _class: type, *parts: Any) -> None:
    for name, value in _pairs(parts):
        object.__setattr__(instance, name, value)


def _cannot_make() -> None:
    raise TypeError("it was made after the rounds had begun")


def _mapping(name: str, kind: type) -> Serializer:
    return Serializer(name, _flatten, kind, _refill_mapping, 0)


def _iso(name: str, kind: Any) -> Serializer:
    return Serializer(name, lambda moment: [moment.isoformat()], kind.fromisoformat)


_BY_TYPE: dict[type, Serializer] = {
    float: Serializer("float", lambda x: [repr(x)], float),  # NaN and infinity
    complex: Serializer("complex", lambda z: [z.real, z.imag], complex),
    range: Serializer("range", lambda r: [r.start, r.stop, r.step], range),
    tuple: Serializer("tuple", list, lambda *items: items),
    frozenset: Serializer("frozenset", list, lambda *items: frozenset(items)),
    list: Serializer("list", list, list, _refill, 0),
    SpilledTensors: Serializer("tensors", lambda held: [*held], lambda *items: [*items]),
    set: Serializer("set", _split_set, set, _refill, 0),
    bytearray: Serializer(
        "bytearray", lambda b: [bytes(b)], bytearray, lambda b, d: _refill(b, *d)
    ),
    deque: Serializer(
        "deque",
        lambda items: [items.maxlen, *items],
        lambda maxlen: deque(maxlen=maxlen),
        lambda items, _maxlen, *rest: _refill(items, *rest),
        1,
    ),
    dict: _mapping("dict", dict),
    OrderedDict: _mapping("OrderedDict", OrderedDict),
    Counter: _mapping("Counter", Counter),
    defaultdict: Serializer(
        "defaultdict",
        lambda mapping: [mapping.default_factory, *_flatten(mapping)],
        defaultdict,
        lambda mapping, _factory, *rest: _refill_mapping(mapping, *rest),
        1,
    ),
    types.MethodType: Serializer("method", lambda m: [m.__func__, m.__self__], types.MethodType),
    PosixPath: Serializer("path", lambda path: [str(path)], Path),
    datetime.datetime: _iso("datetime", datetime.datetime),
    datetime.date: _iso("date", datetime.date),
    datetime.timedelta: Serializer(
        "timedelta", lambda d: [d.days, d.seconds, d.microseconds], datetime.timedelta
    ),
    Message: Serializer("Message", _split_message, _make_message),
    GridClientProxy: Serializer("proxy", lambda proxy: [proxy.node_id], proxy_for),
    RecordDict: _mapping("RecordDict", RecordDict),
    ArrayRecord: _mapping("ArrayRecord", ArrayRecord),
    MetricRecord: _mapping("MetricRecord", MetricRecord),
    ConfigRecord: _mapping("ConfigRecord", ConfigRecord),
    Array: Serializer(
        "Array", lambda a: [a.dtype, tuple(a.shape), a.stype, bytes(a.data)], new_array
    ),
    np.ndarray: Serializer("ndarray", _to_npy, _from_npy, _fill_ndarray),
    random.Random: Serializer(
        "Random", lambda r: [r.getstate()], random.Random, random.Random.setstate, 0
    ),
    np.random.RandomState: Serializer(
        "RandomState",
        lambda r: [r.get_state()],
        lambda: np.random.RandomState(0),
        lambda r, state: r.set_state(state),
        0,
    ),
    np.random.Generator: Serializer(
        "Generator",
        lambda g: [g.bit_generator.state],
        _make_generator,
        lambda g, state: setattr(g.bit_generator, "state", state),
    ),
}
_BY_NAME = {
    "torch:Tensor": Serializer("tensor", tensors.split, tensors.make, tensors.fill),
    "torch._C:Generator": Serializer(
        "torch.Generator",
        lambda g: [str(g.device), g.get_state()],
        tensors.make_generator,
        lambda g, _device, state: g.set_state(state),
    ),
}
_BY_NAME["torch.nn.parameter:Parameter"] = _BY_NAME["torch:Tensor"]

_SCALAR = Serializer("scalar", _to_npy, lambda data: _from_npy(data)[()])
_MEMBER = Serializer("member", lambda m: [type(m), m.value], lambda kind, value: kind(value))
_NAMED_TUPLE = Serializer(
    "namedtuple", lambda t: [type(t), *t], lambda kind, *items: tuple.__new__(kind, items)
)
OBJECT = Serializer("object", _attributes, lambda kind: kind.__new__(kind), _set_attributes, 1)
STATE_DICT = Serializer(
    "state_dict", lambda o: [o.state_dict()], _cannot_make, lambda o, s: o.load_state_dict(s), 0
)

SERIALIZERS = {
    serializer.name: serializer
    for serializer in (
        *_BY_TYPE.values(),
        *_BY_NAME.values(),
        _SCALAR,
        _MEMBER,
        _NAMED_TUPLE,
        OBJECT,
        STATE_DICT,
    )
}


@cache
def serializer_for(kind: type, *, is_original: bool) -> Serializer | None:
    """Return the serializer for a class, or None if its objects cannot be saved.

    `is_original` says that the object existed when the strategy started, so that a resumed app will
    have made it again.
    """
    if serializer := _BY_TYPE.get(kind) or _BY_NAME.get(name_of(kind)):
        return serializer
    if issubclass(kind, np.generic):
        return _SCALAR
    if issubclass(kind, enum.Enum):
        return _MEMBER
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return _NAMED_TUPLE
    if is_plain_torch_module(kind):
        return OBJECT
    if is_original and hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
        return STATE_DICT
    return OBJECT if is_only_attributes(kind) else None
