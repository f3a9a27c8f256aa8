"""Puts together a plan's firmware: the shared C, two headers, and a file for each node."""

from importlib.resources import files
from typing import Any

import numpy as np

from umbel.splitting.arrays import Ints
from umbel.splitting.firmware.c_text import braces, defines, row
from umbel.splitting.firmware.dense_codegen import dense_sources
from umbel.splitting.firmware.graph_codegen import graph_sources
from umbel.splitting.firmware.quantisation import IntegerNetwork
from umbel.splitting.models.graph_network import GraphNetwork
from umbel.splitting.packets import network_tag
from umbel.splitting.plan.placement import NO_NODE
from umbel.splitting.plan.plan import AnyPlan, GraphPlan
from umbel.splitting.plan.results import SplitPlan

_HEADS = {None: 0, "softmax": 1, "log_softmax": 2}


def packaged_files(folder: str) -> dict[str, str]:
    """Return the text of each file in one of this package's folders, by name."""
    found = sorted((files(__package__) / folder).iterdir(), key=lambda file: file.name)
    return {file.name: file.read_text(encoding="utf-8") for file in found}


def node_names(plan: AnyPlan) -> list[str]:
    """Return what each node, and then the sink, is called in the names of files."""
    return [*(f"node_{number}" for number in range(len(plan.nodes))), "sink"]


def sensor_of_input(plan: AnyPlan) -> Ints:
    """Return the node that supplies each input. The sink has the number after the last node's."""
    if not isinstance(plan, GraphPlan):
        return np.where(plan.placement.sensors == NO_NODE, len(plan.nodes), plan.placement.sensors)
    sensors, order = np.empty(plan.network.sizes[0], int), plan.network.input_order
    for node, region in plan.placement.sensed.items():
        sensors[order[region.slices]] = node
    return sensors


def generate_files(
    plan: AnyPlan, summary: SplitPlan, integers: IntegerNetwork | None
) -> tuple[dict[str, str], list[str]]:
    """Return the text of each file by name, and a warning for each node that some processor lacks.

    `integers` is the quantised form of a dense network. A graph holds its own.
    """
    if isinstance(plan, GraphPlan):
        sources, warnings, unused = graph_sources(plan), list[str](), ["umbel_dense"]
        conversions = _graph_conversions(plan.network)
    else:
        sources, warnings = dense_sources(plan, summary, integers, node_names(plan))
        unused, conversions = ["umbel_graph", "umbel_kernels"], _dense_conversions(integers)
    texts = {
        name: text
        for name, text in packaged_files("c").items()
        if not name.startswith(tuple(unused))
    }
    macros = {"UMBEL_HEAD": _HEADS[plan.network.head]} | conversions
    texts["umbel_model.h"] = (
        "/* What the inputs and the outputs stand for. umbel_convert.h uses it. */\n"
        + defines(**macros, UMBEL_SENSOR_OF_INPUT=braces(sensor_of_input(plan)))
    )
    texts |= {f"{name}.c": text for name, text in zip(node_names(plan), sources, strict=True)}
    texts["umbel_plan.h"] = _plan_header(plan, summary, list(texts.values()))
    return texts, warnings


def _plan_header(plan: AnyPlan, summary: SplitPlan, other_files: list[str]) -> str:
    """Return umbel_plan.h.

    The tag is a checksum of the text of all other files. Any edit to c/, even of a comment, thus
    gives nodes that ignore the packets of nodes that were exported before the edit.
    """
    sizes = plan.network.sizes
    tag = network_tag(bytes([plan.packet_bytes]), *(text.encode() for text in other_files))
    return "/* What all the nodes of this plan share. */\n" + defines(
        UMBEL_INT8=plan.precision == "int8",
        UMBEL_TAG=f"0x{tag:04x}u",
        UMBEL_PACKET_BYTES=plan.packet_bytes,
        UMBEL_INPUTS=sizes[0],
        UMBEL_OUTPUTS=sizes[-1],
        UMBEL_LEVELS=len(sizes),
        UMBEL_NODES=len(plan.nodes),
        UMBEL_IS_SENDER=row(node.tx_packets > 0 for node in summary.nodes),
        **{"UMBEL_EACH_NODE(X)": " ".join(f"X({node})" for node in range(len(plan.nodes)))},
    )


def _dense_conversions(integers: IntegerNetwork | None) -> dict[str, Any]:
    if integers is None:
        return {"UMBEL_OUTPUT_OFFSET": 0.0, "UMBEL_OUTPUT_SCALE": 1.0}
    return {
        "UMBEL_INPUT_OFFSETS": braces(integers.inputs.offset),
        "UMBEL_INPUT_SCALES": braces(integers.inputs.scale),
        "UMBEL_OUTPUT_OFFSET": integers.outputs.offset[0],
        "UMBEL_OUTPUT_SCALE": integers.outputs.scale[0],
    }


def _graph_conversions(network: GraphNetwork) -> dict[str, Any]:
    macros: dict[str, Any] = {}
    scale, zero_point = network.output_quantisation or network.score_quantisation or (1.0, 0)
    if network.output_quantisation:
        macros["UMBEL_HEAD"] = 0  # umbel_infer gives the model's own outputs
    else:
        scale *= network.head_beta
    if network.input_quantisation:
        macros["UMBEL_INPUT_SCALE"], macros["UMBEL_INPUT_ZERO_POINT"] = network.input_quantisation
    if network.interface != "float":
        macros["UMBEL_OWN_OFFSET"] = 128 if network.interface == "uint8" else 0
    return macros | {"UMBEL_OUTPUT_OFFSET": -scale * zero_point, "UMBEL_OUTPUT_SCALE": scale}
