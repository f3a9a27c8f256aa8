"""The gradients of a dense classifier that is made of PyTorch's own modules, without autograd.

None of the app's code runs in such a model, so what it computes is known from its modules' types.
"""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as modules

from umbel.batched.updates import Product, is_pytorchs_own

_aten = torch.ops.aten
_ACTIVATIONS: dict[type, tuple[Callable[..., Tensor], Callable[..., Tensor], tuple[int, ...]]] = {
    nn.ReLU: (torch.relu, _aten.threshold_backward.default, (0,)),
    nn.Tanh: (torch.tanh, _aten.tanh_backward.default, ()),
    nn.Sigmoid: (torch.sigmoid, _aten.sigmoid_backward.default, ()),
}
"""Each one's function, its backward pass, and what that takes after the gradient and the result."""
_LAYERS = frozenset({nn.Linear, nn.Flatten, nn.Dropout, nn.Identity, *_ACTIVATIONS})
_FLOATS = (torch.float32, torch.float64)
_NLL_LOSS, _NLL_GRADIENT = _aten.nll_loss_forward.default, _aten.nll_loss_backward.default
_MEAN, _IGNORED_CLASS = 1, -100
_GLOBAL_HOOKS = (
    modules._global_forward_pre_hooks,
    modules._global_forward_hooks,
    modules._global_backward_pre_hooks,
    modules._global_backward_hooks,
)


def dense_layers(model: nn.Module, dimensions: int, plain_parameters: Container[int]) -> list[Any]:
    """Return a model's layers if `dense_gradients` can compute them, and else an empty list.

    Args:
        model: The model.
        dimensions: How many the inputs have. Each `nn.Linear` must be given a matrix.
        plain_parameters: The ids that trained parameters may have.
    """
    layers: list[Any] = []
    if any(_GLOBAL_HOOKS) or not _collect(model, layers):
        return []
    trained: list[Tensor] = []
    for before, layer in zip([None, *layers], layers, strict=False):
        if type(layer) is nn.Linear:
            if dimensions != 2 or len(layer._parameters) != 2:
                return []
            trained += [p for p in layer._parameters.values() if p is not None and p.requires_grad]
        elif type(layer) is nn.Flatten:
            dimensions = min(dimensions, 2) if (layer.start_dim, layer.end_dim) == (1, -1) else 0
        elif type(before) is not nn.Linear and vars(layer).get("inplace"):
            return []  # it may change the app's data, or what a backward pass needs
    for parameter in trained:
        if type(parameter) is not nn.Parameter or id(parameter) not in plain_parameters:
            return []
    return layers if trained and dimensions == 2 else []


def _collect(module: Any, layers: list[nn.Module]) -> bool:
    kind = type(module)
    if kind in _LAYERS:
        layers.append(module)
    elif kind is nn.Sequential:
        for member in module._modules.values():
            if not _collect(member, layers):
                return False
    else:
        return False
    return _is_unaltered(module)


def _is_unaltered(module: nn.Module) -> bool:
    fields = vars(module)
    return not (
        fields["_forward_pre_hooks"]
        or fields["_forward_hooks"]
        or fields["_backward_pre_hooks"]
        or fields["_backward_hooks"]
        or "forward" in fields
        or not is_pytorchs_own(type(module).forward)
    )


def is_cross_entropy(loss: Any) -> bool:
    """Whether a loss is PyTorch's cross entropy, with its default settings."""
    if loss is functional.cross_entropy:
        return is_pytorchs_own(loss)
    return (
        type(loss) is nn.CrossEntropyLoss
        and (loss.reduction, loss.ignore_index, loss.label_smoothing) == ("mean", _IGNORED_CLASS, 0)
        and loss._buffers["weight"] is None
        and _is_unaltered(loss)
    )


def is_labelled_batch(inputs: Any, targets: Any) -> bool:
    """Whether these are plain tensors of some examples, with a class for each."""
    return (
        type(inputs) is Tensor
        and type(targets) is Tensor
        and inputs.dtype in _FLOATS
        and targets.dtype is torch.int64
        and inputs.layout is torch.strided
        and not inputs.requires_grad
        and targets.dim() == 1
    )


def dense_gradients(
    layers: list[Any], inputs: Tensor, targets: Tensor, one: Tensor
) -> tuple[Tensor, list[Product]]:
    """Return the cross entropy and its gradients. `one` is a 1 of the inputs' type and device."""
    scores, kept = _forward(layers, inputs)
    logs = scores.log_softmax(1)
    loss, count = _NLL_LOSS(logs, targets, None, _MEAN, _IGNORED_CLASS)
    gradient = _NLL_GRADIENT(one, logs, targets, None, _MEAN, _IGNORED_CLASS, count)
    gradient = torch._log_softmax_backward_data(gradient, logs, 1, logs.dtype)

    products = []
    while kept:
        layer, needed = kept.pop()
        kind = type(layer)
        if kind is nn.Linear:
            weight, bias = layer._parameters["weight"], layer._parameters["bias"]
            products.append(Product(_trained(weight), _trained(bias), needed, gradient))
            if kept:
                gradient = gradient.mm(weight)
        elif kind in _ACTIVATIONS:
            _, derivative, more = _ACTIVATIONS[kind]
            gradient = derivative(gradient, needed, *more)
        else:
            gradient = gradient * needed
    return loss, products


def _forward(layers: list[Any], values: Tensor) -> tuple[Tensor, list[tuple[Any, Tensor]]]:
    """Also returns each layer from the first trained one on, with what its backward pass needs."""
    kept: list[tuple[Any, Tensor]] = []
    for layer in layers:
        kind = type(layer)
        if kind is nn.Linear:
            weight, bias = layer._parameters["weight"], layer._parameters["bias"]
            if kept or weight.requires_grad or (bias is not None and bias.requires_grad):
                kept.append((layer, values))
            values = functional.linear(values, weight, bias)
            continue
        if kind in _ACTIVATIONS:
            needed = values = _ACTIVATIONS[kind][0](values)
        elif kind is nn.Dropout and layer.training:
            needed = functional.dropout(torch.ones_like(values), layer.p)
            values = values * needed
        else:
            values = values.flatten(1) if kind is nn.Flatten else values
            continue
        if kept:
            kept.append((layer, needed))
    return values, kept


def _trained(parameter: Tensor | None) -> Tensor | None:
    return parameter if parameter is not None and parameter.requires_grad else None
