"""The server's handle on one worker, and on the call that it runs."""

import math
import operator
import os
import time
from dataclasses import dataclass

from umbel.flower.client import Call, NodeState
from umbel.profiling.profile import Profile
from umbel.workers.channel import Channel
from umbel.workers.nursery import Newborn
from umbel.workers.processes import kill_group
from umbel.workers.scheduler import Job
from umbel.workers.service import Order


@dataclass(slots=True)
class Attempt:
    """One try at a job: what is set aside for it, and what it has been seen to use."""

    job: Job
    cores: float
    reserved_bytes: int
    started: float = math.inf
    deadline: float = math.inf
    looked_at: float = math.inf
    cpu_seconds: float = 0.0
    seen_bytes: int = 0
    helper_bytes: int = 0

    def outside_profile(self) -> Profile:
        """What is known of a call whose worker did not live to report."""
        wall_seconds = max(time.monotonic() - self.started, 1e-6)
        load = self.cpu_seconds / max(self.looked_at - self.started, 1e-6)
        return Profile(
            wall_seconds=round(wall_seconds, 6),
            cpu_seconds=round(self.cpu_seconds, 6),
            cpu_load=round(load, 3) if self.looked_at > self.started else self.cores,
            peak_ram_bytes=self.seen_bytes,
        )


class Worker:
    """One worker process."""

    def __init__(self, number: int, newborn: Newborn) -> None:
        self.number = number
        self.pid = newborn.pid
        self.channel = Channel(newborn.connection)
        self.attempt: Attempt | None = None
        self.is_ready = False
        self.cpu_seconds = 0.0
        self.resting_bytes = 0
        """Its own memory between calls."""
        self.grown_bytes = 0
        """The part of that which it gained after its first call of each type."""
        self.message_types: set[str] = set()
        self._reported_bytes = 0
        self._lifeline = newborn.lifeline
        self._blobs: tuple[bytes, ...] = ()

    @property
    def claimed_bytes(self) -> int:
        """The memory that it holds or may soon take."""
        if attempt := self.attempt:
            return self.resting_bytes + max(attempt.reserved_bytes, attempt.seen_bytes)
        return self.resting_bytes

    def send(self, call: Call, node: NodeState | None) -> None:
        """Hand it a call. Weights that it has from its last call are not sent again."""
        blobs = call.content.blobs
        same = len(blobs) == len(self._blobs) and all(map(operator.is_, blobs, self._blobs))
        self._blobs = blobs
        if same:
            call = call._replace(content=call.content._replace(blobs=()))
        self.channel.send(Order(call, node, same))

    def note_size(self, reported_bytes: int, message_type: str | None) -> None:
        """Follow its growth. The first call of each type may load data, which is no leak."""
        if message_type in self.message_types:
            self.grown_bytes += reported_bytes - self._reported_bytes
        elif message_type:
            self.message_types.add(message_type)
        self._reported_bytes = reported_bytes

    def kill(self) -> None:
        """Stop it, and all that it started."""
        kill_group(self.pid)
        self.channel.close()
        os.close(self._lifeline)
