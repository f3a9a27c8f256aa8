"""What a mote computes for a graph: its region of each layer, stage by stage."""

from collections.abc import Generator
from typing import Any

import numpy as np

from umbel.splitting.arrays import Floats
from umbel.splitting.models.kernels import compute
from umbel.splitting.packets import Packet, values_per_packet
from umbel.splitting.runtime.link import MoteLink, PacketId, Retry
from umbel.splitting.runtime.mote_config import (
    GraphMoteConfig,
    LayerShard,
    RoundCommand,
    RoundKind,
    StageShard,
)


class GraphProgram:
    """Its routes are part of its configuration, as in the firmware, so it discovers nothing."""

    shards: tuple[LayerShard, ...] = ()
    loss = 0.0

    def __init__(self, config: GraphMoteConfig, link: MoteLink) -> None:
        self._config, self._link, self._dtype = config, link, np.dtype(config.dtype)
        self.scores: Floats = np.empty(0)
        self.needed: dict[PacketId, int] = {}
        width = self._dtype.itemsize
        size = width * values_per_packet(config.packet_bytes, width)
        for number, stage in enumerate(config.stages):
            for sender, _, region, first_part, packets in stage.incoming:
                total = region.area * stage.shape.columns * width
                for index in range(packets):
                    packet_id = PacketId(number, sender, first_part + index)
                    self.needed[packet_id] = min(size, total - index * size)

    def receive(self, packet: Packet) -> bool:
        """Handle a packet. Returns whether it held something that the mote needed."""
        return self._link.receive(packet)

    def perform(self, command: RoundCommand) -> Generator[Retry, None, None]:
        """Do the mote's part of a round, and yield whenever it has to wait."""
        if command.kind != RoundKind.INFER:
            return
        tensors: list[Any] = []
        for number, stage in enumerate(self._config.stages):
            tensor = np.zeros((1, *stage.shape), self._dtype)
            if stage.made and stage.shard:
                sources = [tensors[each] for each in stage.shard.inputs]
                tensor[stage.made.slices] = compute(stage.shard, stage.made, sources)
            elif stage.made:
                tensor[stage.made.slices] = self._config.readings[command.example]
            yield from self._exchange(number, stage, tensor)
            tensors.append(tensor)
        self.scores = tensors[-1][0]

    def _exchange(
        self, number: int, stage: StageShard, tensor: Any
    ) -> Generator[Retry, None, None]:
        for transfer in stage.outgoing:
            values = tensor[transfer.region.slices]
            self._link.send(number, values.tobytes(), values.itemsize, transfer.first_part)
            self._link.counters.tx += values.size
        bodies = yield from self._link.wait_for(number)
        for sender, _, region, first_part, packets in stage.incoming:
            parts = (PacketId(number, sender, first_part + index) for index in range(packets))
            data = b"".join(bodies[part][: self.needed[part]] for part in parts)
            tensor[region.slices].flat = values = np.frombuffer(data, self._dtype)
            self._link.counters.rx += values.size
