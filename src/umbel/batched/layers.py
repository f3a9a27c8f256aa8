"""The forward and backward passes of PyTorch's simplest layers, without autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from umbel.batched.updates import Gradients, Product

_aten = torch.ops.aten


class KnownLayer:
    """Stands for a module. `forward` keeps what the next `backward` needs."""

    takes: tuple[int, ...] | None = None
    """How many dimensions its inputs may have; None for any number."""
    trained: tuple[Tensor, ...] = ()
    is_first = False
    """Whether no layer before it is trained, so that nothing needs its inputs' gradient."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the outputs."""
        raise NotImplementedError

    def backward(self, gradient: Tensor, found: Gradients) -> Tensor:
        """Add its parameters' gradients to `found`, and return the gradient of its inputs."""
        raise NotImplementedError


class _Weighted(KnownLayer):
    def __init__(self, module: Any) -> None:
        self.module = module
        self.weight, self.bias = module._parameters["weight"], module._parameters["bias"]
        both = [p if p is not None and p.requires_grad else None for p in (self.weight, self.bias)]
        self.trained_weight, self.trained_bias = both
        self.trained = tuple([parameter for parameter in both if parameter is not None])


class _Linear(_Weighted):
    takes = (2,)

    def forward(self, inputs: Tensor) -> Tensor:
        self._inputs = inputs
        return functional.linear(inputs, self.weight, self.bias)

    def backward(self, gradient: Tensor, found: Gradients) -> Tensor:
        product = Product(self.trained_weight, self.trained_bias, self._inputs, gradient)
        found.products.append(product)
        return gradient if self.is_first else gradient.mm(self.weight)


class Convolution(_Weighted):
    """An `nn.Conv2d`."""

    takes = (4,)
    order = torch.contiguous_format
    """The order of memory in which it computes."""
    pooling: "MaxPooling | None" = None
    """The next layer, if that is one. Its gradient has the same sums, and fewer values."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the outputs."""
        module = self.module
        self._operands = inputs, self.weight
        if self.order is torch.channels_last:
            # With one channel, `contiguous` would find nothing to do, and the order would be lost.
            self._operands = (
                inputs.to(memory_format=self.order),
                self.weight.to(memory_format=self.order),
            )
        self._settings = module.stride, module.padding, module.dilation
        return torch.conv2d(*self._operands, self.bias, *self._settings, module.groups)

    def backward(self, gradient: Tensor, found: Gradients) -> Tensor:
        """Add its parameters' gradients to `found`, and return the gradient of its inputs."""
        wanted = not self.is_first, self.trained_weight is not None, False
        of_inputs, of_weight, _ = _aten.convolution_backward.default(
            gradient,
            *self._operands,
            None,
            *self._settings,
            False,
            (0, 0),
            self.module.groups,
            wanted,
        )
        if self.trained_weight is not None:
            found.tensors.append((self.trained_weight, of_weight))
        if self.trained_bias is not None:
            summed = self.pooling.gradient if self.pooling else gradient
            found.tensors.append((self.trained_bias, summed.sum((0, 2, 3))))
        return gradient if self.is_first else of_inputs


class MaxPooling(KnownLayer):
    """An `nn.MaxPool2d`."""

    takes = (4,)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the outputs."""
        module = self.module
        sizes = module.kernel_size, module.stride, module.padding, module.dilation
        self._settings = *sizes, module.ceil_mode
        self._inputs = inputs
        pooled: tuple[Tensor, Tensor] = _aten.max_pool2d_with_indices.default(
            inputs, *self._settings
        )
        outputs, self._places = pooled
        return outputs

    def backward(self, gradient: Tensor, found: Gradients) -> Tensor:
        """Return the gradient of its inputs."""
        self.gradient = gradient
        spread: Tensor = _aten.max_pool2d_with_indices_backward.default(
            gradient, self._inputs, *self._settings, self._places
        )
        del self._inputs, self._places  # the largest of all that is kept
        return spread


class Flatten(KnownLayer):
    """An `nn.Flatten` of all dimensions but the batch's."""

    takes = (2, 3, 4, 5)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the outputs."""
        self._inputs = inputs
        return inputs.flatten(1)

    def backward(self, gradient: Tensor, found: Gradients) -> Tensor:
        """Return the gradient in the inputs' order of memory. Kernels are slow on mixed orders."""
        gradient = gradient.reshape(self._inputs.shape)
        is_usual = self._inputs.is_contiguous()
        return gradient if is_usual else torch.empty_like(self._inputs).copy_(gradient)


_ACTIVATIONS: dict[type, tuple[Callable[..., Tensor], Callable[..., Tensor], tuple[int, ...]]] = {
    nn.ReLU: (torch.relu, _aten.threshold_backward.default, (0,)),
    nn.Tanh: (torch.tanh, _aten.tanh_backward.default, ()),
    nn.Sigmoid: (torch.sigmoid, _aten.sigmoid_backward.default, ()),
}
"""Each one's function, its backward pass, and what that takes after the gradient and the result."""


class _Nonlinearity(KnownLayer):
    def __init__(self, module: Any) -> None:
        self.module = module
        self._function, self._derivative, self._more = _ACTIVATIONS[type(module)]

    def forward(self, inputs: Tensor) -> Tensor:
        self._outputs = self._function(inputs)
        return self._outputs

    def backward(self, gradient: Tensor, found: Gradients) -> Tensor:
        return self._derivative(gradient, self._outputs, *self._more)


class _Dropout(KnownLayer):
    def forward(self, inputs: Tensor) -> Tensor:
        self._mask = functional.dropout(
            torch.ones_like(inputs), self.module.p, self.module.training
        )
        return inputs * self._mask

    def backward(self, gradient: Tensor, found: Gradients) -> Tensor:
        return gradient * self._mask


LAYERS: dict[type, type[KnownLayer]] = {
    nn.Linear: _Linear,
    nn.Conv2d: Convolution,
    nn.MaxPool2d: MaxPooling,
    nn.Flatten: Flatten,
    nn.Dropout: _Dropout,
    **dict.fromkeys(_ACTIVATIONS, _Nonlinearity),
}


def has_usual_settings(module: Any) -> bool:
    """Whether the class in `LAYERS` computes what a module does."""
    kind = type(module)
    if kind is nn.Flatten:
        return (module.start_dim, module.end_dim) == (1, -1)
    if kind is nn.MaxPool2d:
        return not module.return_indices
    if kind is nn.Conv2d and (module.padding_mode != "zeros" or isinstance(module.padding, str)):
        return False
    return kind not in (nn.Linear, nn.Conv2d) or len(module._parameters) == 2
