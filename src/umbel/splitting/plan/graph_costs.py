"""What a graph's placement costs each node: traffic, flash and RAM.

Flash and RAM are upper bounds for the exported firmware on an ATmega128, a Cortex-M0 and a
Cortex-M4. They include the stack, and leave out the radio's driver and the application.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from umbel.splitting.arrays import Ints
from umbel.splitting.models.graph import GraphLayer, Region
from umbel.splitting.models.graph_network import GraphNetwork
from umbel.splitting.options import Precision
from umbel.splitting.packets import HEADER, values_per_packet
from umbel.splitting.plan.arena import Lifetime, allocate
from umbel.splitting.plan.costs import ValueCosts
from umbel.splitting.plan.cuts import GraphPlacement, TensorStage
from umbel.splitting.plan.timing import StageLoads

# Measured with gcc -Os on the processor that needs most, with a margin for other releases of gcc.
_CODE_BYTES = {"int8": 8400, "float": 7800}
_STACK_AND_STATE_BYTES = 580
_SINK_FLASH_BYTES, _SINK_RAM_BYTES = 5000, 160  # for resetting the nodes, and for softmax

_TASK_BYTES = 120  # a `struct task`, and the code that finds its filters
_ROUTE_BYTES = 32
_FILTER_HEAD_BYTES = {"int8": 9, "float": 4}  # the bias, and in int8 the multiplier and the shift
MAX_ARRAY_BYTES = 32_767  # the most that avr-gcc allows
_PROGRESS_PACKETS = 2  # a receiver says when it is ready, and when it has everything


class StageCosts(NamedTuple):
    """Each field has a number for each node, and then the sink."""

    rx: Ints
    tx: Ints
    rx_packets: Ints
    tx_packets: Ints
    rx_bytes: Ints
    tx_bytes: Ints
    awaited_packets: Ints
    """The packets of values that it receives. The other counts include the reports of progress."""
    weights: Ints
    neurons: Ints
    operations: Ints
    flash_bytes: Ints


@dataclass(frozen=True, eq=False)
class GraphSizes:
    """The sizes in bytes that follow from a precision and a packet size."""

    precision: Precision
    packet_bytes: int

    @property
    def value(self) -> int:
        """The size of a weight or an activation."""
        return 1 if self.precision == "int8" else 4

    @property
    def values_per_packet(self) -> int:
        """How many activations a packet holds."""
        return values_per_packet(self.packet_bytes, self.value)

    @property
    def fixed_flash(self) -> int:
        """The flash of a node that holds nothing."""
        return _CODE_BYTES[self.precision]

    @property
    def fixed_ram(self) -> int:
        """The RAM of a node that holds nothing: its stack, its state and two packets."""
        return _STACK_AND_STATE_BYTES + 2 * self.packet_bytes

    def filter_bytes(self, layer: GraphLayer) -> int:
        """Return the flash for one output channel of a layer."""
        head = _FILTER_HEAD_BYTES[self.precision]
        return layer.filter_size * self.value + head if layer.filter_size else 0

    def tasks(self, layer: GraphLayer, region: Region) -> list[Region]:
        """Divide a region's channels so that the filters of each part fit in one array."""
        step = max(1, MAX_ARRAY_BYTES // max(self.filter_bytes(layer), 1))
        firsts = range(region.first, region.end, step)
        return [region._replace(first=first, end=min(first + step, region.end)) for first in firsts]


class CostedStage(NamedTuple):
    """One stage's `StageCosts` as a table, and a row for each buffer: its node and `Lifetime`."""

    table: Ints
    buffers: Ints

    @classmethod
    def of(cls, network: GraphNetwork, stage: TensorStage, nodes: int, sizes: GraphSizes) -> Self:
        """Count what a stage costs. A search does this very often, so it works on plain lists."""
        rows = [[0] * (nodes + 1) for _ in StageCosts._fields]
        costs, columns = StageCosts(*rows), stage.shape.columns  # type: ignore[arg-type]
        for sender, receivers, region, _, packets in stage.transfers:
            values = region.area * columns
            size = values * sizes.value + packets * HEADER.size
            reports = _PROGRESS_PACKETS * len(receivers)
            costs.tx[sender] += values
            costs.tx_packets[sender] += packets
            costs.tx_bytes[sender] += size
            costs.rx_packets[sender] += reports
            costs.rx_bytes[sender] += reports * HEADER.size
            costs.flash_bytes[sender] += _ROUTE_BYTES * len(receivers)
            for node in receivers:
                costs.rx[node] += values
                costs.rx_packets[node] += packets
                costs.awaited_packets[node] += packets
                costs.rx_bytes[node] += size
                costs.flash_bytes[node] += _ROUTE_BYTES
        buffers = []
        for node in stage.made.keys() | stage.needed.keys():
            if costs.rx[node]:
                costs.tx_packets[node] += _PROGRESS_PACKETS
                costs.tx_bytes[node] += _PROGRESS_PACKETS * HEADER.size
            held = [(node, r.area * columns, start, stop) for r, start, stop in stage.buffers(node)]
            costs.neurons[node] = sum(each[1] for each in held)
            costs.flash_bytes[node] += _TASK_BYTES * (len(held) - 1)  # to copy between the two
            buffers += held
        for node, region in stage.made.items() if stage.number else ():
            layer, channels = network.layers[stage.number - 1], region.end - region.first
            costs.weights[node] = channels * layer.filter_size
            costs.operations[node] = region.area * columns * layer.operations
            costs.flash_bytes[node] += channels * sizes.filter_bytes(layer)
            costs.flash_bytes[node] += _TASK_BYTES * len(sizes.tasks(layer, region))
        return cls(np.array(rows), np.array(buffers))


class GraphCosts:
    """The costs of all stages. Each array has an entry for each node, and then the sink."""

    def __init__(self, stages: Sequence[CostedStage], sizes: GraphSizes) -> None:
        table = np.array([stage.table for stage in stages]).swapaxes(0, 1)
        self.by_stage, self.total = StageCosts(*table), StageCosts(*table.sum(axis=1))
        self._stages, self._sizes = stages, sizes

    @classmethod
    def of(cls, network: GraphNetwork, placement: GraphPlacement, sizes: GraphSizes) -> Self:
        """Count the costs of a placement."""
        stages = all_stages(network, placement, sizes)
        return cls(
            [CostedStage.of(network, each, placement.nodes, sizes) for each in stages], sizes
        )

    @property
    def values(self) -> ValueCosts:
        """The costs as the paper counts them."""
        return ValueCosts(self.total.rx, self.total.tx, self.total.weights, self.total.neurons)

    @property
    def loads(self) -> StageLoads:
        """What the time and the energy are worked out from."""
        return StageLoads(self.by_stage.operations, self.by_stage.rx_bytes, self.by_stage.tx_bytes)

    @property
    def flash_bytes(self) -> Ints:
        """Each node's code, tables and weights."""
        flash = self.total.flash_bytes + self._sizes.fixed_flash
        flash[-1] += _SINK_FLASH_BYTES + len(flash)
        return flash

    @property
    def ram_bytes(self) -> Ints:
        """Each node's buffers as they are laid out in the firmware, its state and its stack."""
        nodes, rows = range(len(self.total.rx)), self._buffers
        own = (list(map(Lifetime._make, rows[rows[:, 0] == node, 1:].tolist())) for node in nodes)
        return self._ram_with(np.array([allocate(buffers)[1] for buffers in own]))

    @property
    def min_ram_bytes(self) -> Ints:
        """`ram_bytes` if the buffers leave no gaps, which is far quicker to work out."""
        node, size, start, stop = self._buffers.T
        changes = np.zeros((2 * len(self._stages) + 2, len(self.total.rx)), int)
        np.add.at(changes, (start, node), size)
        np.subtract.at(changes, (stop + 1, node), size)
        return self._ram_with(changes.cumsum(axis=0).max(axis=0))

    @cached_property
    def _buffers(self) -> Ints:
        return np.concatenate([stage.buffers for stage in self._stages])

    def _ram_with(self, arena_values: Ints) -> Ints:
        """Add a bit for each packet that a stage awaits, and a byte for each peer's progress."""
        state = self.by_stage.awaited_packets.max(axis=0) // 8 + len(arena_values)
        ram = arena_values * self._sizes.value + state + self._sizes.fixed_ram
        ram[-1] += _SINK_RAM_BYTES
        return np.asarray(ram)


def all_stages(
    network: GraphNetwork, placement: GraphPlacement, sizes: GraphSizes
) -> list[TensorStage]:
    """Return the stage of each tensor."""
    tensors = range(len(network.shapes))
    return [placement.stage(network, tensor, sizes.values_per_packet) for tensor in tensors]
