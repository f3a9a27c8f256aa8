"""Computes the tables that adapt the shared C code to one node. See c/umbel_dense_tables.h."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from umbel.splitting.arrays import Bools, Ints
from umbel.splitting.packets import values_per_packet
from umbel.splitting.plan.footprint import block_bytes, stages
from umbel.splitting.plan.placement import NeuronLevel
from umbel.splitting.plan.plan import NetworkPlan


class FirmwareRoute(NamedTuple):
    """A run of values in one packet, and the node's slots that they go to: `struct route` in C."""

    part: int
    slot: int
    stage: int
    sender: int
    place: int
    length: int


def roles(level: NeuronLevel) -> Ints:
    """Return a bit mask for each node and neuron: READS, MAKES, ADDS, SENDS_SUM and SENDS_VALUE."""
    flags = [level.reads, level.makes, level.adds, level.sums.sends, level.values.sends]
    return np.asarray(np.packbits(flags, axis=0, bitorder="little")[0])


def routes(plan: NetworkPlan) -> list[list[FirmwareRoute]]:
    """Return the routes of each node and then of the sink, in the order of the stages."""
    placement = plan.placement
    found: list[list[FirmwareRoute]] = [[] for _ in range(placement.nodes + 1)]
    slots = np.hstack([level.touches for level in placement.levels]).cumsum(axis=1) - 1
    firsts = np.cumsum([0, *plan.network.sizes])
    for stage, (exchange, width) in enumerate(stages(placement, plan.precision)):
        size = values_per_packet(plan.packet_bytes, width)
        for sender in np.flatnonzero(exchange.tx).tolist():
            neurons = np.flatnonzero(exchange.sends[sender])
            wants = exchange.wants[:, neurons]
            for node in set(np.flatnonzero(wants.any(axis=1)).tolist()) - {sender}:
                positions = np.flatnonzero(wants[node])
                targets = slots[node, firsts[stage // 2] + neurons[positions]]
                found[node] += _runs(stage, sender, size, positions, targets)
    return found


def _runs(
    stage: int, sender: int, size: int, positions: Ints, slots: Ints
) -> Iterator[FirmwareRoute]:
    continues = (np.diff(positions) == 1) & (np.diff(slots) == 1) & (positions[1:] % size > 0)
    starts = np.flatnonzero(np.append(True, ~continues))
    for start, count in zip(starts, np.diff(starts, append=len(positions)), strict=True):
        part, place = divmod(int(positions[start]), size)
        yield FirmwareRoute(part, int(slots[start]), stage, sender, place, int(count))


def weight_stream(block: Any, holds: Bools) -> tuple[bytes, bool]:
    """Encode a node's weights in one layer, row by row. Also returns whether they are masked.

    In the masked form, each 8 cells are preceded by a byte with a bit for each that has a weight.
    """
    width, cells = block.itemsize, holds.size
    if block_bytes(holds.sum(), cells, width) == cells * width:
        return np.where(holds, block, 0).astype(block.dtype).tobytes(), False
    masks = np.packbits(holds, bitorder="little")
    before = np.append(0, holds.cumsum())[:cells:8] * width
    return np.insert(block[holds].view(np.uint8), before, masks).tobytes(), True


def banks(streams: Sequence[bytes], size: int) -> list[bytes]:
    """Join the streams, and cut the result into C arrays of at most `size` bytes."""
    whole = b"".join(streams)
    return [whole[start : start + size] for start in range(0, len(whole) or 1, size)]
