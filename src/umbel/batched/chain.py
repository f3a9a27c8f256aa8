"""The backward pass through a graph that is one chain of well-known operations.

The model's own `forward` has run as usual, so autograd's graph says exactly what it has computed.
Walking that graph here saves the cost of autograd's engine, and a dense layer's gradient can be
handed to the optimizer as a `Product`, without being multiplied out.
"""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from umbel.batched.updates import Product, add_gradient


def node_names(operations: str) -> frozenset[str]:
    """The names of these operations' nodes in a graph. PyTorch numbers their variants."""
    return frozenset(f"{name}Backward{n}" for name in operations.split() for n in (0, 1))


ACTIVATIONS = node_names("Relu LeakyRelu Elu Gelu Silu Hardtanh Hardswish Sigmoid Tanh")
_PRODUCTS = node_names("Addmm Mm")
_VIEWS = node_names("View UnsafeView ReshapeAlias Squeeze Unsqueeze")
_BROADCASTING = node_names("Mul Div MseLoss SmoothL1Loss BinaryCrossEntropyWithLogits")
"""Their results may have another shape or type than their operands."""
_KNOWN = (
    ACTIVATIONS
    | _BROADCASTING
    | _VIEWS
    | node_names(
        "Clone Mean NativeDropout Softmax LogSoftmax"
        " NllLoss BinaryCrossEntropy Convolution MaxPool2DWithIndices AvgPool2D Embedding"
        " NativeBatchNorm CudnnBatchNorm NativeLayerNorm"
    )
)


class Link(NamedTuple):
    """One operation of a chain."""

    name: str
    node: Any
    parameters: list[Tensor | None]
    """For each operand, the parameter that it is, if it is one that is trained."""
    onward: int | None
    """Which operand is the result of the next link. None for the last link."""


def chain_of(result: Tensor) -> list[Link] | None:
    """The operations that have made a tensor, last first. None unless they are a known chain."""
    links: list[Link] = []
    node: Any = result.grad_fn
    while node is not None:
        name = type(node).__name__
        operands = [operand for operand, _ in node.next_functions]
        if name in _PRODUCTS:
            if not _is_dense_layer(node, operands):
                return None
            operands[-1] = operands[-1] and operands[-1].next_functions[0][0]
        elif name not in _KNOWN:
            return None
        parameters = [getattr(operand, "variable", None) for operand in operands]
        onward = None
        for place, operand in enumerate(operands):
            if operand is not None and parameters[place] is None:
                if onward is not None:
                    return None
                onward = place
        if onward is None and name in _VIEWS:  # of a parameter, which an update would change
            return None
        links.append(Link(name, node, parameters, onward))
        node = None if onward is None else operands[onward]
    return links


def _is_dense_layer(node: Any, operands: list[Any]) -> bool:
    """Whether a product is `bias + inputs @ weight.T`, as `nn.Linear` computes it."""
    *biases, inputs, transposed = operands
    if hasattr(inputs, "variable"):
        return False
    if transposed is not None and not (
        type(transposed).__name__ == "TBackward0"
        and hasattr(transposed.next_functions[0][0], "variable")
    ):
        return False
    if not biases:
        return True
    bias = getattr(biases[0], "variable", None)
    is_row = biases[0] is None or (
        bias is not None and bias.shape == node._saved_mat2_sym_sizes[1:]
    )
    return bool(is_row and node._saved_alpha == 1 and node._saved_beta == 1)


def may_walk(links: list[Link], plain_parameters: Container[int]) -> bool:
    """Whether all of a chain's parameters are real, have no gradient yet, and have these ids."""
    for link in links:
        for parameter in link.parameters:
            if parameter is not None and (
                id(parameter) not in plain_parameters
                or parameter.grad is not None
                or parameter.is_complex()
            ):
                return False
    return bool(links)


def walk(links: list[Link], gradient: Tensor) -> list[Product]:
    """Return the dense layers' gradients, and give all other parameters theirs as `grad`."""
    products = []
    for name, node, parameters, onward in links:
        if name in _PRODUCTS:
            weight, bias = parameters[-1], parameters[0] if len(parameters) == 3 else None
            saved_inputs = "_saved_mat1" if len(parameters) == 3 else "_saved_self"
            inputs = gradient if weight is None else getattr(node, saved_inputs)
            products.append(Product(weight, bias, inputs, gradient))
            if onward is not None:
                gradient = gradient.mm(node._saved_mat2.t())
            continue
        if name == "MaxPool2DWithIndicesBackward0" and node._saved_result1.stride(-1) != 1:
            gradient = gradient.contiguous(memory_format=torch.channels_last)
        results = node(gradient)
        if len(parameters) == 1:
            results = (results,)
        for parameter, result in zip(parameters, results, strict=True):
            if parameter is not None:
                add_gradient(parameter, _conformed(result, parameter))
        if onward is not None:
            gradient = results[onward]
            if name in _BROADCASTING:
                gradient = _conformed(gradient, node.next_functions[onward][0]._input_metadata[0])
    return products


def _conformed(gradient: Tensor, operand: Any) -> Tensor:
    """Bring a gradient to its operand's shape and type, as autograd's engine does."""
    if gradient.shape != tuple(operand.shape):
        gradient = gradient.sum_to_size(operand.shape)
    return gradient if gradient.dtype is operand.dtype else gradient.to(operand.dtype)
