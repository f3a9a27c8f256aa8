"""Pickles an app that is given as objects, with its large arrays apart from the rest.

cloudpickle copies the functions and classes of a script or a notebook by value, as Ray does for
Flower. These pickles go only to Umbel's own processes, and are never kept.
"""

import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import cloudpickle

from umbel.flower.app.modules import is_own_module
from umbel.flower.codec.pickled_arrays import SharedMemory, is_plain_tensor, reduce_alone
from umbel.flower.patches.privacy import note_if_local_dp_mod

_MIN_BUFFER_BYTES = 4096
_REPEATABLE_MARSHAL_VERSION = 2  # later ones depend on reference counts


class Pickled(NamedTuple):
    """A pickle, and the large arrays that it refers to."""

    skeleton: bytes
    buffers: list[memoryview]
    """Views of the arrays themselves, which are not copied."""
    functions: list[types.FunctionType]
    """The user's functions that the pickle holds by value."""


def dump(value: object, *, keeps_sharing: bool = False) -> Pickled:
    """Pickle a value.

    As under Flower, each array is loaded with memory of its own, and the functions with a copy of
    the globals that they use. With `keeps_sharing`, views share their memory again, and the globals
    are put into the functions' own modules, such as `__main__`.
    """
    file, buffers = io.BytesIO(), []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes >= _MIN_BUFFER_BYTES:
            buffers.append(view)
        return view.nbytes < _MIN_BUFFER_BYTES

    pickler = _AppPickler(file, 5, keep_in_band)
    pickler.memory, pickler.functions = SharedMemory() if keeps_sharing else None, []
    pickler.dump(value)
    return Pickled(file.getvalue(), buffers, pickler.functions)


def load(skeleton: bytes, buffers: Iterable[memoryview | bytearray]) -> Any:
    """Make the value again. Its arrays use the memory of `buffers`, which must be writable."""
    return pickle.loads(skeleton, buffers=buffers)


def forget_classes() -> None:
    """Have the next load make its classes anew, even if this process has pickled them.

    cloudpickle would otherwise reuse those classes, and replace their methods with its copies.
    """
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()


class _AppPickler(cloudpickle.Pickler):  # type: ignore[misc]
    memory: SharedMemory | None
    functions: list[types.FunctionType]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if self.memory and (reduced := self.memory.reduce(value)):
            return reduced
        if is_plain_tensor(value):
            return reduce_alone(value)
        if kind is types.CodeType:  # cloudpickle would drop the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value, _REPEATABLE_MARSHAL_VERSION),)
        note_if_local_dp_mod(value)
        if kind is not types.FunctionType or not is_own_module(value.__globals__.get("__name__")):
            return super().reducer_override(value)
        module = sys.modules.get(value.__globals__["__name__"])
        if self.memory and module and vars(module) is value.__globals__:
            self.globals_ref.setdefault(id(vars(module)), _ModuleGlobals(module.__name__))
        if (reduced := super().reducer_override(value)) is not NotImplemented:
            self.functions.append(value)
        return reduced


class _ModuleGlobals:
    """Is unpickled as the dictionary of a module."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return _globals_of, (self._module,)


def _globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))
