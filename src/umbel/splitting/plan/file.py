"""Reads and writes plan files. docs/split.md describes the format."""

import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from umbel.errors import InputError
from umbel.files import PLAN, File, write_new
from umbel.formats import check_format, read_json
from umbel.splitting.arrays import Ints
from umbel.splitting.models.activations import ACTIVATIONS, Activation
from umbel.splitting.models.graph import Region
from umbel.splitting.models.network import DenseLayer, DenseNetwork, Head, check_sizes
from umbel.splitting.options import Precision
from umbel.splitting.packets import MAX_NODES, MAX_PACKET_BYTES, MIN_PACKET_BYTES
from umbel.splitting.plan.costs import ValueCosts, round_cost
from umbel.splitting.plan.graph_costs import GraphCosts
from umbel.splitting.plan.graph_file import (
    StoredCut,
    StoredGraph,
    decode_array,
    encode_array,
    parse_cuts,
    parse_graph,
    store_cuts,
    store_graph,
)
from umbel.splitting.plan.placement import NO_NODE, WeightPlacement
from umbel.splitting.plan.plan import AnyPlan, GraphPlan, NetworkPlan, SplitNode, check_precision
from umbel.validation import InputModel, validate

DENSE_FORMAT, GRAPH_FORMAT = 1, 2
"""A plan is written in the oldest format that can hold it."""
_SETTINGS = ("layout", "lower_bound", "memory_weight", "precision", "packet_bytes")
_NETWORKS = {"layers", "graph"}


class _StoredLayer(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    activation: str
    alpha: float
    weights: str
    """Little-endian 32-bit floats, row by row, in base 64."""
    bias: str


class _StoredPlan(InputModel):
    """The keys that every plan file has."""

    format: Any
    cost: Any = None
    """Written for people to read. Umbel always works the cost out again."""
    layout: str
    lower_bound: float
    memory_weight: Annotated[float, Field(ge=0)]
    precision: Precision
    packet_bytes: Annotated[int, Field(ge=MIN_PACKET_BYTES, le=MAX_PACKET_BYTES)]
    nodes: Annotated[list[SplitNode], Field(min_length=1, max_length=MAX_NODES, fail_fast=True)]

    @property
    def settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _SETTINGS} | {"nodes": tuple(self.nodes)}


class _StoredDensePlan(_StoredPlan):
    """numpy checks the matrices, which can be large."""

    assignment: Any = None
    sensors: Any = None
    owners: Any = None
    head: Head | None
    classes: Annotated[list[str], Field(fail_fast=True)]
    layers: Annotated[list[_StoredLayer], Field(fail_fast=True)]


class _StoredGraphPlan(_StoredPlan):
    cuts: Annotated[list[StoredCut], Field(fail_fast=True)]
    sensed: dict[int, Region]
    graph: StoredGraph


def write_plan(plan: AnyPlan, file: File) -> None:
    """Write a plan to a new JSON file, with one line for each key."""
    if isinstance(plan, GraphPlan):
        version, keys = GRAPH_FORMAT, _graph_keys(plan)
        costs = GraphCosts.of(plan.network, plan.placement, plan.sizes).values
    else:
        version, keys, costs = DENSE_FORMAT, _dense_keys(plan), ValueCosts.of(plan.placement)
    document = {"format": version, "cost": round_cost(costs.objective(plan.memory_weight))}
    document |= {key: getattr(plan, key) for key in _SETTINGS}
    nodes = [node.model_dump(exclude=None if node.device else {"device"}) for node in plan.nodes]
    items = (document | {"nodes": nodes} | keys).items()
    lines = (f'"{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in items)
    write_new(file, "{\n" + ",\n".join(lines) + "\n}\n")


def _graph_keys(plan: GraphPlan) -> dict[str, Any]:
    return {
        "cuts": [cut.model_dump() for cut in store_cuts(plan.placement)],
        "sensed": plan.placement.sensed,
        "graph": store_graph(plan.network).model_dump(),
    }


def _dense_keys(plan: NetworkPlan) -> dict[str, Any]:
    placement, network = plan.placement, plan.network
    layers = (
        _StoredLayer(
            activation=layer.activation.name,
            alpha=layer.activation.alpha,
            weights=encode_array(layer.weights, "<f4"),
            bias=encode_array(layer.bias, "<f4"),
        )
        for layer in network.layers
    )
    return {
        "assignment": [layer.tolist() for layer in placement.assignment],
        "sensors": placement.sensors.tolist(),
        "owners": placement.owners and [layer.tolist() for layer in placement.owners],
        "head": network.head,
        "classes": network.classes,
        "layers": [layer.model_dump() for layer in layers],
    }


def read_plan_json(file: Path) -> Any:
    """Read the JSON of a plan file, or of a file with only an assignment."""
    try:
        return read_json(file, PLAN)
    except ValueError as error:
        raise InputError(
            f"{file} is not JSON ({error}); umbel split plan --out writes a plan"
        ) from None


def parse_plan(document: Any, file: Path) -> AnyPlan:
    """Build a plan from its JSON. Everything is checked, since people edit plans by hand."""
    if not (isinstance(document, dict) and "format" in document and document.keys() & _NETWORKS):
        raise InputError(f"{file} is not a plan; write one with umbel split plan --out")
    if document["format"] != DENSE_FORMAT:
        check_format(document["format"], GRAPH_FORMAT, file)
    form = _StoredGraphPlan if "graph" in document else _StoredDensePlan
    stored = validate(form, document, file, advice="plan it again")
    try:
        if isinstance(stored, _StoredGraphPlan):
            return _parse_graph_plan(stored)
        assert isinstance(stored, _StoredDensePlan)
        return _parse_dense_plan(stored)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _parse_graph_plan(stored: _StoredGraphPlan) -> GraphPlan:
    network = parse_graph(stored.graph)
    check_precision(network, stored.precision)
    placement = parse_cuts(stored.cuts, stored.sensed, network, len(stored.nodes))
    return GraphPlan(network=network, placement=placement, **stored.settings)


def _parse_dense_plan(stored: _StoredDensePlan) -> NetworkPlan:
    placement = parse_placement(dict(stored), len(stored.nodes))
    if len(stored.layers) != len(placement.assignment):
        raise InputError('"assignment" and "layers" differ in length; plan it again')
    layers = tuple(map(_parse_layer, stored.layers, placement.assignment))
    network = DenseNetwork(layers, stored.head, tuple(stored.classes))
    return NetworkPlan(network=network, placement=placement, **stored.settings)


def parse_placement(document: dict[str, Any], nodes: int | None) -> WeightPlacement:
    """Build a placement from the key "assignment", and "sensors" and "owners" if present."""
    matrices, limit = document.get("assignment"), nodes or MAX_NODES
    if not isinstance(matrices, list | tuple) or not matrices:
        raise InputError('"assignment" must list an (outputs x inputs) matrix for each layer')
    assignment: list[Ints] = []
    for number, matrix in enumerate(matrices, start=1):
        inputs = len(assignment[-1]) if assignment else None
        assignment.append(
            _node_numbers(matrix, (None, inputs), limit, f'layer {number} of "assignment"')
        )
        sizes = [assignment[0].shape[1], *map(len, assignment)]
        check_sizes(sizes, is_whole=number == len(matrices))
    nodes = nodes or max(1, *(int(layer.max()) + 1 for layer in assignment))
    sensors, owners = document.get("sensors"), document.get("owners")
    sensors = [NO_NODE] * sizes[0] if sensors is None else sensors
    if owners is not None:
        if not isinstance(owners, list) or len(owners) != len(assignment):
            raise InputError('"owners" must have a list for each layer, or be null')
        owners = tuple(
            _node_numbers(each, (size,), nodes, 'a list in "owners"', minimum=0)
            for each, size in zip(owners, sizes[1:], strict=True)
        )
    return WeightPlacement(
        nodes=nodes,
        assignment=tuple(assignment),
        sensors=_node_numbers(sensors, (sizes[0],), nodes, '"sensors"'),
        owners=owners,
    )


def _node_numbers(
    given: Any, shape: tuple[int | None, ...], nodes: int, name: str, minimum: int = NO_NODE
) -> Ints:
    whole_numbers = f"{name} must hold whole numbers from {minimum} to {nodes - 1}"
    try:
        # Given one long string among the numbers, numpy would store them all at that length.
        if str in set(map(type, np.asarray(given, object).ravel())):
            raise InputError(whole_numbers)
        array = np.asarray(given)
    except ValueError:
        raise InputError(f"the rows of {name} differ in length; make them equal") from None
    fits = array.ndim == len(shape) and shape[-1] in (None, array.shape[-1])
    if not (fits and array.size):
        form = "a list of" if len(shape) == 1 else "a row for each output, each with"
        raise InputError(f"{name} must be {form} {shape[-1] or 'some'} node numbers")
    if array.dtype.kind not in "iuf" or not np.isin(array, np.arange(minimum, nodes)).all():
        raise InputError(whole_numbers)
    return array.astype(np.int16)


def _parse_layer(stored: _StoredLayer, holders: Ints) -> DenseLayer:
    if stored.activation not in ACTIVATIONS:
        raise InputError(f'this Umbel has no activation "{stored.activation}"; upgrade Umbel')
    weights = decode_array(stored.weights, holders.shape, "<f4")
    bias = decode_array(stored.bias, holders.shape[:1], "<f4")
    if weights[holders == NO_NODE].any():
        raise InputError('"assignment" has -1 for a weight that is not zero; give it a node')
    return DenseLayer(weights, bias, Activation(stored.activation, stored.alpha))
