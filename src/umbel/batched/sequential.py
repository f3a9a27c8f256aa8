"""The gradients of a classifier that is a sequence of PyTorch's own modules, without autograd.

None of the app's code runs in such a model, so what it computes is known from its modules' types.
"""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as modules

from umbel.batched.channels_last import MIN_CHANNELS
from umbel.batched.layers import (
    LAYERS,
    Convolution,
    Flatten,
    KnownLayer,
    MaxPooling,
    has_usual_settings,
)
from umbel.batched.updates import Gradients, is_pytorchs_own

_FLOATS = (torch.float32, torch.float64)
_NLL_LOSS = torch.ops.aten.nll_loss_forward.default
_NLL_GRADIENT = torch.ops.aten.nll_loss_backward.default
_MEAN, _IGNORED_CLASS = 1, -100
_GLOBAL_HOOKS = (
    modules._global_forward_pre_hooks,
    modules._global_forward_hooks,
    modules._global_backward_pre_hooks,
    modules._global_backward_hooks,
)


def layers_of(
    model: nn.Module, dimensions: int, plain_parameters: Container[int]
) -> list[KnownLayer]:
    """Return a model's layers if all are known, and else an empty list.

    Args:
        model: The model.
        dimensions: How many its inputs have.
        plain_parameters: The ids that trained parameters may have.
    """
    layers: list[KnownLayer] = []
    if any(_GLOBAL_HOOKS) or not _collect(model, layers):
        return []
    is_trained = pools = False
    for layer in layers:
        if layer.takes and dimensions not in layer.takes:
            return []
        dimensions = 2 if type(layer) is Flatten else dimensions
        pools = pools or type(layer) is MaxPooling
        for parameter in layer.trained:
            if type(parameter) is not nn.Parameter or id(parameter) not in plain_parameters:
                return []
        layer.is_first = not is_trained
        is_trained = is_trained or bool(layer.trained)
    if pools:
        _arrange_for_pooling(layers)
    return layers if is_trained and dimensions == 2 else []


def _collect(module: Any, layers: list[KnownLayer]) -> bool:
    kind = type(module)
    if kind is nn.Sequential:
        for member in module._modules.values():
            if not _collect(member, layers):
                return False
    elif kind in LAYERS and has_usual_settings(module):
        # Elsewhere, working in place may change the app's data, or what a backward pass needs.
        follows_product = layers and type(layers[-1].module) in (nn.Linear, nn.Conv2d)
        if vars(module).get("inplace") and not follows_product:
            return False
        layers.append(LAYERS[kind](module))
    elif kind is not nn.Identity:
        return False
    return _is_unaltered(module)


def _arrange_for_pooling(layers: list[KnownLayer]) -> None:
    """Have as little as possible be computed on the images before they are pooled."""
    for place in range(len(layers) - 1):
        if type(layers[place].module) is nn.ReLU and type(layers[place + 1]) is MaxPooling:
            layers[place], layers[place + 1] = layers[place + 1], layers[place]  # they commute
    convolutions = [layer for layer in layers if isinstance(layer, Convolution)]
    is_wide = all(
        layer.weight.is_cpu
        and layer.weight.dtype is torch.float32
        and len(layer.weight) >= MIN_CHANNELS
        for layer in convolutions
    )
    for layer in convolutions:
        following = layers[layers.index(layer) + 1 :][:1]
        layer.pooling = next((one for one in following if isinstance(one, MaxPooling)), None)
        layer.order = torch.channels_last if is_wide else torch.contiguous_format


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


def loss_and_gradients(
    layers: list[KnownLayer], inputs: Tensor, targets: Tensor, one: Tensor
) -> tuple[Tensor, Gradients]:
    """Return the cross entropy and its gradients. `one` is a 1 of the inputs' type and device."""
    values = inputs
    for layer in layers:
        values = layer.forward(values)
    logs = values.log_softmax(1)
    loss, count = _NLL_LOSS(logs, targets, None, _MEAN, _IGNORED_CLASS)
    gradient = _NLL_GRADIENT(one, logs, targets, None, _MEAN, _IGNORED_CLASS, count)
    gradient = torch._log_softmax_backward_data(gradient, logs, 1, logs.dtype)
    found = Gradients([], [])
    for layer in reversed(layers):
        gradient = layer.backward(gradient, found)
        if layer.is_first:
            break
    return loss, found
