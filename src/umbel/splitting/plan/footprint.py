"""What a placement uses of a real node: flash, RAM, and packets on the radio.

The figures are upper bounds for the exported firmware on an ATmega128. They leave out the radio's
driver and the application.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from umbel.splitting.arrays import Ints
from umbel.splitting.models.network import DenseNetwork
from umbel.splitting.options import Precision
from umbel.splitting.packets import HEADER, values_per_packet
from umbel.splitting.plan.costs import ValueCosts
from umbel.splitting.plan.placement import RadioExchange, WeightPlacement
from umbel.splitting.plan.timing import StageLoads

# Measured with avr-gcc -Os, with a margin for other releases of it.
_CODE_BYTES = {"int8": 3650, "float": 3900}
_MATH_LIBRARY_BYTES = 1400
_STACK_AND_STATE_BYTES = 184
_SINK_FLASH_BYTES, _SINK_RAM_BYTES = 400, 24  # the sink also resets the nodes

_MAX_CELLS = 10**7  # in the table of which node needs which sent value
_LEVEL_BYTES = 24
_TABLE_BYTES = 256
_ROUTE_BYTES = 8
_SUM_BYTES = 4
_RESCALE_BYTES = 3
TABLE_FREE_ACTIVATIONS = ("identity", "relu", "relu6")
"""The activations that int8 firmware computes by clamping. The others need a lookup table."""


class ByteCosts(NamedTuple):
    """The sizes in bytes from which a node's flash and RAM are worked out."""

    value: int
    """The size of one weight, or of one neuron's value."""
    fixed_flash: int
    inner_flash: int
    """The flash for the bias and scale of one inner neuron, which is any neuron but an input."""
    fixed_ram: int

    @classmethod
    def of(cls, network: DenseNetwork, precision: Precision, packet_bytes: int) -> Self:
        """Return the sizes for this network's firmware."""
        curved = sum(
            layer.activation.name not in TABLE_FREE_ACTIVATIONS for layer in network.layers
        )
        is_int8 = precision == "int8"
        curves = curved * _TABLE_BYTES
        if curved and not is_int8:
            curves = _MATH_LIBRARY_BYTES
        return cls(
            value=1 if is_int8 else 4,
            fixed_flash=_CODE_BYTES[precision] + _LEVEL_BYTES * len(network.sizes) + curves,
            inner_flash=_SUM_BYTES + (_RESCALE_BYTES if is_int8 else 0),
            fixed_ram=_STACK_AND_STATE_BYTES + 2 * packet_bytes,
        )


def cortex_extra_bytes(network: DenseNetwork, precision: Precision) -> tuple[int, int]:
    """Return how much more flash and RAM a node may need on a Cortex-M than on an ATmega128.

    This was measured on a Cortex-M0, whose stack and floating-point library are the largest.
    """
    names = {layer.activation.name for layer in network.layers}
    if precision == "int8" or names <= set(TABLE_FREE_ACTIVATIONS):
        return 0, 120
    return 5700 if "gelu" in names else 3000, 240


# The next three functions are called with arrays here, with numbers by the compiled annealer, and
# with variables by CP-SAT.


def block_bytes(weights: Any, cells: Any, value_bytes: int) -> Any:
    """Return the flash for a node's weights in one layer, in the smaller of two forms.

    The dense form stores all `cells` of the node's rows and columns. The sparse form stores only
    its weights, and a bit for each cell.
    """
    return np.minimum(cells * value_bytes, weights * value_bytes + (cells + 7) // 8)


def flash_bytes(byte_costs: ByteCosts, blocks: Any, neurons: Any, inner: Any, rx: Any) -> Any:
    """Add up code, weights, each neuron's role, biases and scales, and a route for each value."""
    return (
        byte_costs.fixed_flash
        + blocks
        + neurons
        + byte_costs.inner_flash * inner
        + _ROUTE_BYTES * rx
    )


def ram_bits(byte_costs: ByteCosts, neurons: Any, inner: Any, rx: Any) -> Any:
    """Add up the stack, two packets, values, sums, and a bit for each value to be received."""
    return 8 * (byte_costs.fixed_ram + byte_costs.value * neurons + _SUM_BYTES * inner) + rx


def sum_bytes(precision: Precision, inputs: int) -> int:
    """Return the size of a partial sum over this many inputs. In int8 it is never rounded."""
    return 4 if precision == "float" else (inputs * 127 * 128).bit_length() // 8 + 1


def memory_use(
    placement: WeightPlacement, costs: ValueCosts, byte_costs: ByteCosts
) -> tuple[Ints, Ints]:
    """Return the bytes of flash and the bytes of RAM that each node, and then the sink, needs."""
    levels = placement.levels
    blocks = sum(
        block_bytes(held, below.reads.sum(axis=1) * above.makes.sum(axis=1), byte_costs.value)
        for held, below, above in zip(placement.held, levels, levels[1:], strict=False)
    )
    inner = costs.neurons - levels[0].touches.sum(axis=1)
    flash = flash_bytes(byte_costs, blocks, costs.neurons, inner, costs.rx)
    ram = (ram_bits(byte_costs, costs.neurons, inner, costs.rx) + 7) // 8
    flash[-1] += _SINK_FLASH_BYTES + placement.nodes
    ram[-1] += _SINK_RAM_BYTES
    return flash, ram


def stages(placement: WeightPlacement, precision: Precision) -> list[tuple[RadioExchange, int]]:
    """List the stages of a forward pass in order, each with the size in bytes of its values."""
    found, inputs = [], 1
    for level in placement.levels:
        found.append((level.sums, sum_bytes(precision, inputs)))
        found.append((level.values, 1 if precision == "int8" else 4))
        inputs = level.reads.shape[1]
    return found


class PacketCounts(NamedTuple):
    """Each node's packets and bytes without packet loss. The bytes include headers.

    A broadcast packet counts as received only by the nodes that need it.
    """

    rx_packets: Ints
    tx_packets: Ints
    rx_bytes: Ints
    tx_bytes: Ints

    @classmethod
    def of(cls, exchange: RadioExchange, width: int, packet_bytes: int) -> Self:
        """Count the packets of one stage, whose values have `width` bytes."""
        counts, size = exchange.tx, values_per_packet(packet_bytes, width)
        packets = -(-counts // size)
        rx_packets, rx_bytes = np.zeros((2, len(counts)), int)
        wants = np.packbits(exchange.wants, axis=0)  # eight nodes to a byte, which is quicker
        step = max(1, _MAX_CELLS // exchange.sends.size)
        for first in range(0, len(counts) if counts.any() else 0, step):
            senders, neurons = np.nonzero(exchange.sends[first : first + step])
            places = np.arange(len(senders)) - np.searchsorted(senders, senders)
            starts = np.flatnonzero(places % size == 0)
            packed = np.bitwise_or.reduceat(wants[:, neurons], starts, axis=1)
            needs = np.unpackbits(packed, axis=0, count=len(counts))
            needs[first + senders[starts], np.arange(len(starts))] = False
            rx_packets += needs.sum(axis=1, dtype=int)
            rx_bytes += needs @ (HEADER.size + width * np.diff(starts, append=len(neurons)))
        return cls(rx_packets, packets, rx_bytes, packets * HEADER.size + counts * width)

    @classmethod
    def by_stage(cls, placement: WeightPlacement, precision: Precision, packet_bytes: int) -> Self:
        """Count the packets of a forward pass, with a row for each stage."""
        counts = [cls.of(*stage, packet_bytes) for stage in stages(placement, precision)]
        return cls(*np.swapaxes(counts, 0, 1))


def stage_loads(placement: WeightPlacement, by_stage: PacketCounts) -> StageLoads:
    """Return what time and energy are worked out from. A layer is computed in its first stage."""
    operations = np.zeros_like(by_stage.rx_bytes)
    operations[2::2] = placement.held
    return StageLoads(operations, by_stage.rx_bytes, by_stage.tx_bytes)
