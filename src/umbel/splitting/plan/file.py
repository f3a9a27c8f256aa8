"""Reads and writes plan files. docs/split.md describes the format."""

import base64
import json
import math
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from umbel.errors import InputError
from umbel.files import PLAN, File, write_new
from umbel.formats import check_format, read_json
from umbel.splitting.arrays import Floats, Ints
from umbel.splitting.models.activations import ACTIVATIONS, Activation
from umbel.splitting.models.network import DenseLayer, DenseNetwork, Head, check_sizes
from umbel.splitting.options import Precision
from umbel.splitting.packets import MAX_NODES, MAX_PACKET_BYTES, MIN_PACKET_BYTES
from umbel.splitting.plan.costs import ValueCosts, round_cost
from umbel.splitting.plan.placement import NO_NODE, WeightPlacement
from umbel.splitting.plan.plan import NetworkPlan, SplitNode
from umbel.validation import InputModel, validate

FORMAT_VERSION = 1


class _StoredLayer(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    activation: str
    alpha: float
    weights: str
    """Little-endian 32-bit floats, row by row, in base 64."""
    bias: str


class _StoredPlan(InputModel):
    """The keys of a plan file, in their order. numpy checks the matrices, which can be large."""

    format: Any = FORMAT_VERSION
    cost: Any = None
    """Written for people to read. Umbel always works the cost out again."""
    assignment: Any = None
    sensors: Any = None
    owners: Any = None
    layout: str
    lower_bound: float
    memory_weight: Annotated[float, Field(ge=0)]
    precision: Precision
    packet_bytes: Annotated[int, Field(ge=MIN_PACKET_BYTES, le=MAX_PACKET_BYTES)]
    nodes: Annotated[list[SplitNode], Field(min_length=1, max_length=MAX_NODES, fail_fast=True)]
    head: Head | None
    classes: Annotated[list[str], Field(fail_fast=True)]
    layers: Annotated[list[_StoredLayer], Field(fail_fast=True)]


def write_plan(plan: NetworkPlan, file: File) -> None:
    """Write a plan to a new JSON file, with one line for each key."""
    placement, network = plan.placement, plan.network
    stored = _StoredPlan(
        layout=plan.layout,
        lower_bound=plan.lower_bound,
        memory_weight=plan.memory_weight,
        precision=plan.precision,
        packet_bytes=plan.packet_bytes,
        nodes=list(plan.nodes),
        head=network.head,
        classes=list(network.classes),
        layers=[
            _StoredLayer(
                activation=layer.activation.name,
                alpha=layer.activation.alpha,
                weights=_encode(layer.weights),
                bias=_encode(layer.bias),
            )
            for layer in network.layers
        ],
    )
    document = stored.model_dump() | {
        "cost": round_cost(ValueCosts.of(placement).objective(plan.memory_weight)),
        "assignment": [layer.tolist() for layer in placement.assignment],
        "sensors": placement.sensors.tolist(),
        "owners": placement.owners and [layer.tolist() for layer in placement.owners],
    }
    lines = (f'"{key}": {json.dumps(v, separators=(",", ":"))}' for key, v in document.items())
    write_new(file, "{\n" + ",\n".join(lines) + "\n}\n")


def read_plan_json(file: Path) -> Any:
    """Read the JSON of a plan file, or of a file with only an assignment."""
    try:
        return read_json(file, PLAN)
    except ValueError as error:
        raise InputError(
            f"{file} is not JSON ({error}); umbel split plan --out writes a plan"
        ) from None


def parse_plan(document: Any, file: Path) -> NetworkPlan:
    """Build a plan from its JSON. Everything is checked, since people edit assignments by hand."""
    if not isinstance(document, dict) or not {"format", "layers"} <= set(document):
        raise InputError(f"{file} is not a plan; write one with umbel split plan --out")
    check_format(document["format"], FORMAT_VERSION, file)
    stored = validate(_StoredPlan, document, file, advice="plan it again")
    try:
        placement = parse_placement(document, len(stored.nodes))
        if len(stored.layers) != len(placement.assignment):
            raise InputError('"assignment" and "layers" differ in length; plan it again')
        layers = tuple(map(_parse_layer, stored.layers, placement.assignment))
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    return NetworkPlan(
        network=DenseNetwork(layers, stored.head, tuple(stored.classes)),
        placement=placement,
        nodes=tuple(stored.nodes),
        precision=stored.precision,
        packet_bytes=stored.packet_bytes,
        layout=stored.layout,
        memory_weight=stored.memory_weight,
        lower_bound=stored.lower_bound,
    )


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
    weights, bias = _decode(stored.weights, holders.shape), _decode(stored.bias, holders.shape[:1])
    if weights[holders == NO_NODE].any():
        raise InputError('"assignment" has -1 for a weight that is not zero; give it a node')
    return DenseLayer(weights, bias, Activation(stored.activation, stored.alpha))


def _encode(values: Floats) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


def _decode(text: str, shape: tuple[int, ...]) -> Floats:
    try:
        values = np.frombuffer(base64.b64decode(text, validate=True), "<f4")
    except ValueError:
        values = np.empty(0, "<f4")
    if values.size != math.prod(shape) or not np.isfinite(values).all():
        raise InputError('its weights are damaged, or do not match "assignment"; plan it again')
    return values.reshape(shape)
