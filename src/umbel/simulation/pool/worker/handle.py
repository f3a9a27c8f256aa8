"""The pool's handle on one worker process, and on the attempt that it is running."""

import math
import os
import signal
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from umbel.flower.calls import Call, ClientState
from umbel.flower.codec.partial_sum import PartialSum
from umbel.profiling.gpu import VramHolding
from umbel.profiling.profile import Profile
from umbel.runtime.ipc import ChannelClosedError
from umbel.simulation.pool.scheduler import QueuedCall
from umbel.simulation.pool.worker.launcher import WorkerProcess
from umbel.simulation.pool.worker.main import FREE_VRAM, SEND_SUM, CallGroup, WorkerCall
from umbel.simulation.pool.worker.summing import read_sum
from umbel.units import MB

_HEAVIEST_BATCH_BYTES = 4 * MB
_NOTABLE_BYTES = 1 * MB
_FREEING_SECONDS = 10.0
_SPILLING_SECONDS = 60.0


class Allocation(NamedTuple):
    """The memory and the share of a GPU that are set aside for a batch."""

    memory_bytes: int
    vram_bytes: int = 0
    gpu_load: float = 0.0


@dataclass(slots=True)
class Attempt:
    """One attempt at a call: what is set aside for it, and what it has been seen to use."""

    call: QueuedCall
    cores: float
    allocation: Allocation
    started: float = math.inf
    sampled_at: float = math.inf
    grew_at: float = math.inf
    cpu_seconds: float = 0.0
    seen_bytes: int = 0
    helper_bytes: int = 0
    seen_vram_bytes: int = 0
    sure_vram_bytes: int = 0
    """The part of `seen_vram_bytes` that NVML has ascribed to this worker."""
    gpu_loads: list[float] = field(default_factory=list)
    """Its part of its GPU's whole load, at each sample."""
    gpu_demands: list[float] = field(default_factory=list)
    """The sum of the loads expected of all calls on its GPU, at each sample."""

    @property
    def deadline(self) -> float:
        """When it is stopped for taking too long."""
        return self.started + self.call.limit_seconds

    def begin(self, now: float) -> None:
        """Start its clock."""
        self.started = self.sampled_at = self.grew_at = now

    def record_memory(self, held_bytes: int, helper_bytes: int) -> None:
        """Record the memory that it holds now, and the part of that in its child processes."""
        if held_bytes > self.seen_bytes + _NOTABLE_BYTES:
            self.grew_at = time.monotonic()
        self.seen_bytes = max(self.seen_bytes, held_bytes)
        self.helper_bytes = max(self.helper_bytes, helper_bytes)

    def record_vram(self, held_bytes: int, *, is_sure: bool = True) -> None:
        """Record the VRAM that it holds now."""
        if held_bytes > self.seen_vram_bytes + _NOTABLE_BYTES:
            self.grew_at = time.monotonic()
        self.seen_vram_bytes = max(self.seen_vram_bytes, held_bytes)
        self.sure_vram_bytes = max(self.sure_vram_bytes, held_bytes * is_sure)

    def completed(self, profile: Profile, *, guesses_vram: bool) -> Profile:
        """Add to a worker's own profile what can only be seen from outside.

        VRAM that appeared while the call ran may be another program's. So it is ascribed to the
        call only if `guesses_vram`, and if neither NVML nor PyTorch has a figure.
        """
        if guesses_vram and self.seen_vram_bytes and profile.peak_vram_bytes is None:
            profile = profile._replace(peak_vram_bytes=self.seen_vram_bytes)
        if self.helper_bytes:
            profile = profile._replace(peak_ram_bytes=profile.peak_ram_bytes + self.helper_bytes)
        if profile.own_vram_bytes and profile.gpu_load is None and any(self.gpu_loads):
            load = statistics.fmean(self.gpu_loads)
            profile = profile._replace(gpu_load=load, gpu_seconds=load * profile.wall_seconds)
        if profile.gpu_load and self.gpu_demands:
            # On a crowded GPU a call gets less than it would use. Taken for its need, that share
            # would let ever more calls in.
            crowding = max(1.0, statistics.fmean(self.gpu_demands))
            profile = profile._replace(gpu_load=min(1.0, profile.gpu_load * crowding))
        return profile

    def outside_profile(self) -> Profile | None:
        """The profile of an attempt whose worker died before it could report."""
        if self.started == math.inf:
            return None
        watched_seconds = self.sampled_at - self.started
        return Profile(
            wall_seconds=time.monotonic() - self.started,
            cpu_seconds=self.cpu_seconds,
            cpu_load=self.cpu_seconds / watched_seconds if watched_seconds else self.cores,
            peak_ram_bytes=self.seen_bytes,
            peak_vram_bytes=self.sure_vram_bytes or None,
        )


class WorkerHandle:
    """One worker process."""

    def __init__(self, number: int, process: WorkerProcess, gpu: int | None) -> None:
        self.number = number
        self.gpu = gpu
        """The only GPU that it can see, if it is bound to one."""
        self.holding: VramHolding | None = None
        self.counted_holding: VramHolding | None = None
        """Its holding when its GPU was last counted for it. Counting is too slow for every call."""
        self.pid, self.channel, self.spill = process
        self.attempt: Attempt | None = None
        self.following: deque[QueuedCall] = deque()
        """The calls of its batch that come after the present attempt."""
        self.is_group = False
        """Whether those calls are trained together with the present one."""
        self.sent_at = math.inf
        self.is_ready = False
        self.must_be_replaced = False
        """Whether it is stopped once its batch has ended."""
        self.cpu_seconds = 0.0
        self.resting_bytes = 0
        """Its own memory between calls."""
        self.grown_bytes = 0
        """How much `resting_bytes` has grown after its first call of each type."""
        self.regrown_bytes = 0
        """The part of that growth which came with clients that it had served before."""
        self.sum_number: int | None = None
        """The fold for which it holds a sum of replies, if it holds one."""
        self.sum_bytes = 0
        self._served: dict[str, set[int]] = defaultdict(set)
        self._reported_bytes = 0
        self._blobs: tuple[bytes, ...] | None = None

    @property
    def claimed_bytes(self) -> int:
        """The memory that it holds or may soon take."""
        if attempt := self.attempt:
            return self.resting_bytes + max(attempt.allocation.memory_bytes, attempt.seen_bytes)
        return self.resting_bytes

    def send(
        self,
        first: QueuedCall,
        load: Callable[[QueuedCall], tuple[Call, ClientState | None]],
        spill_from_bytes: float,
        max_sum_bytes: int,
    ) -> list[QueuedCall]:
        """Send it its batch. Returns the calls that were left out to keep the message small."""
        self.spill.rewind_if_unused()
        requests: list[WorkerCall] = []
        size = 0
        for queued in (first, *self.following):
            call, client_state = load(queued)
            blobs = call.content.blobs
            # Weights that it has from the call before are not sent again.
            same = self._blobs is not None and list(map(id, blobs)) == list(map(id, self._blobs))
            sent = call.with_blobs(()) if same else call
            request = WorkerCall(sent, client_state, same, spill_from_bytes, max_sum_bytes)
            if requests and not self.is_group:
                size += request.call.content.size + (client_state.state.size if client_state else 0)
                if size > _HEAVIEST_BATCH_BYTES:
                    break
            requests.append(request)
            self._blobs = blobs
        with suppress(ChannelClosedError):  # its death is handled when the selector reports it
            if self.is_group:
                self.channel.send(CallGroup(requests))
            else:
                self.channel.send_batch(requests)
        return [self.following.pop() for _ in range(1 + len(self.following) - len(requests))]

    def take_back(self) -> list[QueuedCall]:
        """Withdraw the calls of its batch that it has not begun."""
        count = self.channel.take_tickets(len(self.following)) if self.following else 0
        if count:
            self._blobs = None  # it will not see the calls that brought the last ones
        return [self.following.pop() for _ in range(count)]

    def free_vram(self) -> bool:
        """Have the idle worker empty its VRAM cache, and say whether it answered."""
        with suppress(ChannelClosedError):
            self.channel.send(FREE_VRAM)
            if self.channel.poll(_FREEING_SECONDS):
                self.holding = self.channel.receive().holding
                return True
        return False

    def ask_for_sum(self) -> None:
        """Have the idle worker send its sum of replies, which `receive_sum` must then read."""
        self.resting_bytes -= self.sum_bytes
        self.sum_number, self.sum_bytes = None, 0
        with suppress(ChannelClosedError):
            self.channel.send(SEND_SUM)

    def receive_sum(self, total: PartialSum) -> bool:
        """Add its sum to `total`. False if it has died or hangs."""
        with suppress(ChannelClosedError):
            if self.channel.poll(_SPILLING_SECONDS):
                for piece in read_sum(self.spill, self.channel.receive()):
                    total.merge(piece)
                return True
        return False

    def note_size(self, reported_bytes: int, queued: QueuedCall | None) -> None:
        """Record its size. The first call of each type may load data, which is no leak."""
        growth, self._reported_bytes = reported_bytes - self._reported_bytes, reported_bytes
        if queued:
            served = self._served[queued.message_type]
            self.grown_bytes += growth * bool(served)
            self.regrown_bytes += growth * (queued.client in served)
            served.add(queued.client)

    def has_served(self, message_type: str) -> bool:
        """Whether a call of this type has ended in it."""
        return bool(self._served[message_type])

    def request_shutdown(self) -> None:
        """Ask it to abandon its call, run its exit handlers and exit."""
        self.channel.hang_up()
        if self.attempt:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGINT)
