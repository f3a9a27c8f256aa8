"""Hashes any object with all that it holds, to tell whether it has changed within this process."""

import gc
import os
import pickle
import sys
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from umbel.flower.codec.kinds import is_stateless, is_tensor
from umbel.flower.codec.serializers import OBJECT, serializer_for

_NUMBERS = {np.dtype(code).type for code in np.typecodes["AllInteger"] + "efd?"}


def fingerprint(value: object) -> bytes:
    """Return a hash of a value. One that cannot be taken equals no other."""
    digest = xxhash.xxh3_128()
    try:
        _Walker(digest).dump(value)
    except Exception:  # another thread has changed it meanwhile, or it is nested too deeply
        return os.urandom(digest.digest_size)
    return digest.digest()


class _Walker(pickle.Pickler):
    """Uses `pickle` as a fast way through any object. What it writes is only ever hashed."""

    def __init__(self, digest: xxhash.xxh3_128) -> None:
        self.write = self._update = digest.update
        super().__init__(self, protocol=5)

    def reducer_override(self, value: Any) -> Any:
        kind: type = type(value)
        if value is tuple:
            return NotImplemented
        if kind in _NUMBERS or (kind is np.ndarray and value.dtype.type in _NUMBERS):
            self._update(np.ascontiguousarray(value).data)  # a data set may have a million of these
            return tuple, (value.dtype.num, value.shape, value.strides)
        if is_stateless(kind):
            return tuple, (id(value),)
        # As the state of a stand-in, the parts may refer back to the value.
        return tuple, (id(kind),), self._parts(value)

    def _parts(self, value: Any) -> object:
        kind: type = type(value)
        with suppress(Exception):
            if isinstance(value, np.ndarray) and not value.dtype.hasobject:
                self._update(np.ravel(value, "K").view(np.uint8).data)
                return value.dtype.str, value.shape, value.strides
            if is_tensor(value):
                self._update(bytes_of_tensor(value))
                grad = value.grad if value.is_leaf else None
                return value.dtype, tuple(value.shape), str(value.device), value.requires_grad, grad
            serializer = serializer_for(kind, is_original=True)
            if serializer and serializer is not OBJECT:
                return serializer.split(value)
            # The last parts are iterators, over the items of a subclass of list or dict.
            _, arguments, *rest = value.__reduce_ex__(5)
            return arguments, rest[:1], [list(items) for items in rest[1:3] if items]
        # Pickle cannot tell what a generator holds, but the garbage collector can.
        return getattr(getattr(value, "gi_frame", None), "f_lasti", 0), gc.get_referents(value)


def bytes_of_tensor(tensor: Any) -> memoryview:
    """The values of a tensor, on whichever device it is."""
    try:
        return np.ascontiguousarray(tensor.numpy(force=True)).data
    except TypeError:  # numpy lacks its type, such as bfloat16
        flat = tensor.detach().reshape(-1).contiguous().cpu()
        return memoryview(flat.view(sys.modules["torch"].uint8).numpy())
