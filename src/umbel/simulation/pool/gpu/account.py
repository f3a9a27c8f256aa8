"""Accounts for a GPU's memory and load: what the run's workers use, and what others do."""

import math
import time
from collections.abc import Sequence

from umbel.profiling.cards import Card, GpuReading
from umbel.simulation.pool.capacity import GpuRoom, combined_load
from umbel.simulation.pool.worker.handle import WorkerHandle
from umbel.units import MB, format_bytes

_USABLE_SHARE = 0.97  # the driver needs a little to work with
_GUESSED_CONTEXT_BYTES = 500 * MB
_CONTEXT_RANGE_BYTES = (64 * MB, 1500 * MB)
_COUNT_SECONDS = 0.05
_LINGERING_SECONDS = 1.0  # NVML's figure for the load covers up to this much of the past


class GpuAccount:
    """One GPU. Its methods are given the workers that are bound to it.

    NVML says how much VRAM is used, and mostly by whom. In many containers it cannot see our
    workers. What other programs hold is then worked out whenever all our workers are idle, and any
    surplus that appears in between is left alone too.
    """

    def __init__(self, index: int, card: Card, budget_bytes: int | None) -> None:
        self.index = index
        self.card = card
        self.context_bytes = _GUESSED_CONTEXT_BYTES
        self.largest_bytes = 0
        """The most VRAM that any call has been given."""
        self.server_bytes = 0
        """What is kept free for the ServerApp, beyond what it holds now."""
        self._budget_bytes = card.total_bytes if budget_bytes is None else budget_bytes
        self._knows_context = False
        self._foreign_bytes = self._surplus_bytes = 0
        self._foreign_load = 0.0
        self._pids: set[int] = set()
        self._counted_at = self._worked_at = -math.inf
        self.count([])

    @property
    def whole_bytes(self) -> int:
        """What all the run's workers may hold together."""
        if self.card.is_exclusive and self._has_others:
            return 0
        usable = int(_USABLE_SHARE * (self.card.total_bytes - self.card.reserved_bytes))
        return min(usable - self._foreign_bytes - self.server_bytes, self._budget_bytes)

    @property
    def _has_others(self) -> bool:
        return self._foreign_bytes >= _CONTEXT_RANGE_BYTES[0]

    @property
    def is_stale(self) -> bool:
        """Whether it is time to `count` again."""
        return time.monotonic() - self._counted_at >= _COUNT_SECONDS

    def room(self, busy: Sequence[WorkerHandle]) -> GpuRoom:
        """What is left beside the running calls. Idle workers can be made to give way."""
        attempts = [worker.attempt for worker in busy if worker.attempt]
        taken = sum(map(self._blocked_bytes, busy)) + self._surplus_bytes * bool(busy)
        return GpuRoom(
            index=self.index,
            kind=self.card.kind,
            vram_bytes=self.whole_bytes - taken - self.context_bytes,
            context_bytes=self.context_bytes,
            load=combined_load(attempt.allocation.gpu_load for attempt in attempts),
            foreign_load=self._foreign_load,
            calls=len(attempts),
        )

    def spare_bytes(self, workers: Sequence[WorkerHandle]) -> int:
        """The VRAM that nothing holds or is promised. Below zero, some must be given back."""
        return self.whole_bytes - self._surplus_bytes - sum(map(self._blocked_bytes, workers))

    def is_used_by(self, worker: WorkerHandle) -> bool:
        """Whether the worker or NVML says that it has a CUDA context here."""
        return bool(worker.holding) or worker.pid in self._pids

    def count(self, workers: Sequence[WorkerHandle]) -> None:
        """Ask NVML, and update what each worker and each other program is taken to hold."""
        reading, now = self.card.read(), time.monotonic()
        self._counted_at, self._pids = now, set(reading.process_bytes)
        self._learn_context(workers, reading)
        unseen = [worker for worker in workers if worker.pid not in reading.process_bytes]
        rest = reading.used_bytes - sum(reading.process_bytes.get(w.pid, 0) for w in workers)
        self._share_out(unseen, rest - self._foreign_bytes)
        rest -= sum(map(self._claimed_bytes, unseen))
        if any(worker.attempt for worker in unseen):
            self._surplus_bytes = max(0, rest - self._foreign_bytes)
        else:
            self._foreign_bytes, self._surplus_bytes = max(0, rest), 0
        running = [(worker, worker.attempt) for worker in workers if worker.attempt]
        demand = sum(attempt.allocation.gpu_load for _, attempt in running)
        for worker, attempt in running:
            attempt.gpu_demands.append(demand)
            if held := reading.process_bytes.get(worker.pid):
                attempt.record_vram(held - self.context_bytes)
            elif len(running) == 1 and self._surplus_bytes:
                attempt.record_vram(
                    attempt.allocation.vram_bytes + self._surplus_bytes, is_sure=False
                )
            if reading.load is not None:
                attempt.gpu_loads.append(max(0.0, reading.load - self._foreign_load) / len(running))
        if running:
            self._worked_at = now
        elif now - self._worked_at > _LINGERING_SECONDS:
            self._foreign_load = reading.load or 0.0

    def describe(self) -> str:
        """Say what VRAM there is, for a client that needs more."""
        others = f", and others hold {format_bytes(self._foreign_bytes)}"
        if self.card.is_exclusive:
            others += (
                ". It is in exclusive-process mode, so no client can use it beside the ServerApp "
                "or another program: keep those off it, or run `nvidia-smi -c DEFAULT`"
            )
        return (
            f"GPU {self.index} ({self.card.kind}) has {format_bytes(self.card.total_bytes)}"
            f"{others if self._has_others else ''}"
        )

    def _learn_context(self, workers: Sequence[WorkerHandle], reading: GpuReading) -> None:
        holdings = [worker.holding for worker in workers if worker.holding]
        if sizes := [h.context_bytes for h in holdings if h.context_bytes is not None]:
            self.context_bytes, self._knows_context = max(sizes), True
        elif holdings and not self._knows_context and not any(w.attempt for w in workers):
            rest = reading.used_bytes - self._foreign_bytes - sum(h.own_bytes for h in holdings)
            min_size, max_size = _CONTEXT_RANGE_BYTES
            self.context_bytes = min(max(rest // len(holdings), min_size), max_size)
            self._knows_context = True

    def _share_out(self, unseen: Sequence[WorkerHandle], held_bytes: int) -> None:
        """Divide VRAM of unknown owner among the calls that neither NVML nor PyTorch reports on."""
        held_bytes -= sum(self._claimed_bytes(worker) for worker in unseen if worker.holding)
        attempts = [worker.attempt for worker in unseen if worker.attempt and not worker.holding]
        claims = [attempt.allocation.vram_bytes + self.context_bytes for attempt in attempts]
        for attempt, claim in zip(attempts, claims, strict=True):
            attempt.record_vram(
                held_bytes * claim // sum(claims) - self.context_bytes, is_sure=False
            )

    def _blocked_bytes(self, worker: WorkerHandle) -> int:
        """The VRAM that a worker keeps from the others. On an exclusive GPU that is all of it."""
        claimed = self._claimed_bytes(worker)
        if self.card.is_exclusive and (claimed or self.is_used_by(worker)):
            return max(claimed, self.whole_bytes)
        return claimed

    def _claimed_bytes(self, worker: WorkerHandle) -> int:
        holding, attempt = worker.holding, worker.attempt
        own = max(
            holding.own_bytes if holding else 0,
            max(attempt.allocation.vram_bytes, attempt.sure_vram_bytes) if attempt else 0,
        )
        return own + self.context_bytes if own or holding else 0
