"""The part of a plan file that holds a graph and its cuts. docs/split.md describes it."""

import base64
import math
from dataclasses import fields
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from umbel.errors import InputError
from umbel.splitting.models.graph import (
    FixedPoint,
    GraphLayer,
    LayerKind,
    Quantisation,
    Region,
    SlidingWindow,
    TensorShape,
)
from umbel.splitting.models.graph_network import (
    MAX_GRAPH_LAYERS,
    GraphNetwork,
    Interface,
    check_graph,
)
from umbel.splitting.models.network import Head
from umbel.splitting.packets import MAX_NODES
from umbel.splitting.plan.cuts import Cut, CutAxis, GraphPlacement
from umbel.validation import InputModel

_Numbers = Annotated[list[Annotated[int, Field(ge=-(2**31), lt=2**31)]], Field(fail_fast=True)]
_Counts = Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=MAX_NODES, fail_fast=True)]
_Steps = tuple[Annotated[float, Field(gt=1e-38, lt=1e38)], Annotated[int, Field(ge=-128, le=127)]]


class StoredCut(InputModel):
    """A `Cut`."""

    by: CutAxis
    nodes: _Counts
    sizes: _Counts


class _StoredFixedPoint(InputModel):
    input_zero_points: _Numbers
    zero_point: int
    multipliers: _Numbers
    shifts: _Numbers
    rounds_twice: bool


class _StoredGraphLayer(InputModel):
    kind: LayerKind
    inputs: _Counts
    shape: TensorShape
    window: SlidingWindow
    groups: Annotated[int, Field(ge=1)]
    low: float | None
    high: float | None
    fixed_point: _StoredFixedPoint | None
    weights: str | None
    """Little-endian 32-bit floats, or int8 with 32-bit biases, in base 64."""
    bias: str | None


class StoredGraph(InputModel):
    """A `GraphNetwork`."""

    input_shape: TensorShape
    head: Head | None
    head_beta: Annotated[float, Field(gt=-1e38, lt=1e38)]
    classes: Annotated[list[str], Field(fail_fast=True)]
    is_input_channels_first: bool
    is_output_channels_first: bool
    input_quantisation: _Steps | None
    score_quantisation: _Steps | None
    head_quantisation: _Steps | None
    interface: Interface
    layers: Annotated[list[_StoredGraphLayer], Field(max_length=MAX_GRAPH_LAYERS, fail_fast=True)]


def encode_array(values: Any, dtype: str) -> str:
    """Write an array in base 64."""
    return base64.b64encode(values.astype(dtype).tobytes()).decode()


def decode_array(text: str, shape: tuple[int, ...], dtype: str) -> Any:
    """Read an array of finite numbers from base 64."""
    try:
        values = np.frombuffer(base64.b64decode(text, validate=True), dtype)
    except ValueError:
        values = np.empty(0, dtype)
    if min(shape) < 1 or values.size != math.prod(shape) or not np.isfinite(values).all():
        raise InputError("its weights are damaged, or do not match its layers; plan it again")
    return values.reshape(shape)


def store_graph(network: GraphNetwork) -> StoredGraph:
    """Return the network in the form that a file holds."""
    return StoredGraph.model_validate(
        _fields(network) | {"layers": list(map(_store_layer, network.layers))}
    )


def store_cuts(placement: GraphPlacement) -> list[StoredCut]:
    """Return the cuts in the form that a file holds."""
    return [StoredCut(by=c.axis, nodes=list(c.nodes), sizes=list(c.sizes)) for c in placement.cuts]


def parse_graph(stored: StoredGraph) -> GraphNetwork:
    """Rebuild and check a network."""
    shapes = [stored.input_shape, *(layer.shape for layer in stored.layers)]
    given: dict[str, Any] = dict(stored) | {"classes": tuple(stored.classes)}
    given["layers"] = tuple(_parse_layer(layer, shapes) for layer in stored.layers)
    for key in ("input_quantisation", "score_quantisation", "head_quantisation"):
        given[key] = given[key] and Quantisation(*given[key])
    network = GraphNetwork(**given)
    check_graph(network)
    has_int8_ends = network.head_quantisation or network.interface != "float"
    if network.is_int8 != bool(network.score_quantisation) or (
        has_int8_ends and not network.is_int8
    ):
        raise InputError("its network is quantised only in part; plan it again")
    return network


def parse_cuts(
    cuts: list[StoredCut], sensed: dict[int, Region], network: GraphNetwork, nodes: int
) -> GraphPlacement:
    """Rebuild and check a placement, which people may have edited."""
    if len(cuts) != len(network.layers):
        raise InputError(f'"cuts" must have an entry for each of the {len(network.layers)} layers')
    for number, (cut, layer) in enumerate(zip(cuts, network.layers, strict=True), start=1):
        extent, name = getattr(layer.shape, cut.by), f'cut {number} of "cuts"'
        if not len(cut.sizes) == len(cut.nodes) == len(set(cut.nodes) & set(range(nodes))):
            raise InputError(
                f"{name} must have a size for each of its nodes, from 0 to {nodes - 1}"
            )
        if sum(cut.sizes) != extent or 0 in cut.sizes:
            raise InputError(
                f"the sizes of {name} must be above 0, and add up to {extent} {cut.by}"
            )
    whole = Region.whole(network.input_shape)
    is_inside = all(0 <= n <= nodes and r.overlap(whole) == r for n, r in sensed.items())
    covered = np.zeros((whole.bottom, 1, whole.end), np.uint16)
    for region in sensed.values() if is_inside else ():
        covered[region.slices] += 1
    if (covered != 1).any():
        raise InputError('"sensed" must give each row and channel of the input to one node')
    parsed = tuple(Cut(cut.by, tuple(cut.nodes), tuple(cut.sizes)) for cut in cuts)
    return GraphPlacement(nodes=nodes, cuts=parsed, sensed=sensed)


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _array_types(is_int8: bool) -> tuple[str, str]:
    return ("i1", "<i4") if is_int8 else ("<f4", "<f4")


def _store_layer(layer: GraphLayer) -> dict[str, Any]:
    stored = _fields(layer)
    stored |= {key: None for key in ("low", "high") if math.isinf(stored[key])}
    if fixed := layer.fixed_point:
        lists = {"multipliers": fixed.multipliers.tolist(), "shifts": fixed.shifts.tolist()}
        stored["fixed_point"] = _fields(fixed) | lists
    if layer.weights is not None:
        for key, dtype in zip(("weights", "bias"), _array_types(bool(fixed)), strict=True):
            stored[key] = encode_array(stored[key], dtype)
    return stored


def _parse_layer(stored: _StoredGraphLayer, shapes: list[TensorShape]) -> GraphLayer:
    given: dict[str, Any] = dict(stored) | {"inputs": tuple(stored.inputs)}
    given["low"] = -math.inf if stored.low is None else stored.low
    given["high"] = math.inf if stored.high is None else stored.high
    if fixed := stored.fixed_point:
        given["fixed_point"] = FixedPoint(
            input_zero_points=tuple(fixed.input_zero_points),
            zero_point=fixed.zero_point,
            multipliers=np.array(fixed.multipliers, np.int64),
            shifts=np.array(fixed.shifts, np.int64),
            rounds_twice=fixed.rounds_twice,
        )
    if not stored.inputs or max(stored.inputs) >= len(shapes):
        raise InputError("a layer reads a tensor that does not exist; plan it again")
    if stored.weights is not None:
        channels, depth = stored.shape.channels, shapes[stored.inputs[0]].channels // stored.groups
        weights, bias = _array_types(bool(fixed))
        given["weights"] = decode_array(
            stored.weights, (channels, *stored.window.size, depth), weights
        )
        given["bias"] = decode_array(stored.bias or "", (channels,), bias)
    return GraphLayer(**given)
