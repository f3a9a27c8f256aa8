"""Sorts the objects that an app's variables can hold by what a checkpoint must do with them."""

import argparse
import dataclasses
import functools
import io
import logging
import mmap
import multiprocessing.process
import re
import socket
import sys
import threading
import types
import weakref
from functools import cache

import numpy as np
from flwr.app import Context
from flwr.serverapp import Grid

from umbel.flower.app.modules import is_own_module
from umbel.flower.patches.client_manager import SimpleClientManager

_CODE = (
    *(type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, types.CodeType),
    *(functools.partial, type(cache(int)), re.Pattern, np.dtype, np.ufunc),
)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
_RESOURCES = (
    *(io.IOBase, socket.socket, mmap.mmap, np.memmap),
    *(threading.Thread, multiprocessing.process.BaseProcess),
)
_STATELESS = (*_CODE, *_LOCKS, logging.Logger, weakref.ref, Grid, Context)
_STATELESS_NAMES = {"torch:device", "torch:dtype", "sqlite3:Connection", "_csv:writer"}
_MAX_HANDLE_DEPTH = 5
_MAX_HANDLE_ITEMS = 50
_NOT_INSTANTIABLE, _IMMUTABLE, _HEAP_TYPE = 1 << 7, 1 << 8, 1 << 9  # in a class's `__flags__`


def name_of(code: object) -> str:
    """Return the name under which a class or a function is stored: "module:qualified.name"."""
    return f"{getattr(code, '__module__', '')}:{getattr(code, '__qualname__', '')}"


@cache
def is_stateless(kind: type) -> bool:
    """Whether a class's objects are code, locks or links to the outside, which an app makes anew.

    So are a `Context`, whose state is saved by itself, and Flower's own client manager, which the
    legacy adapter saves in a shorter form.
    """
    is_listed = kind is SimpleClientManager or name_of(kind) in _STATELESS_NAMES
    return is_listed or issubclass(kind, _STATELESS) or _is_resource(kind)


@cache
def is_foreign(kind: type) -> bool:
    """Whether a class is a library's, so that Umbel does not know what its objects stand for."""
    is_plain = kind in (object, types.SimpleNamespace, argparse.Namespace)
    is_flowers = any(base.__module__.startswith("flwr.") for base in kind.__mro__)
    is_known = is_plain or is_flowers or dataclasses.is_dataclass(kind)
    return not (is_known or is_own_module(kind.__module__) or is_plain_torch_module(kind))


def is_handle(value: object, depth: int = 0) -> bool:
    """Whether a library's object leads to a file, a socket or a thread, as a metrics logger does.

    What changes inside such an object is not the app's state.
    """
    kind: type = type(value)
    if _is_resource(kind):
        return True
    if depth > _MAX_HANDLE_DEPTH or is_stateless(kind):
        return False
    if depth and isinstance(value, list | tuple | dict):
        parts = list(value.values() if isinstance(value, dict) else value)[:_MAX_HANDLE_ITEMS]
    else:
        fields = getattr(value, "__dict__", None)  # a proxy with slots may answer with anything
        parts = list(fields.values()) if is_foreign(kind) and isinstance(fields, dict) else []
    return any(is_handle(part, depth + 1) for part in parts)


def is_tensor(value: object) -> bool:
    """Whether a value is a tensor of PyTorch's."""
    return bool((torch := sys.modules.get("torch")) and issubclass(type(value), torch.Tensor))


def is_plain_torch_module(kind: type) -> bool:
    """Whether a class is a PyTorch module that its attributes alone describe in full."""
    saver = getattr(kind, "state_dict", None)
    is_compiled = kind.__module__.startswith(("torch.jit", "torch.ao", "torch._"))
    return name_of(saver) == "torch.nn.modules.module:Module.state_dict" and not is_compiled


def is_only_attributes(kind: type) -> bool:
    """Whether a class and its bases are written in Python, and so keep all state in attributes.

    A library's class with a finalizer is not, since it stands for something outside of them.
    """
    is_finalized = is_foreign(kind) and hasattr(kind, "__del__")
    return not is_finalized and all(map(_is_written_in_python, kind.__mro__))


def _is_written_in_python(kind: type) -> bool:
    if kind in (object, types.SimpleNamespace) or kind.__module__ == "typing":
        return True
    flags = kind.__flags__ & (_NOT_INSTANTIABLE | _IMMUTABLE | _HEAP_TYPE)
    is_native = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return flags == _HEAP_TYPE and not is_native


def _is_resource(kind: type) -> bool:
    return issubclass(kind, _RESOURCES) and not issubclass(kind, io.StringIO | io.BytesIO)
