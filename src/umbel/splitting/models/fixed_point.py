"""Turns a graph of float layers into int8, given the quantisation of each tensor.

A quantised file states those, and gets its own integers back. For a float model, `calibrate`
measures them. The formulas are those of LiteRT, down to which products are rounded to 32 bits.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from umbel.errors import InputError
from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.models.graph import FixedPoint, GraphLayer, Quantisation
from umbel.splitting.models.graph_network import GraphNetwork, check_graph
from umbel.splitting.models.kernels import ADD_HEADROOM_BITS

_MAX_BIAS = 2**30
_MIN_SCALE = 1e-20
_KEEP_SCALE = ("max_pool", "average_pool")


def calibrate(network: GraphNetwork, samples: Floats) -> GraphNetwork:
    """Quantise a float network, with ranges that cover its values on these rows of inputs."""
    low = high = np.zeros(len(network.shapes))  # each range must hold 0, which padding stands for
    for tensors in network.traces(samples):
        low = np.minimum(low, [tensor.min() for tensor in tensors])
        high = np.maximum(high, [tensor.max() for tensor in tensors])
    scales = np.maximum((high - low) / 255, _MIN_SCALE).astype(np.float32)
    zero_points = np.rint(-128 - low / scales)
    found = {n: Quantisation(float(scales[n]), int(zero_points[n])) for n in range(len(scales))}
    for number, layer in enumerate(network.layers, start=1):
        if layer.kind in _KEEP_SCALE:
            del found[number]
    return to_int8(network, found, [None] * len(network.layers), rounds_like_litert=False)


def to_int8(
    network: GraphNetwork,
    quantisations: Mapping[int, Quantisation],
    weight_scales: Sequence[Floats | None],
    *,
    rounds_like_litert: bool,
) -> GraphNetwork:
    """Return the network in int8.

    Args:
        network: The network in floats.
        quantisations: By the number of the tensor. A pool without one keeps its input's.
        weight_scales: For each layer, the scale of each channel's weights, if the file has them.
        rounds_like_litert: Round twice in all but dense layers. Otherwise round once.
    """
    known, layers = dict(quantisations), []
    for number, (layer, scales) in enumerate(zip(network.layers, weight_scales, strict=True), 1):
        if layer.kind in _KEEP_SCALE and layer.inputs[0] in known:
            known.setdefault(number, known[layer.inputs[0]])
        if not known.keys() >= {*layer.inputs, number}:
            raise InputError(
                f"it is quantised only in part: layer {number} ({layer.kind}) works on floats; "
                "quantise all of it, or give the float model and --precision int8"
            )
        sources = [known[each] for each in layer.inputs]
        layers.append(_layer_to_int8(layer, sources, known[number], scales, rounds_like_litert))
    result = replace(
        network,
        layers=tuple(layers),
        input_quantisation=known[0],
        score_quantisation=known[len(layers)],
    )
    check_graph(result)
    return result


def _layer_to_int8(
    layer: GraphLayer,
    sources: list[Quantisation],
    result: Quantisation,
    weight_scales: Floats | None,
    rounds_like_litert: bool,
) -> GraphLayer:
    source, factors = sources[0], np.empty(0)
    if layer.weights is not None:
        scales = _weight_scales(layer, source, weight_scales)
        factors = source.scale * scales / result.scale
        layer = replace(
            layer,
            weights=np.rint(layer.weights / scales[:, None, None, None]).astype(np.int8),
            bias=np.rint(layer.bias / (source.scale * scales)).astype(np.int32),
        )
    elif layer.kind == "add":
        common = 2 * max(each.scale for each in sources)
        last = common / (2**ADD_HEADROOM_BITS * result.scale)
        factors = np.array([*(each.scale / common for each in sources), last])
    elif layer.kind == "multiply":
        factors = np.array([source.scale * sources[1].scale / result.scale])
    elif layer.kind == "mean":
        factors = np.array([source.scale / result.scale])
    multipliers, shifts = _to_fixed_point(factors)
    if layer.kind == "dense" and rounds_like_litert:
        multipliers = _rounding_as_doubles(factors, multipliers, shifts)
    if layer.kind == "mean":
        count = layer.operations
        extra = np.minimum(count.bit_length() - 1, 62 - shifts)
        multipliers, shifts = (multipliers << extra) // count, shifts + extra
    low, high = result.encode(np.array([layer.low, layer.high])).tolist()
    fixed_point = FixedPoint(
        input_zero_points=tuple(each.zero_point for each in sources),
        zero_point=result.zero_point,
        multipliers=multipliers,
        shifts=shifts,
        rounds_twice=rounds_like_litert and layer.kind != "dense",
    )
    return replace(layer, low=low, high=high, fixed_point=fixed_point)


def _weight_scales(layer: GraphLayer, source: Quantisation, stated: Floats | None) -> Any:
    """Return the stated scales if they give int8 weights, and else the finest that do."""
    weights, bias = layer.weights.reshape(len(layer.bias), -1), np.abs(layer.bias.astype(float))
    if stated is not None and np.all(stated > 0):
        steps = weights / stated[:, None]
        is_int8 = np.abs(steps - np.clip(np.rint(steps), -128, 127)).max() < 0.01
        if is_int8 and np.all(bias / (source.scale * stated) < 2**31):
            return stated
    coarsest = np.maximum(bias / source.scale / _MAX_BIAS, _MIN_SCALE)
    return np.maximum(np.abs(weights.astype(float)).max(axis=1) / 127, coarsest)


def _rounding_as_doubles(factors: Floats, multipliers: Ints, shifts: Ints) -> Ints:
    """Adjust each multiplier's last bit, so that it rounds every sum as its 64-bit factor does.

    LiteRT's dense layers multiply in doubles, which a microcontroller should not have to. The two
    can differ only for the sums on either side of the border between two steps.
    """
    with np.errstate(divide="ignore"):
        above = np.minimum(np.ceil((np.arange(256) + 0.5) / factors[:, None]), 2**31)
    sums, shift = np.hstack([above - 1, above]).astype(np.int64), shifts[:, None]
    wanted = np.floor(sums * factors[:, None] + 0.5)
    choices = np.clip(multipliers + np.array([[0], [-1], [1]]), 0, 2**31 - 1)
    errors = [
        ((sums * each[:, None] + (1 << shift >> 1)) >> shift != wanted).sum(1) for each in choices
    ]
    return np.asarray(np.choose(np.argmin(errors, axis=0), choices))


def _to_fixed_point(factors: Floats) -> tuple[Ints, Ints]:
    """Write each factor as a multiplier of 31 bits, and the number of bits to shift right."""
    fraction, exponent = np.frexp(np.minimum(factors, math.ldexp(1, 29)))
    multipliers = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
    has_carried = multipliers == 2**31
    multipliers, shifts = multipliers >> has_carried, 31 - exponent.astype(np.int64) - has_carried
    return np.where(shifts > 62, 0, multipliers), np.minimum(shifts, 62)
