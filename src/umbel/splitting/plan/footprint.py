"""What a placement uses of a real node: flash, RAM, and packets on the radio.

The figures are upper bounds for the exported firmware on an ATmega128. They leave out the radio's
driver and the application.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from umbel.splitting.arrays import Ints
from umbel.splitting.models.network import DenseNetwork
from umbel.splitting.options import Precision
from umbel.splitting.packets import HEADER, values_per_packet
from umbel.splitting.plan.costs import ValueCosts
from umbel.splitting.plan.placement import RadioExchange, WeightPlacement

# Measured with avr-gcc -Os, with a margin for other releases of it.
_CODE_BYTES = {"int8": 3650, "float": 3900}
_MATH_LIBRARY_BYTES = 1400
_STACK_AND_STATE_BYTES = 184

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
    return flash, (ram_bits(byte_costs, costs.neurons, inner, costs.rx) + 7) // 8


def stages(placement: WeightPlacement, precision: Precision) -> list[tuple[RadioExchange, int]]:
    """List the stages of a forward pass in order, each with the size in bytes of its values."""
    found, inputs = [], 1
    for level in placement.levels:
        found.append((level.sums, sum_bytes(precision, inputs)))
        found.append((level.values, 1 if precision == "int8" else 4))
        inputs = level.reads.shape[1]
    return found


@dataclass(frozen=True, slots=True, eq=False)
class PacketCounts:
    """Each node's packets and bytes in one forward pass without packet loss.

    A broadcast packet counts as received only by the nodes that need it.
    """

    rx_packets: Ints
    tx_packets: Ints
    rx_bytes: Ints
    tx_bytes: Ints

    @classmethod
    def of(cls, placement: WeightPlacement, precision: Precision, packet_bytes: int) -> Self:
        """Count the packets of a placement. The bytes include headers."""
        total = cls(*np.zeros((4, placement.nodes + 1), int))
        for exchange, width in stages(placement, precision):
            for sender in np.flatnonzero(exchange.tx):
                neurons = np.flatnonzero(exchange.sends[sender])
                starts = np.arange(0, len(neurons), values_per_packet(packet_bytes, width))
                sizes = HEADER.size + width * np.diff(starts, append=len(neurons))
                needs = np.logical_or.reduceat(exchange.wants[:, neurons], starts, axis=1)
                needs[sender] = False
                total.tx_packets[sender] += len(sizes)
                total.tx_bytes[sender] += sizes.sum()
                total.rx_packets[:] += needs.sum(axis=1)
                total.rx_bytes[:] += needs @ sizes
        return total
