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
from flwr.serverapp import Grid

from umbel.flower.app.modules import is_own_module
from umbel.flower.patches.privacy import note_if_local_dp_mod

ALIGNMENT_BYTES = 64
"""PyTorch's own. The last bits of a result can depend on where in memory a tensor begins."""

_MIN_BUFFER_BYTES = 4096
_REPEATABLE_MARSHAL_VERSION = 2  # later ones depend on reference counts


class Pickled(NamedTuple):
    """A pickle, and the large arrays that it refers to."""

    skeleton: bytes
    buffers: list[memoryview]
    """Views of the arrays themselves, which are not copied."""
    code: list[types.CodeType]
    """The code of the user's that the pickle holds by value."""


def dump(value: object, *, shares_globals: bool = False) -> Pickled:
    """Pickle a value.

    Each load gives its functions a new copy of the globals that they use. With `shares_globals`,
    those are put into the functions' own modules instead, as `__main__`.
    """
    file, buffers = io.BytesIO(), []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes >= _MIN_BUFFER_BYTES:
            buffers.append(view)
        return view.nbytes < _MIN_BUFFER_BYTES

    pickler = _AppPickler(file, 5, keep_in_band)
    pickler.shares_globals, pickler.code = shares_globals, []
    pickler.dump(value)
    return Pickled(file.getvalue(), buffers, pickler.code)


def load(skeleton: bytes, buffers: Iterable[memoryview | bytearray]) -> Any:
    """Make the value again. Its arrays use the memory of `buffers`, which must be writable."""
    return pickle.loads(skeleton, buffers=buffers)


def forget_classes() -> None:
    """Have the next load make its classes anew, even if this process has pickled them.

    cloudpickle would otherwise reuse those classes, and replace their methods with its copies.
    """
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()


class _AppPickler(cloudpickle.Pickler):  # type: ignore[misc]
    shares_globals: bool
    code: list[types.CodeType]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is getattr(sys.modules.get("torch"), "Tensor", None) and _is_plain(value):
            return _reduce_tensor(value)
        if kind is types.CodeType:  # cloudpickle would drop the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value, _REPEATABLE_MARSHAL_VERSION),)
        if issubclass(kind, Grid):  # a strategy's proxies hold it, and no client can use it
            return type(None), ()
        note_if_local_dp_mod(value)
        if kind is not types.FunctionType or not is_own_module(value.__globals__.get("__name__")):
            return super().reducer_override(value)
        module = sys.modules.get(value.__globals__["__name__"])
        if self.shares_globals and module and vars(module) is value.__globals__:
            self.globals_ref.setdefault(id(vars(module)), _ModuleGlobals(module.__name__))
        if (reduced := super().reducer_override(value)) is not NotImplemented:
            self.code.append(value.__code__)
        return reduced


class _ModuleGlobals:
    """Is unpickled as the dictionary of a module."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return _globals_of, (self._module,)


def _globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _is_plain(tensor: Any) -> bool:
    is_dense = str(tensor.layout) == "torch.strided" and not (
        tensor.is_quantized or tensor.is_nested
    )
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return is_dense and tensor.is_cpu and tensor.numel() and not (is_lazy or vars(tensor))


def _reduce_tensor(tensor: Any) -> tuple[object, tuple[object, ...]]:
    """PyTorch itself would copy all that a view is a part of, such as a whole data set."""
    dense = tensor.detach() if tensor.is_contiguous() else tensor.detach().clone()
    values = dense.as_strided((dense.numel(),), (1,)).view(sys.modules["torch"].uint8).numpy()
    layout = dense.dtype, tuple(dense.shape), dense.stride(), tensor.requires_grad
    return _tensor_from, (pickle.PickleBuffer(values), *layout)


def _tensor_from(
    buffer: object, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], has_grad: bool
) -> Any:
    flat = sys.modules["torch"].frombuffer(buffer, dtype=dtype)
    flat = flat.clone() if flat.data_ptr() % ALIGNMENT_BYTES else flat
    return flat.as_strided(shape, strides).detach().requires_grad_(has_grad)
