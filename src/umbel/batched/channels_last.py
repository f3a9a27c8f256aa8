"""Computes a network's first convolutions and poolings with each pixel's channels side by side.

In that order of memory, a CPU does max pooling many times faster. Other layers gain little, and
a change of order in the middle of a network makes the backward pass slower. So the order is used
only from the inputs to the last pooling. The app's parameters keep theirs.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from umbel.batched.chain import ACTIVATIONS, chain_of, node_names

_POOLING = "MaxPool2DWithIndicesBackward0"
_NODES = ACTIVATIONS | {_POOLING} | node_names("Convolution NativeBatchNorm Mul")
_MIN_POOLED_VALUES = 100_000  # in a batch; with fewer, changing the order costs what it saves
MIN_CHANNELS = 16  # the kernels compute this many at once, and any fewer one by one
_FUNCTIONS = frozenset(
    {
        *("conv2d", "max_pool2d", "batch_norm", "dropout", "dropout2d", "mul"),
        *("relu", "leaky_relu", "elu", "gelu", "silu", "hardtanh", "hardswish", "sigmoid", "tanh"),
    }
)
"""These mean the same in any order of memory, and pass it on."""
_QUESTIONS = frozenset({"size", "dim", "shape", "ndim", "dtype", "device"})


def poolings_to_reorder(outputs: object) -> int:
    """Count the max poolings to compute in channels-last order. It is 0 if that gains nothing."""
    links = chain_of(outputs) if type(outputs) is Tensor else None
    if not links or links[-1].name != "ConvolutionBackward0":
        return 0
    poolings = values = 0
    for name, node, *_ in reversed(links):
        if name not in _NODES or (name == _POOLING and not _suits(node._saved_self)):
            break
        if name == _POOLING:
            poolings, values = poolings + 1, values + node._saved_self.numel()
    return poolings if values >= _MIN_POOLED_VALUES else 0


def _suits(images: Tensor) -> bool:
    is_usual = _is_usual_batch(images) and images.is_cpu and images.dtype is torch.float32
    return is_usual and images.shape[1] >= MIN_CHANNELS


class ChannelsLast(TorchFunctionMode):
    """For one forward pass. Code that could tell the two orders apart is given the usual one."""

    def __init__(self, poolings: int) -> None:
        self._poolings_left = poolings
        self._has_begun = False
        self._reordered: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._last_relu: tuple[Tensor, Tensor] | None = None
        """Its input and its result, if it was the last operation."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _name_of(func)
        if name in _QUESTIONS:
            return func(*args, **kwargs)
        relu, self._last_relu = self._last_relu, None
        images: Any = args[0] if args else None
        if name == "conv2d" and not self._has_begun and _is_usual_batch(images):
            self._has_begun = True
            images = images.clone(memory_format=torch.channels_last)
        elif not (self._poolings_left and name in _FUNCTIONS and id(images) in self._reordered):
            self._restore([*args, *kwargs.values()])
            return func(*args, **kwargs)
        if name != "max_pool2d":
            result = func(images, *args[1:], **kwargs)
            if name == "relu" and result is not images:
                self._last_relu = images, result
        elif relu and relu[1] is images and torch.is_grad_enabled():
            # The two commute, and so the ReLU's backward pass gets a quarter of the values.
            result = self._pool(func, relu[0], args[1:], kwargs).relu_()
        else:
            result = self._pool(func, images, args[1:], kwargs)
        if self._poolings_left:
            self._reordered[id(result)] = result
        return result

    def restore_kept(self) -> None:
        """Once the graph is gone, give the usual order to the tensors that the app has kept."""
        self._last_relu = None
        self._restore(list(self._reordered.values()))

    def _pool(self, func: Any, images: Tensor, args: Any, kwargs: Any) -> Any:
        self._poolings_left -= 1
        pooled = func(images, *args, **kwargs)
        return pooled if self._poolings_left else pooled.contiguous()

    def _restore(self, values: Any) -> None:
        """In place, so that a view that the app takes shares its memory with the app's tensor."""
        for value in values:
            if isinstance(value, list | tuple):
                self._restore(value)
            elif self._reordered.pop(id(value), None) is not None:
                value.data = value.detach().contiguous()


def _name_of(func: Any) -> str:
    """The name of a function, method or attribute, the same whether it works in place or not."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name.removesuffix("_")


def _is_usual_batch(images: object) -> bool:
    return type(images) is Tensor and images.dim() == 4 and images.is_contiguous()
