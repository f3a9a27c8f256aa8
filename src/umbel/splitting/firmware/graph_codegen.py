"""Generates each node's C file for a graph. c/umbel_graph_tables.h explains the tables."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from umbel.errors import InputError
from umbel.splitting.firmware.c_text import defines, function, row, table
from umbel.splitting.models.graph import GraphLayer, Region, TensorShape
from umbel.splitting.models.kernels import shard_of
from umbel.splitting.plan.arena import Lifetime, allocate
from umbel.splitting.plan.cuts import TensorStage
from umbel.splitting.plan.graph_costs import all_stages
from umbel.splitting.plan.plan import GraphPlan

_MAX_PACKETS = 65_534  # that a node sends or receives in one stage
_HEAD = struct.Struct("<iiB")


class _CBuffer(NamedTuple):
    offset: int = 0
    top: int = 0
    first: int = 0
    columns: int = 0
    channels: int = 0


class _CTask(NamedTuple):
    out: _CBuffer = _CBuffer()
    source: _CBuffer = _CBuffer()
    other: _CBuffer = _CBuffer()
    region: Region = Region(0, 0, 0, 0)
    rows: tuple[int, ...] = (0,) * 5
    columns: tuple[int, ...] = (0,) * 5
    depth: int = 0
    channels_per_group: int = 0
    low: float = 0
    high: float = 0
    zero_point: int = 0
    in_zero_point: int = 0
    other_zero_point: int = 0
    rounds_twice: bool = False
    kind: str = "COPY"
    stage: int | str = "NO_STAGE"


class _CRoute(NamedTuple):
    buffer: _CBuffer = _CBuffer()
    region: Region = Region(0, 0, 0, 0)
    first_part: int = 0
    parts: int = 0
    first_bit: int = 0
    peer: int = 0
    role: str = "RECEIVES"
    stage: int | str = "NO_STAGE"


def graph_sources(plan: GraphPlan) -> list[str]:
    """Return the C file of each node, and then that of the sink."""
    stages = all_stages(plan.network, plan.placement, plan.sizes)
    nodes = range(len(plan.nodes) + 1)
    return ["\n".join(_NodeWriter(plan, stages, node).pieces()) for node in nodes]


class _NodeWriter:
    """Lays out one node's arena, and writes its tables."""

    def __init__(self, plan: GraphPlan, stages: list[TensorStage], node: int) -> None:
        self._plan, self._stages, self._node = plan, stages, node
        held = [(stage, each) for stage in stages for each in stage.buffers(node)]
        offsets, self._arena_values = allocate(
            [
                Lifetime(r.area * stage.shape.columns, start, stop)
                for stage, (r, start, stop) in held
            ]
        )
        self._buffers: dict[int, list[_CBuffer]] = {}
        """For each tensor: first the buffer that is computed into, and last the one to read."""
        for (stage, (region, _, _)), offset in zip(held, offsets, strict=True):
            width = region.end - region.first
            buffer = _CBuffer(offset, region.top, region.first, stage.shape.columns, width)
            self._buffers.setdefault(stage.number, []).append(buffer)

    def pieces(self) -> Iterator[str]:
        """Yield the pieces of the file."""
        tasks = [each for stage in self._stages for each in self._tasks(stage)]
        routes = [each for stage in self._stages for each in self._routes(stage)]
        awaited = max((r.first_bit + r.parts for r in routes if r.role == "RECEIVES"), default=0)
        if max([awaited, *(r.first_part + r.parts for r in routes)]) > _MAX_PACKETS:
            raise InputError(
                f"a node would exchange over {_MAX_PACKETS:,} packets for one layer; "
                "raise --packet-size, or use more nodes"
            )
        yield "/* Written by umbel split export. */"
        yield '#include "umbel_graph_tables.h"\n'
        yield defines(
            NODE=self._node,
            LAST_STAGE=max(self._buffers, default=0),
            ARENA_VALUES=max(self._arena_values, 1),
            MAX_AWAITED=awaited,
            INPUT_IS_CHANNELS_FIRST=self._plan.network.is_input_channels_first,
            **(self._output_macros() if self._node == len(self._plan.nodes) else {}),
        )
        yield table("struct task", "tasks", map(row, [*(task for task, _ in tasks), _CTask()]))
        yield table("struct route", "routes", map(row, [*routes, _CRoute()]))
        cases = []
        for number, (_, constants) in enumerate(tasks):
            if constants:
                yield table("uint8_t", f"constants_{number}", constants)
                cases.append(f"case {number}: return FLASH_ADDRESS(constants_{number});")
        cases.append("default: return FLASH_ADDRESS(tasks); /* which is not read */")
        lines = ["switch (task) {", *cases, "}"]
        yield function("flash_address constants_of(uint16_t task)", lines)
        yield '#include "umbel_graph.h"\n'

    def _output_macros(self) -> dict[str, Any]:
        network = self._plan.network
        macros: dict[str, Any] = {
            "OUTPUT_ROWS": network.shapes[-1].rows,
            "OUTPUT_CHANNELS": network.shapes[-1].channels,
            "OUTPUT_IS_CHANNELS_FIRST": network.is_output_channels_first,
        }
        if network.head and network.head_quantisation and network.score_quantisation:
            macros["SCORE_SCALE"] = network.score_quantisation.scale * network.head_beta
            macros["HEAD_SCALE"], macros["HEAD_ZERO_POINT"] = network.head_quantisation
            macros["HEAD_IS_LOGARITHM"] = network.head == "log_softmax"
        return macros

    def _tasks(self, stage: TensorStage) -> Iterator[tuple[_CTask, bytes]]:
        """Yield the node's tasks in a stage, each with its constants."""
        if not (made := stage.made.get(self._node)):
            return
        out, *others = self._buffers[stage.number]
        if stage.number == 0:
            yield _CTask(out, region=made, kind="SENSE", stage=0), b""
        else:
            layer = self._plan.network.layers[stage.number - 1]
            task = self._layer_task(layer)._replace(out=out, stage=stage.number)
            for region in self._plan.sizes.tasks(layer, made):
                yield task._replace(region=region), _constants(shard_of(layer, region))
        if others and (own := made.overlap(stage.needed[self._node].region)):
            yield _CTask(others[0], out, region=own, kind="COPY", stage=stage.number), b""

    def _layer_task(self, layer: GraphLayer) -> _CTask:
        shape: TensorShape = self._plan.network.shapes[layer.inputs[0]]
        # A node that reads only padding has no buffer for its input.
        sources = [self._buffers.get(tensor, [_CBuffer()])[-1] for tensor in layer.inputs]
        task = _CTask(
            source=sources[0],
            other=sources[-1],
            rows=(shape.rows, *(pair[0] for pair in layer.window)),
            columns=(shape.columns, *(pair[1] for pair in layer.window)),
            depth=shape.channels // layer.groups,
            channels_per_group=layer.shape.channels // layer.groups,
            low=layer.low,
            high=layer.high,
            kind="CONVOLVE" if layer.filter_size else layer.kind.upper(),
        )
        if not (fixed := layer.fixed_point):
            return task
        return task._replace(
            low=int(layer.low),
            high=int(layer.high),
            zero_point=fixed.zero_point,
            in_zero_point=fixed.input_zero_points[0],
            other_zero_point=fixed.input_zero_points[-1],
            rounds_twice=fixed.rounds_twice,
        )

    def _routes(self, stage: TensorStage) -> Iterator[_CRoute]:
        bit = 0
        for sender, receivers, region, first_part, parts in stage.transfers:
            route = _CRoute(region=region, first_part=first_part, parts=parts, stage=stage.number)
            if sender == self._node:
                for peer in receivers:
                    role = "SENDS" if peer == receivers[0] else "AWAITS"
                    yield route._replace(
                        buffer=self._buffers[stage.number][0], peer=peer, role=role
                    )
            elif self._node in receivers:
                yield route._replace(
                    buffer=self._buffers[stage.number][-1], peer=sender, first_bit=bit
                )
                bit += parts


def _constants(shard: GraphLayer) -> bytes:
    """Encode a task's filters or, for a layer without weights, only its heads."""
    fixed = shard.fixed_point
    if fixed is None and shard.weights is None:
        return b""
    if fixed is None:
        filters = shard.weights.reshape(len(shard.bias), -1)
        return np.column_stack([shard.bias, filters]).astype("<f4").tobytes()
    if shard.weights is None:
        return b"".join(
            _HEAD.pack(0, *pair) for pair in zip(fixed.multipliers, fixed.shifts, strict=True)
        )
    heads = map(_HEAD.pack, shard.bias, fixed.multipliers, fixed.shifts)
    return b"".join(head + each.tobytes() for head, each in zip(heads, shard.weights, strict=True))
