"""Loads a network or a plan from whatever the user passes: a file, an object or a list."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from umbel.errors import InputError
from umbel.extras import require
from umbel.files import NETWORK, File, read_bytes, user_path
from umbel.splitting.models.graph_network import AnyNetwork, simplest_form
from umbel.splitting.models.network import DenseNetwork
from umbel.splitting.packets import MAX_NODES
from umbel.splitting.plan.file import parse_placement, parse_plan, read_plan_json
from umbel.splitting.plan.nodes import plain_nodes
from umbel.splitting.plan.placement import NO_NODE
from umbel.splitting.plan.plan import AnyPlan, NetworkPlan
from umbel.splitting.plan.results import SplitPlan
from umbel.units import whole_number

_ONLY_THE_NETWORK = "only the plan's network is taken, and not its nodes, sensors or precision"


def load_network(
    model: Any, seed: int, input_shape: Sequence[int] | None = None
) -> tuple[AnyNetwork, list[str]]:
    """Return the network in a file, a plan or a library's object, and remarks for the user.

    A list of layer sizes gives a network with random weights.
    """
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if "torch" in libraries and hasattr(model, "modules"):
        from umbel.splitting.models.torch_model import read_torch

        return read_torch(model, input_shape), []
    if input_shape is not None:
        raise InputError("input_shape is for a torch module, and other models know theirs")
    if isinstance(model, SplitPlan):
        return open_plan(model).network, [_ONLY_THE_NETWORK]
    if isinstance(model, str | os.PathLike):
        return _read_file(user_path(model, "the model"))
    if "sklearn" in libraries:
        from umbel.splitting.models.sklearn_model import read_sklearn

        return read_sklearn(model)
    if isinstance(model, Iterable) and libraries <= {"builtins", "numpy"}:
        sizes = [whole_number(size, "a layer's size") for size in model]
        return DenseNetwork.random(sizes, seed), []
    raise InputError(
        f"the model is a {type(model).__name__}; give a TFLite or ONNX file, a torch module, "
        "a scikit-learn MLP or a list of layer sizes"
    )


def open_plan(plan: SplitPlan | File) -> AnyPlan:
    """Return the plan behind a public result, or read it from a file."""
    if isinstance(plan, SplitPlan):
        return plan._plan
    file = user_path(plan, "the plan")
    return parse_plan(read_plan_json(file), file)


def load_assignment(given: Any, nodes: int | None) -> AnyPlan:
    """Load a plan, or build one with random weights around an assignment that comes without any."""
    if isinstance(given, SplitPlan):
        plan = open_plan(given)
    elif isinstance(given, str | os.PathLike):
        plan = _read_assignment(user_path(given, "the plan"), nodes)
    else:
        plan = _with_random_weights({"assignment": given}, nodes)
    if nodes not in (None, len(plan.nodes)):
        raise InputError(f"--nodes is {nodes}, but the plan has {len(plan.nodes)}; leave it out")
    return plan


def _read_assignment(file: Path, nodes: int | None) -> AnyPlan:
    if isinstance(document := read_plan_json(file), dict) and "format" in document:
        return parse_plan(document, file)
    if not isinstance(document, dict):
        document = {"assignment": document}
    try:
        return _with_random_weights(document, nodes)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _with_random_weights(document: dict[str, Any], nodes: int | None) -> NetworkPlan:
    if nodes is None and (stated := document.get("nodes")) is not None:
        count = len(stated) if isinstance(stated, list) else stated
        nodes = whole_number(count, '"nodes"', maximum=MAX_NODES)
    placement = parse_placement(document, nodes)
    network = DenseNetwork.random([len(placement.sensors), *map(len, placement.assignment)], 0)
    for layer, holders in zip(network.layers, placement.assignment, strict=True):
        layer.weights[holders == NO_NODE] = 0
    return NetworkPlan(
        network=network,
        placement=placement,
        nodes=tuple(plain_nodes(placement.nodes)),
        layout="given",
    )


def _read_file(file: Path) -> tuple[AnyNetwork, list[str]]:
    if file.suffix.lower() == ".json":
        return open_plan(file).network, [_ONLY_THE_NETWORK]
    content = read_bytes(file, NETWORK)
    if file.suffix.lower() in (".tflite", ".lite") or content[4:8] == b"TFL3":
        require("split", "tflite")
        from umbel.splitting.models.tflite_file import read_tflite

        graph, remarks = read_tflite(content, file)
        return simplest_form(graph), remarks
    require("split", "onnx")
    from umbel.splitting.models.onnx_file import read_onnx

    return read_onnx(content, file)
