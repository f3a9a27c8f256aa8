"""Builds a graph of layers from the operators that a model's reader finds.

Files reshape, transpose and pad their tensors in many ways, none of which a node should have to do.
So a reader holds each tensor as a `TensorView`, on which those operators are numpy's own. The
builder works out from a view how a layer reads the stored tensor.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from umbel.errors import InputError
from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.models.graph import (
    GraphLayer,
    LayerKind,
    Pair,
    Quantisation,
    SlidingWindow,
    TensorShape,
)
from umbel.splitting.models.graph_draft import DraftLayer, GraphDraft
from umbel.splitting.models.graph_network import (
    MAX_ACTIVATIONS,
    MAX_GRAPH_LAYERS,
    GraphNetwork,
    Interface,
    check_limit,
)
from umbel.splitting.models.network import MAX_WEIGHTS, Head

_PADDING = -1
_AFTER_HEAD = -1
_DRAFTS_PER_LAYER = 4  # a normalisation and an activation are drafts of their own, until fused


class TensorView(NamedTuple):
    """A tensor as the file sees it: each cell of `places` numbers a value of a stored tensor."""

    tensor: int
    places: Ints

    def reshape(self, shape: Sequence[int]) -> "TensorView":
        """Return the same values in another shape."""
        return TensorView(self.tensor, self.places.reshape(shape))

    def transpose(self, axes: Sequence[int] | None) -> "TensorView":
        """Return the same values with the axes in another order."""
        return TensorView(self.tensor, self.places.transpose(axes))

    def pad(self, widths: Any) -> "TensorView":
        """Surround the values with zeros. `widths` has a pair for each axis."""
        size = math.prod((np.sum(widths, axis=1, dtype=object) + self.places.shape).tolist())
        check_limit(size, MAX_ACTIVATIONS, "activations")
        return TensorView(self.tensor, np.pad(self.places, widths, constant_values=_PADDING))


class GraphBuilder:
    """Collects operators into layers. An image is a view of 1 x rows x columns x channels."""

    def __init__(self, input_shape: Sequence[int]) -> None:
        check_limit(math.prod(input_shape), MAX_ACTIVATIONS, "activations")
        self.input = TensorView(0, np.arange(math.prod(input_shape)).reshape(input_shape))
        self._draft = GraphDraft()
        self._scores: TensorView | None = None
        self._activations = self._weights = 0

    def convolve(
        self,
        image: TensorView,
        weights: Floats,
        bias: Any,
        *,
        window: SlidingWindow,
        size: Pair,
        scales: Floats | None = None,
    ) -> TensorView:
        """Convolve with a filter (rows x columns x channels of a group) for each output channel.

        `size` is the number of rows and columns of the result, and `scales` has the quantisation of
        each filter.
        """
        channels, depth = image.places.shape[-1], weights.shape[3]
        layer = GraphLayer(
            kind="depthwise" if depth == 1 < channels else "convolution",
            inputs=(),
            shape=TensorShape(*size, len(weights)),
            window=window,
            weights=weights,
            bias=np.zeros(len(weights)) + bias,
            groups=channels // depth,
        )
        return self._slide(image, layer, scales)

    def pool(
        self, image: TensorView, kind: LayerKind, window: SlidingWindow, size: Pair
    ) -> TensorView:
        """Pool each channel. `size` is the number of rows and columns of the result."""
        image = self._without_padding(image)
        shape = TensorShape(*size, image.places.shape[-1])
        return self._slide(image, GraphLayer(kind=kind, inputs=(), shape=shape, window=window))

    def reduce(self, view: TensorView, kind: LayerKind, axes: Sequence[int]) -> TensorView:
        """Pool along whole axes, which are then left out of the result."""
        view = self._without_padding(view)
        ends = range(-len(axes), 0)
        groups = np.moveaxis(view.places, list(axes), ends)
        groups = groups.reshape(*groups.shape[: -len(axes)], -1)
        layout = self._layout(view.tensor, groups.reshape(-1, 1, groups.shape[-1]).T)
        cells = np.array(np.unravel_index(np.argsort(layout, axis=None)[groups], layout.shape))
        is_pooled = np.ptp(cells, axis=-1).reshape(3, -1).any(axis=1)
        rows, columns, channels = np.where(is_pooled, layout.shape, 1).tolist()
        if channels > 1 or rows * columns != groups.shape[-1]:
            raise InputError("it pools across channels, or across a reshaped part of an image")
        shape = TensorShape(*np.where(is_pooled, 1, layout.shape).tolist())
        window = SlidingWindow((rows, columns))
        result = self._append(
            GraphLayer(kind=kind, inputs=(view.tensor,), shape=shape, window=window)
        )
        return TensorView(result.tensor, result.places[0][tuple(cells.min(axis=-1))])

    def dense(
        self, view: TensorView, weights: Floats, bias: Any, scales: Floats | None = None
    ) -> TensorView:
        """Multiply the last axis by a matrix with a row for each output, and add a bias."""
        view, (outputs, inputs) = self._without_padding(view), weights.shape
        layout = self._layout(view.tensor, view.places.reshape(-1, 1, inputs))
        if view.places.size == inputs:
            filters = weights[:, np.argsort(view.places, axis=None)[layout]]
            shape = TensorShape(1, 1, outputs)
        elif np.array_equal(view.places.reshape(-1, inputs), layout.reshape(-1, layout.shape[2])):
            filters, shape = (
                weights[:, None, None],
                TensorShape(len(layout), layout.shape[1], outputs),
            )
        else:
            raise InputError(
                "it takes neither all values of an example, nor all channels of a cell"
            )
        layer = GraphLayer(
            kind="dense",
            inputs=(view.tensor,),
            shape=shape,
            window=SlidingWindow(filters.shape[1:3]),
            weights=filters,
            bias=np.zeros(outputs) + bias,
        )
        return self._append(layer, scales).reshape((*view.places.shape[:-1], outputs))

    def combine(self, kind: LayerKind, left: TensorView, right: TensorView) -> TensorView:
        """Add or multiply two tensors of the same shape."""
        left, right = self._without_padding(left), self._without_padding(right)
        if left.places.shape != right.places.shape:
            raise InputError("it adds tensors of different shapes")
        # One of the two may be the input, whose layout is still open.
        settled, other = (
            (left, right) if self._draft.layout(left.tensor) is not None else (right, left)
        )
        layout = self._layout(settled.tensor, settled.places.reshape(1, 1, -1))
        aligned = other.places.ravel()[np.argsort(settled.places, axis=None)[layout]]
        if not np.array_equal(self._layout(other.tensor, aligned), aligned):
            raise InputError("it adds tensors whose values are in different orders")
        shape = TensorShape(*layout.shape)
        result = self._append(
            GraphLayer(kind=kind, inputs=(left.tensor, right.tensor), shape=shape)
        )
        return TensorView(result.tensor, np.argsort(layout, axis=None)[settled.places])

    def scale(
        self,
        view: TensorView,
        factor: Any = 1.0,
        shift: Any = 0.0,
        limits: tuple[float, float] = (-math.inf, math.inf),
    ) -> TensorView:
        """Multiply by constants, add constants, and clamp to the `limits`."""
        view = self._without_padding(view)
        order = np.argsort(view.places, axis=None)
        factor, shift = (
            np.broadcast_to(c, view.places.shape).ravel()[order] for c in (factor, shift)
        )
        self._count(view.places.size)
        return TensorView(self._draft.add_scaling(view.tensor, factor, shift, limits), view.places)

    def quantise(self, view: TensorView, quantisation: Quantisation) -> TensorView:
        """Round the values to int8."""
        if not (math.isfinite(quantisation.scale) and quantisation.scale > 0):
            raise InputError(f"it has a tensor with the scale {quantisation.scale}")
        if view.tensor == _AFTER_HEAD:
            self._draft.head_quantisation = quantisation
            return view
        if self._draft.quantisation(view.tensor) not in (None, quantisation):
            view = self.scale(view)
        self._draft.quantisations[view.tensor] = quantisation
        return view

    def end_with(self, view: TensorView, head: Head, axis: int, beta: float = 1.0) -> TensorView:
        """Apply softmax, or its logarithm, along an axis."""
        view = self._without_padding(view)
        if view.places.shape[axis] != view.places.size:
            raise InputError("it is not taken over all values of an example")
        self._scores, self._draft.head, self._draft.head_beta = view, head, beta
        return TensorView(_AFTER_HEAD, view.places)

    def build(
        self, output: TensorView, interface: Interface, *, rounds_like_litert: bool
    ) -> GraphNetwork:
        """Return the network that computes this view."""
        if output.tensor == _AFTER_HEAD and self._scores:
            output = TensorView(self._scores.tensor, output.places)
        elif self._scores:
            raise InputError("it has a softmax that is not its output")
        output = self._without_padding(output)
        self._layout(0, self.input.places.reshape(1, 1, -1))
        return self._draft.finish(output.tensor, output.places, interface, rounds_like_litert)

    def _slide(
        self, image: TensorView, layer: GraphLayer, scales: Floats | None = None
    ) -> TensorView:
        """Add a layer that moves a window over an image, which may be padded or transposed."""
        cells, (top, left) = _unpadded(image)
        window = layer.window
        window = window._replace(padding=(window.padding[0] + top, window.padding[1] + left))
        layer, turned = replace(layer, inputs=(image.tensor,), window=window), cells.swapaxes(0, 1)
        # Files hold a sequence as one row. As one column, it can be cut into bands.
        layout = self._layout(image.tensor, turned if len(cells) == 1 else cells)
        if np.array_equal(layout, cells):
            return self._append(layer, scales)
        if not np.array_equal(layout, turned):
            raise InputError("it reads a tensor that was reshaped into another image")
        layer = replace(
            layer,
            shape=TensorShape(layer.shape.columns, layer.shape.rows, layer.shape.channels),
            window=SlidingWindow(*((across, down) for down, across in window)),
            weights=None if layer.weights is None else layer.weights.swapaxes(1, 2),
        )
        return self._append(layer, scales).transpose((0, 2, 1, 3))

    def _without_padding(self, view: TensorView) -> TensorView:
        """Return the view, after adding a layer that stores its padding if it has any."""
        if view.tensor == _AFTER_HEAD:
            raise InputError(f"it follows a {self._draft.head}; Umbel takes one only last")
        if view.places.min() != _PADDING:
            return view
        _, rows, columns, channels = _image_shape(view)
        ones = np.ones((channels, 1, 1, 1))
        padded = self.convolve(
            view, ones, 0, window=SlidingWindow(), size=(rows, columns), scales=ones.ravel()
        )
        quantisation = self._draft.quantisation(view.tensor)
        return self.quantise(padded, quantisation) if quantisation else padded

    def _layout(self, tensor: int, proposal: Ints) -> Ints:
        """Return the place of each row, column and channel of a stored tensor.

        The first layer that reads the input decides how it is stored, with its `proposal`.
        """
        if tensor == _AFTER_HEAD:
            raise InputError(f"it follows a {self._draft.head}; Umbel takes one only last")
        if (layout := self._draft.layout(tensor)) is None:
            layout = self._draft.input_layout = proposal
        return layout

    def _append(self, layer: GraphLayer, scales: Floats | None = None) -> TensorView:
        self._count(layer.shape.size, layer.filter_size * layer.shape.channels)
        self._draft.layers.append(DraftLayer(layer, scales))
        return TensorView(
            len(self._draft.layers), np.arange(layer.shape.size).reshape(1, *layer.shape)
        )

    def _count(self, activations: int, weights: int = 0) -> None:
        """Refuse a network that is too large before its tensors are made."""
        self._activations += activations
        self._weights += weights
        check_limit(self._activations // _DRAFTS_PER_LAYER, MAX_ACTIVATIONS, "activations")
        check_limit(len(self._draft.layers) // _DRAFTS_PER_LAYER, MAX_GRAPH_LAYERS, "layers")
        check_limit(activations, MAX_ACTIVATIONS, "activations")
        check_limit(self._weights, MAX_WEIGHTS, "weights")


def _image_shape(view: TensorView) -> tuple[int, ...]:
    if view.places.ndim != 4 or len(view.places) != 1:
        raise InputError(f"it takes a tensor of {view.places.shape}, which is not one image")
    return tuple(view.places.shape)


def _unpadded(image: TensorView) -> tuple[Ints, Pair]:
    """Return an image's places without the padding, and the padding above and to the left."""
    _image_shape(image)
    is_stored = (image.places[0] != _PADDING).all(axis=2)
    rows, columns = np.flatnonzero(is_stored.any(axis=1)), np.flatnonzero(is_stored.any(axis=0))
    if not rows.size:
        raise InputError("it reads a tensor whose channels are padded")
    cells = image.places[0, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    if cells.min() == _PADDING:
        raise InputError("it reads a tensor that was padded and then reshaped")
    return cells, (int(rows[0]), int(columns[0]))
