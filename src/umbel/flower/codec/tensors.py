"""Splits PyTorch's tensors into plain parts for a checkpoint, and makes them again."""

import importlib
import sys
from typing import Any


def split(tensor: Any) -> list[Any]:
    """Return the arguments for `make`."""
    torch = sys.modules["torch"]
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    data = flat.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
    dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    gradient = [tensor.grad] if tensor.is_leaf and tensor.grad is not None else []
    return [data, dtype, shape, str(tensor.device), tensor.requires_grad, is_parameter, *gradient]


def make(
    data: bytes,
    dtype: str,
    shape: tuple[int, ...],
    device: str,
    requires_grad: bool,
    is_parameter: bool,
    gradient: Any = None,
) -> Any:
    """Make a new tensor."""
    torch = importlib.import_module("torch")
    kind = getattr(torch, dtype)
    flat = torch.frombuffer(bytearray(data), dtype=kind) if data else torch.empty(0, dtype=kind)
    tensor = flat.reshape(shape).to(device, copy=True).requires_grad_(requires_grad)
    tensor = torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor
    tensor.grad = gradient
    return tensor


def fill(tensor: Any, *parts: Any) -> None:
    """Give an existing tensor the saved values, so that its views and its optimizer see them."""
    saved = make(*parts)
    if (saved.shape, saved.dtype) != (tensor.shape, tensor.dtype):
        tensor.data = saved.data
    elif not saved.data.equal(tensor.data.to(saved.device)):
        tensor.data.copy_(saved.data)
    if tensor.is_leaf:
        tensor.requires_grad_(saved.requires_grad).grad = saved.grad


def make_generator(device: str, state: Any) -> Any:
    """Make a random generator with this state."""
    return importlib.import_module("torch").Generator(device).set_state(state)
