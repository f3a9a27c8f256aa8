"""The backward pass through a graph that is one chain of well-known operations.

The model's own `forward` has run as usual, so autograd's graph says exactly what it has computed.
Walking that graph here saves the cost of autograd's engine, and a dense layer's gradient can be
handed to the optimizer as a `Product`, without being multiplied out.
"""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from umbel.batched.updates import Gradients, Product


def node_names(operations: str) -> frozenset[str]:
    """The names of these operations' nodes in a graph. PyTorch numbers their variants."""
    return frozenset(f"{name}Backward{n}" for name in operations.split() for n in (0, 1))


ACTIVATIONS = node_names("Relu LeakyRelu Elu Gelu Silu Hardtanh Hardswish Sigmoid Tanh")
_PRODUCTS = {"AddmmBackward0": "_saved_mat1", "MmBackward0": "_saved_self"}
"""Where each keeps its inputs."""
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
_Leaf: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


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
    links = []
    node: Any = result.grad_fn
    while node is not None:
        name = type(node).__name__
        edges = node.next_functions
        if name in _PRODUCTS:
            edges = _edges_of_dense_layer(node, edges)
        elif name not in _KNOWN:
            return None
        parameters: list[Tensor | None] = []
        onward = following = None
        for operand, _ in edges:
            if type(operand) is _Leaf:
                parameters.append(operand.variable)
                continue
            if operand is not None:
                if following is not None:
                    return None
                onward, following = len(parameters), operand
            parameters.append(None)
        # An update of a parameter would change a view of it, which a `Product` may hold.
        if not edges or (following is None and name in _VIEWS):
            return None
        links.append(Link(name, node, parameters, onward))
        node = following
    return links


def _edges_of_dense_layer(node: Any, edges: Any) -> Any:
    """The edges to the bias, inputs and weight. Empty unless it is `bias + inputs @ weight.T`."""
    inputs, weight = edges[-2:]
    if type(inputs[0]) is _Leaf:
        return ()
    if weight[0] is not None:
        if type(weight[0]).__name__ != "TBackward0":
            return ()
        weight = weight[0].next_functions[0]
        if type(weight[0]) is not _Leaf:
            return ()
    if len(edges) == 2:
        return (None, 0), inputs, weight
    bias = edges[0][0]
    is_row = bias is None or (
        type(bias) is _Leaf and bias.variable.shape == node._saved_mat2_sym_sizes[1:]
    )
    is_unscaled = node._saved_alpha == 1 and node._saved_beta == 1
    return (edges[0], inputs, weight) if is_row and is_unscaled else ()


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


def walk(links: list[Link], gradient: Tensor) -> Gradients:
    """Return the gradients of a chain's parameters, given that of its result."""
    found = Gradients([], [])
    for name, node, parameters, onward in links:
        if name in _PRODUCTS:
            bias, _, weight = parameters
            inputs = gradient if weight is None else getattr(node, _PRODUCTS[name])
            found.products.append(Product(weight, bias, inputs, gradient))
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
                found.tensors.append((parameter, _conformed(result, parameter)))
        if onward is not None:
            gradient = results[onward]
            if name in _BROADCASTING:
                gradient = _conformed(gradient, node.next_functions[onward][0]._input_metadata[0])
    return found


def _conformed(gradient: Tensor, operand: Any) -> Tensor:
    """Bring a gradient to its operand's shape and type, as autograd's engine does."""
    if gradient.shape != tuple(operand.shape):
        gradient = gradient.sum_to_size(operand.shape)
    return gradient if gradient.dtype is operand.dtype else gradient.to(operand.dtype)
