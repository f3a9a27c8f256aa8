"""The server's handle on one worker, and on the calls that it runs."""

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
from umbel.profiling.gpu import VramHolding
from umbel.profiling.profile import Profile
from umbel.runtime.ipc import ChannelClosedError
from umbel.simulation.pool.scheduler import QueuedCall
from umbel.simulation.pool.worker.launcher import WorkerProcess
from umbel.simulation.pool.worker.main import FREE_VRAM, CallGroup, WorkerCall
from umbel.units import MB

_HEAVIEST_BATCH_BYTES = 4 * MB
_NOTABLE_BYTES = 1 * MB
_FREEING_SECONDS = 10.0


class Grant(NamedTuple):
    """The memory and the share of a GPU that are set aside for a batch."""

    memory_bytes: int
    vram_bytes: int = 0
    gpu_load: float = 0.0


@dataclass(slots=True)
class Attempt:
    """One try at a job: what is set aside for it, and what it has been seen to use."""

    job: QueuedCall
    cores: float
    grant: Grant
    started: float = math.inf
    looked_at: float = math.inf
    grew_at: float = math.inf
    cpu_seconds: float = 0.0
    seen_bytes: int = 0
    helper_bytes: int = 0
    seen_vram_bytes: int = 0
    sure_vram_bytes: int = 0
    """The part of that which NVML ascribed to this worker."""
    gpu_loads: list[float] = field(default_factory=list)
    """Its part of its GPU's whole load, at each look."""

    @property
    def deadline(self) -> float:
        """When it is stopped."""
        return self.started + self.job.limit_seconds

    def begin(self, now: float) -> None:
        """Start its clock."""
        self.started = self.looked_at = self.grew_at = now

    def see(self, held_bytes: int, helper_bytes: int) -> None:
        """Note what it holds now, and the part of that in processes that it started."""
        if held_bytes > self.seen_bytes + _NOTABLE_BYTES:
            self.grew_at = time.monotonic()
        self.seen_bytes = max(self.seen_bytes, held_bytes)
        self.helper_bytes = max(self.helper_bytes, helper_bytes)

    def see_vram(self, held_bytes: int, *, is_sure: bool = True) -> None:
        """Note what it holds on its GPU now."""
        if held_bytes > self.seen_vram_bytes + _NOTABLE_BYTES:
            self.grew_at = time.monotonic()
        self.seen_vram_bytes = max(self.seen_vram_bytes, held_bytes)
        self.sure_vram_bytes = max(self.sure_vram_bytes, held_bytes * is_sure)

    def completed(self, profile: Profile, *, guesses_vram: bool) -> Profile:
        """Add to a worker's own profile what can only be seen from outside.

        VRAM that appeared while it ran may be a stranger's. So it is ascribed to the call only if
        `guesses_vram`, and if neither NVML nor an allocator has a figure.
        """
        if guesses_vram and self.seen_vram_bytes and profile.peak_vram_bytes is None:
            profile = profile._replace(peak_vram_bytes=self.seen_vram_bytes)
        if self.helper_bytes:
            profile = profile._replace(peak_ram_bytes=profile.peak_ram_bytes + self.helper_bytes)
        if profile.own_vram_bytes and profile.gpu_load is None and any(self.gpu_loads):
            load = statistics.fmean(self.gpu_loads)
            profile = profile._replace(gpu_load=load, gpu_seconds=load * profile.wall_seconds)
        return profile

    def outside_profile(self) -> Profile | None:
        """What is known of a call whose worker did not live to report."""
        if self.started == math.inf:
            return None
        watched_seconds = self.looked_at - self.started
        return Profile(
            wall_seconds=time.monotonic() - self.started,
            cpu_seconds=self.cpu_seconds,
            cpu_load=self.cpu_seconds / watched_seconds if watched_seconds else self.cores,
            peak_ram_bytes=self.seen_bytes,
            peak_vram_bytes=self.sure_vram_bytes or None,
        )


class WorkerHandle:
    """One worker process."""

    def __init__(self, number: int, newborn: WorkerProcess, gpu: int | None) -> None:
        self.number = number
        self.gpu = gpu
        """The only GPU that it can see, if it is bound to one."""
        self.holding: VramHolding | None = None
        self.pid, self.channel, self.spill = newborn
        self.attempt: Attempt | None = None
        self.following: deque[QueuedCall] = deque()
        """The rest of its batch."""
        self.is_group = False
        """Whether those run together with the first."""
        self.sent_at = math.inf
        self.is_ready = False
        self.is_spent = False
        """Whether it must be replaced once its batch has ended."""
        self.cpu_seconds = 0.0
        self.resting_bytes = 0
        """Its own memory between calls."""
        self.grown_bytes = 0
        """The part of that which it gained after its first call of each type."""
        self.regrown_bytes = 0
        """The part of that which it gained in calls for clients that it had served before."""
        self._served: dict[str, set[int]] = defaultdict(set)
        self._reported_bytes = 0
        self._blobs: tuple[bytes, ...] | None = None

    @property
    def claimed_bytes(self) -> int:
        """The memory that it holds or may soon take."""
        if attempt := self.attempt:
            return self.resting_bytes + max(attempt.grant.memory_bytes, attempt.seen_bytes)
        return self.resting_bytes

    def send(
        self,
        first: QueuedCall,
        load: Callable[[QueuedCall], tuple[Call, ClientState | None]],
        spill_from_bytes: float,
    ) -> list[QueuedCall]:
        """Hand it its batch, and return the jobs that would have made that too heavy."""
        self.spill.rewind_if_unused()
        orders: list[WorkerCall] = []
        size = 0
        for job in (first, *self.following):
            call, node = load(job)
            blobs = call.content.blobs
            # Weights that it has from the call before are not sent again.
            same = self._blobs is not None and list(map(id, blobs)) == list(map(id, self._blobs))
            order = WorkerCall(call.with_blobs(()) if same else call, node, same, spill_from_bytes)
            if orders and not self.is_group:
                size += order.call.content.size + (node.state.size if node else 0)
                if size > _HEAVIEST_BATCH_BYTES:
                    break
            orders.append(order)
            self._blobs = blobs
        with suppress(ChannelClosedError):  # its death is handled when the selector reports it
            if self.is_group:
                self.channel.send(CallGroup(orders))
            else:
                self.channel.send_batch(orders)
        return [self.following.pop() for _ in range(1 + len(self.following) - len(orders))]

    def take_back(self) -> list[QueuedCall]:
        """Withdraw the jobs of its batch that it has not begun."""
        count = self.channel.take_tickets(len(self.following)) if self.following else 0
        if count:
            self._blobs = None  # it will not see the calls that brought the last ones
        return [self.following.pop() for _ in range(count)]

    def free_vram(self) -> bool:
        """Have it give back its cache while it waits for a call, and say whether it did."""
        with suppress(ChannelClosedError):
            self.channel.send(FREE_VRAM)
            if self.channel.has_news(_FREEING_SECONDS):
                self.holding = self.channel.receive().holding
                return True
        return False

    def note_size(self, reported_bytes: int, job: QueuedCall | None) -> None:
        """Follow its growth. The first call of each type may load data, which is no leak."""
        growth, self._reported_bytes = reported_bytes - self._reported_bytes, reported_bytes
        if job:
            served = self._served[job.message_type]
            self.grown_bytes += growth * bool(served)
            self.regrown_bytes += growth * (job.client in served)
            served.add(job.client)

    def has_served(self, message_type: str) -> bool:
        """Whether a call of this type has ended in it."""
        return bool(self._served[message_type])

    def ask_to_leave(self) -> None:
        """Have it break off its call, clear up and exit."""
        self.channel.hang_up()
        if self.attempt:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGINT)
