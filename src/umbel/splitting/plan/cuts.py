"""How a graph's layers are cut between nodes, and what the nodes must therefore exchange.

Each tensor has one *stage*. In it, every node computes the region that it *makes*, and then sends
to each peer the part of that region which the peer *needs* for later layers. The costs, the motes
and the firmware are all derived from this module. The sink has the number after the last node's.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple, Self

from umbel.splitting.models.graph import Region, TensorShape
from umbel.splitting.models.graph_network import GraphNetwork

CutAxis = Literal["rows", "channels"]


class Cut(NamedTuple):
    """Divides a layer's output along one axis: `nodes[i]` computes the next `sizes[i]` of it."""

    axis: CutAxis
    nodes: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(
        cls, shape: TensorShape, axis: CutAxis, nodes: Sequence[int], shares: Sequence[float] = ()
    ) -> Self:
        """Cut a tensor in proportion to `shares`, or evenly. A node that gets none is left out."""
        ends, extent = list(accumulate(shares or [1] * len(nodes))), getattr(shape, axis)
        stops = [int(end * extent / ends[-1] + 0.5) for end in ends]
        parts = [(n, b - a) for n, a, b in zip(nodes, [0, *stops], stops, strict=False) if b > a]
        if len(parts) == 1:
            return cls("channels", (parts[0][0],), (shape.channels,))
        return cls(axis, *zip(*parts, strict=True))

    def regions(self, shape: TensorShape) -> dict[int, Region]:
        """Return the region that each node computes."""
        spans = zip(self.nodes, self.sizes, accumulate(self.sizes), strict=True)
        if self.axis == "rows":
            return {
                node: Region(stop - size, stop, 0, shape.channels) for node, size, stop in spans
            }
        return {node: Region(0, shape.rows, stop - size, stop) for node, size, stop in spans}


class Transfer(NamedTuple):
    """A region that one node broadcasts. Its packets have the parts from `first_part` on."""

    sender: int
    receivers: tuple[int, ...]
    region: Region
    first_part: int
    packets: int


class HeldRegion(NamedTuple):
    """A region that a node keeps in RAM from step `start` to step `stop`, both included.

    Stage n computes in step 2 n, and exchanges in step 2 n + 1.
    """

    region: Region
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True, eq=False)
class TensorStage:
    """Which nodes make and need each part of one tensor."""

    number: int
    shape: TensorShape
    made: Mapping[int, Region]
    needed: Mapping[int, HeldRegion]
    values_per_packet: int

    @cached_property
    def transfers(self) -> list[Transfer]:
        """What is sent, by sender. Nodes that need the same from a sender share a broadcast."""
        groups = defaultdict(list)
        for node, need in self.needed.items():
            groups[need.region].append(node)
        transfers = []
        for sender, made in self.made.items():
            wanted, part = defaultdict[Region, list[int]](list), 0
            for needed, nodes in groups.items():
                if nodes != [sender] and (region := made.overlap(needed)):
                    wanted[region] += (node for node in nodes if node != sender)
            for region, nodes in wanted.items():
                packets = -(-region.area * self.shape.columns // self.values_per_packet)
                transfers.append(Transfer(sender, tuple(nodes), region, part, packets))
                part += packets
        return transfers

    def buffers(self, node: int) -> list[HeldRegion]:
        """Return the buffer that a node computes into, and then the one that later layers read.

        They are one buffer if that is no larger than the two, as with a band of rows and its halo.
        """
        made, need = self.made.get(node), self.needed.get(node)
        start = 2 * self.number
        if made and need and (hull := made.hull(need.region)).area <= made.area + need.region.area:
            return [HeldRegion(hull, start, need.stop)]
        return [each for each in (made and HeldRegion(made, start, start + 1), need) if each]


@dataclass(frozen=True, kw_only=True, eq=False)
class GraphPlacement:
    """The cut of each layer, and the region of the input that each sensor or the sink supplies."""

    nodes: int
    cuts: tuple[Cut, ...]
    sensed: Mapping[int, Region]

    def stage(self, network: GraphNetwork, tensor: int, values_per_packet: int) -> TensorStage:
        """Work out a tensor's stage. It depends only on the tensor's cut, and on its readers'."""
        shape, needed = network.shapes[tensor], dict[int, HeldRegion]()
        for node, region, reader in self._reads(network, tensor):
            hull = region.hull(needed[node].region) if node in needed else region
            needed[node] = HeldRegion(hull, 2 * tensor + 1, 2 * reader)
        return TensorStage(
            number=tensor,
            shape=shape,
            made=self.cuts[tensor - 1].regions(shape) if tensor else self.sensed,
            needed=needed,
            values_per_packet=values_per_packet,
        )

    def _reads(self, network: GraphNetwork, tensor: int) -> Iterator[tuple[int, Region, int]]:
        """Yield each node that reads the tensor, the region, and the stage in which it does."""
        shape = network.shapes[tensor]
        if tensor == len(self.cuts):
            yield self.nodes, Region.whole(shape), tensor + 1
        for reader in network.readers[tensor]:
            layer = network.layers[reader - 1]
            for node, made in self.cuts[reader - 1].regions(layer.shape).items():
                if region := layer.reads(made, shape):
                    yield node, region, reader
