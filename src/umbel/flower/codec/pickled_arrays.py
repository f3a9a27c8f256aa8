"""Pickles tensors and views of arrays so that their memory can travel outside the pickle."""

import ctypes
import pickle
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT_BYTES = 64
"""PyTorch's own. The last bits of a result can depend on where in memory a tensor begins."""

Reduced = tuple[object, tuple[object, ...]]


def is_plain_tensor(value: Any) -> bool:
    """Whether a value is an ordinary tensor in the CPU's memory, and not empty."""
    if type(value) is not getattr(sys.modules.get("torch"), "Tensor", None):
        return False
    is_dense = str(value.layout) == "torch.strided" and not (value.is_quantized or value.is_nested)
    is_lazy = value.is_conj() or value.is_neg()
    return bool(is_dense and value.is_cpu and value.numel() and not (is_lazy or vars(value)))


def reduce_alone(tensor: Any) -> Reduced:
    """Pickle a tensor's own values. PyTorch would copy all that a view is a part of."""
    dense = tensor.detach() if tensor.is_contiguous() else tensor.detach().clone()
    values = dense.as_strided((dense.numel(),), (1,)).view(sys.modules["torch"].uint8).numpy()
    return _tensor_in, (_Memory(values), 0, *_layout_of(dense, tensor.requires_grad))


class SharedMemory:
    """Pickles arrays and tensors so that those which share their memory do so again."""

    def __init__(self) -> None:
        self._memories: dict[tuple[int, int], _Memory] = {}

    def reduce(self, value: Any) -> Reduced | None:
        """Pickle a value as a view of its memory, or return None if it is not such a view."""
        if is_plain_tensor(value):
            layout = _layout_of(value, value.requires_grad)
            return _tensor_in, (self._memory_of(value), value.storage_offset(), *layout)
        if type(value) is not np.ndarray or value.dtype.hasobject or not value.nbytes:
            return None
        owner: Any = value
        while isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        if not (isinstance(owner, np.ndarray) and owner.flags.forc) and not is_plain_tensor(owner):
            return None
        memory = self._memory_of(owner)
        offset = value.ctypes.data - memory.values.ctypes.data
        return np.ndarray, (value.shape, value.dtype, memory, offset, value.strides)

    def _memory_of(self, owner: Any) -> "_Memory":
        if isinstance(owner, np.ndarray):
            address, size = owner.ctypes.data, owner.nbytes
        else:
            address, size = owner.untyped_storage().data_ptr(), owner.untyped_storage().nbytes()
        if (address, size) not in self._memories:
            window = (ctypes.c_uint8 * size).from_address(address)
            vars(window)["owner"] = owner  # which keeps the memory alive
            self._memories[address, size] = _Memory(np.frombuffer(memoryview(window), np.uint8))
        return self._memories[address, size]


class _Memory:
    """Some bytes, which are unpickled as an aligned array."""

    def __init__(self, values: NDArray[np.uint8]) -> None:
        self.values = values

    def __reduce__(self) -> Reduced:
        return _aligned, (pickle.PickleBuffer(self.values.data),)


def _aligned(buffer: Any) -> NDArray[np.uint8]:
    values = np.frombuffer(buffer, np.uint8)
    if not values.ctypes.data % ALIGNMENT_BYTES:
        return values
    room = np.empty(len(values) + ALIGNMENT_BYTES, np.uint8)
    aligned = room[-room.ctypes.data % ALIGNMENT_BYTES :][: len(values)]
    aligned[:] = values
    return aligned


def _layout_of(tensor: Any, has_grad: bool) -> tuple[object, ...]:
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), has_grad


def _tensor_in(
    memory: Any, offset: int, dtype: Any, shape: Any, strides: Any, has_grad: bool
) -> Any:
    flat = sys.modules["torch"].frombuffer(memory, dtype=dtype, count=len(memory) // dtype.itemsize)
    return flat.as_strided(shape, strides, offset).detach().requires_grad_(has_grad)
