"""Computes the layers of a graph with numpy. firmware/c/umbel_kernels.h does the same in C.

In int8, both give what LiteRT's reference kernels give. Sums are kept in 64-bit floats, which hold
them exactly and multiply much faster than integers.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.models.graph import FixedPoint, GraphLayer, Region

ADD_HEADROOM_BITS = 20
"""An int8 add shifts its inputs left by this much, so that rescaling them loses nothing."""


def shard_of(layer: GraphLayer, region: Region) -> GraphLayer:
    """Return the layer with only the weights that this region of its output needs."""
    if layer.weights is None:
        return layer
    own, fixed = slice(region.first, region.end), layer.fixed_point
    if fixed:
        fixed = replace(fixed, multipliers=fixed.multipliers[own], shifts=fixed.shifts[own])
    return replace(layer, weights=layer.weights[own], bias=layer.bias[own], fixed_point=fixed)


def compute(shard: GraphLayer, region: Region, inputs: Sequence[Any]) -> Any:
    """Compute a region of a layer's output, given the `shard_of` the layer for that region.

    Each input is an array of examples, rows, columns and channels. Only the part that the region
    reads needs to be valid.
    """
    fixed = shard.fixed_point
    if shard.kind in ("max_pool", "average_pool"):
        return np.clip(_pool(shard, region, inputs[0]), shard.low, shard.high)
    zero_points = fixed.input_zero_points if fixed else (0,) * len(inputs)
    centred = [each.astype(float) - zero for each, zero in zip(inputs, zero_points, strict=True)]
    if shard.kind == "add":
        sums = _add([each[region.slices] for each in centred], fixed)
    elif shard.kind == "multiply":
        sums = centred[0][region.slices] * centred[1][region.slices]
    elif shard.kind == "mean":
        sums = _windows(shard, region, centred[0][..., region.first : region.end], 0).sum((-2, -1))
        sums = sums if fixed else sums / shard.operations
    else:
        sums = _convolve(shard, region, centred[0]) + shard.bias
    if fixed:
        last = slice(-1, None) if shard.weights is None else slice(None)
        sums = rescale(sums, fixed, last) + fixed.zero_point
    return np.clip(sums, shard.low, shard.high).astype(float)


def rescale(sums: Floats, fixed: FixedPoint, which: slice) -> Ints:
    """Multiply whole numbers by some of the layer's fixed-point multipliers, and round."""
    product, shift = sums.astype(np.int64) * fixed.multipliers[which], fixed.shifts[which]
    first = np.minimum(shift, 31) if fixed.rounds_twice else np.zeros_like(shift)
    product = (product + (1 << first >> 1)) >> first  # halves go up
    rest = shift - first
    return np.asarray(np.sign(product) * ((np.abs(product) + (1 << rest >> 1)) >> rest))


def _add(terms: list[Floats], fixed: FixedPoint | None) -> Any:
    if fixed is None:
        return sum(terms)
    return sum(
        rescale(term * 2**ADD_HEADROOM_BITS, fixed, slice(number, number + 1))
        for number, term in enumerate(terms)
    )


def _convolve(shard: GraphLayer, region: Region, source: Floats) -> Any:
    windows, weights = _windows(shard, region, source, 0), shard.weights.astype(float)
    if shard.groups == 1:
        return np.tensordot(windows, weights, ((4, 5, 3), (1, 2, 3)))
    depth, per_group = weights.shape[3], shard.shape.channels // shard.groups
    firsts = np.arange(region.first, region.end) // per_group * depth
    return sum(
        windows[..., firsts + channel, row, column] * weights[:, row, column, channel]
        for row, column, channel in np.ndindex(weights.shape[1:])
    )


def _pool(layer: GraphLayer, region: Region, source: Any) -> Any:
    source = source[..., region.first : region.end].astype(float)
    if layer.kind == "max_pool":
        return _windows(layer, region, source, -np.inf).max((-2, -1))
    sums = _windows(layer, region, source, 0).sum((-2, -1))
    counts = _windows(layer, region, np.ones_like(source[:1, ..., :1]), 0).sum((-2, -1))
    if layer.fixed_point:
        return np.sign(sums) * ((np.abs(sums) + counts // 2) // counts)
    return sums / counts


def _windows(layer: GraphLayer, region: Region, source: Floats, filler: float) -> Any:
    """Return a view with the axes of the output's region, and then a window's rows and columns."""
    window = layer.window
    top, bottom = window.reach(0, region.top, region.bottom)
    left, right = window.reach(1, 0, layer.shape.columns)
    padded = np.full((len(source), bottom - top, right - left, source.shape[3]), float(filler))
    inside = source[:, max(top, 0) : max(bottom, 0), : max(right, 0)]
    row, column = max(-top, 0), -left
    padded[:, row : row + inside.shape[1], column : column + inside.shape[2]] = inside
    views = sliding_window_view(padded, (window.span(0), window.span(1)), (1, 2))
    (down, across), (row_gap, column_gap) = window.stride, window.dilation
    return views[:, ::down, ::across, :, ::row_gap, ::column_gap]
