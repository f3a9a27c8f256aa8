"""What a mote computes for a dense network: discovery, and the forward and backward passes."""

from collections.abc import Generator

import numpy as np

from umbel.splitting.arrays import Floats
from umbel.splitting.models.losses import loss_and_gradient
from umbel.splitting.packets import OFFER, REQUEST, Packet
from umbel.splitting.runtime.discovery import VALUE, ServiceDirectory
from umbel.splitting.runtime.link import MoteLink, PacketId, Retry
from umbel.splitting.runtime.mote_config import DenseMoteConfig, RoundCommand, RoundKind


class DenseProgram:
    """Computes with the mote's own shard of each layer."""

    def __init__(self, config: DenseMoteConfig, link: MoteLink) -> None:
        self._config, self._link = config, link
        self._directory = ServiceDirectory(config.roles, config.packet_bytes)
        self._gathered: dict[int, Floats] = {}
        self.shards = config.shards
        self.scores: Floats = np.empty(0)
        self.loss = 0.0

    @property
    def needed(self) -> dict[PacketId, int]:
        """The packets that the mote has learned to expect, and the bytes that it needs of each."""
        contents = self._directory.contents.items()
        return {packet_id: (max(indices) + 1) * VALUE.itemsize for packet_id, indices in contents}

    def receive(self, packet: Packet) -> bool:
        """Handle a packet. Returns whether it held something that the mote needed."""
        if packet.kind == OFFER:
            return self._directory.learn(packet.part, packet.sender, packet.body)
        if packet.kind != REQUEST:
            return self._link.receive(packet)
        for offer in self._directory.offers(packet.part, packet.body):
            self._link.send_control(OFFER, packet.part, offer, to=packet.sender)
        return False

    def perform(self, command: RoundCommand) -> Generator[Retry, None, None]:
        """Do the mote's part of a round, and yield whenever it has to wait."""
        if command.kind == RoundKind.DISCOVER:
            self._request_providers()
            while not self._directory.is_complete:
                yield self._request_providers
            return
        inputs = self._gathered.get(command.example)
        if inputs is None:
            sensed = np.zeros(len(self._config.senses))
            sensed[self._config.senses] = self._config.readings[command.example]
            inputs = yield from self._exchange(1, sensed)
        if command.kind == RoundKind.GATHER:
            self._gathered[command.example] = inputs
            return
        sums, values = yield from self._forward(inputs)
        self.scores = values[-1]
        if command.kind == RoundKind.TRAIN:
            errors: Floats = np.zeros(len(self.scores))
            if (targets := self._config.targets) is not None:
                self.loss, errors = loss_and_gradient(
                    self.scores, targets[command.example], self._config.are_logits
                )
            yield from self._backward(sums, values, errors, command.rate)

    def _forward(self, inputs: Floats) -> Generator[Retry, None, tuple[list[Floats], list[Floats]]]:
        sums, values = [], [inputs]
        for level, shard in enumerate(self._config.shards, start=1):
            own = shard.bias.copy()
            own[shard.rows] += shard.weights @ values[-1][shard.columns]
            sums.append((yield from self._exchange(2 * level, own)))
            finished = np.where(shard.adds, shard.activation(sums[-1]), 0)
            values.append((yield from self._exchange(2 * level + 1, finished)))
        return sums, values

    def _backward(
        self, sums: list[Floats], values: list[Floats], errors: Floats, rate: float
    ) -> Generator[Retry, None, None]:
        for depth, shard in reversed(list(enumerate(self._config.shards))):
            stage = 2 * (len(values) + depth)
            errors = yield from self._exchange(stage + 1, errors)
            own = np.where(shard.adds, errors * shard.activation.slope(sums[depth]), 0)
            deltas = yield from self._exchange(stage, own)
            errors = np.zeros(len(values[depth]))
            errors[shard.columns] = deltas[shard.rows] @ shard.weights
            gradient = np.outer(deltas[shard.rows], values[depth][shard.columns])
            shard.weights[:] -= rate * gradient * shard.holds
            shard.bias[:] -= rate * deltas * shard.keeps_bias

    def _request_providers(self) -> None:
        for stage, body in self._directory.requests():
            self._link.send_control(REQUEST, stage, body)

    def _exchange(self, stage: int, own: Floats) -> Generator[Retry, None, Floats]:
        """Broadcast this mote's values for a stage, wait for its peers' values, and add them."""
        role, total, counters = self._config.roles[stage], own.astype(float), self._link.counters
        self._link.send(stage, own[role.sends].astype(VALUE).tobytes(), VALUE.itemsize)
        bodies, received = (yield from self._link.wait_for(stage)), 0
        for packet_id, body in bodies.items():
            indices = self._directory.contents[packet_id]
            values = np.frombuffer(body, VALUE, max(indices) + 1)
            total[list(indices.values())] += values[list(indices)]
            received += len(indices)
        if stage < 2 * (len(self.shards) + 1):
            counters.rx += received
            counters.tx += len(role.sends)
        else:
            counters.backward_rx += received
            counters.backward_tx += len(role.sends)
        return total
