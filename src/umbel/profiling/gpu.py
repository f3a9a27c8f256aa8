"""This process's use of NVIDIA GPUs, through NVML and PyTorch's allocator."""

import gc
import math
import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

from umbel.profiling.cards import Card, visible_cards

_INTERVAL_SECONDS = 0.01
_DUTY = 0.02  # the most of its time that the sampler may spend inside a slow driver
# A query takes the driver a millisecond or more, and it serves one process at a time.
_SHORT_CALL_SECONDS = 0.05
_SHORT_CALLS_ASK_SECONDS = 0.5


class GpuUse(NamedTuple):
    """The GPU's part of a profile."""

    seconds: float | None = None
    load: float | None = None
    peak_vram_bytes: int | None = None
    context_vram_bytes: int | None = None


class VramHolding(NamedTuple):
    """The VRAM that a process holds between calls."""

    own_bytes: int
    """All but its CUDA context."""
    cache_bytes: int
    """The part of `own_bytes` that it can give back."""
    context_bytes: int | None
    """Its CUDA context. None if NVML cannot see the process, and 0 if it is in `own_bytes`."""


class GpuMonitor:
    """Samples VRAM while a call runs, and asks the driver for the load afterwards."""

    def __init__(self, cards: list[Card]) -> None:
        self._cards = cards
        self._pid = os.getpid()
        self._peak_bytes = 0
        self._started_us = 0
        self._asked_at = -math.inf
        self._pause_seconds = _INTERVAL_SECONDS
        self._stopped = threading.Event()
        self._sampler: threading.Thread | None = None
        self.holding: VramHolding | None = None
        """None as long as the process has not touched a GPU."""

    @classmethod
    def detect(cls) -> Self | None:
        """A monitor of the visible GPUs, or None if there are none."""
        return cls(cards) if (cards := visible_cards()) else None

    def start(self) -> None:
        """Begin to watch a call."""
        self._peak_bytes = 0
        self._started_us = time.time_ns() // 1000
        if cuda := _torch_cuda():
            for index in range(cuda.device_count()):
                cuda.reset_peak_memory_stats(index)
        self._stopped.clear()
        self._sampler = threading.Thread(target=self._watch, name="umbel-gpu", daemon=True)
        self._sampler.start()

    def stop(self, wall_seconds: float) -> GpuUse:
        """What the call used. The load is None if the driver took no sample of this process."""
        self._stopped.set()
        if self._sampler:
            self._sampler.join()
        held_before = self.holding.own_bytes if self.holding else 0
        asks_driver = not self._is_routine(wall_seconds)
        if asks_driver:
            self._asked_at = time.monotonic()
            self._update_holding()
        if not self.holding:
            return GpuUse(peak_vram_bytes=self._peak_bytes or None)
        peak_bytes, context_bytes = self._peak_bytes, self.holding.context_bytes
        if _torch_cuda():
            # The allocator misses no peak, and still answers where NVML cannot see our pid.
            reserved = _allocator("max_memory_reserved")
            peak_bytes = max(peak_bytes, reserved + (context_bytes or 0))
            # A cache that a larger client left behind says nothing of this one.
            peak_bytes -= max(0, min(held_before, reserved) - _allocator("max_memory_allocated"))
        samples = (card.load_of(self._pid, self._started_us) for card in self._cards if asks_driver)
        loads = [load for load in samples if load is not None]
        seconds, load = (sum(loads) * wall_seconds, sum(loads)) if loads else (None, None)
        return GpuUse(seconds, load, peak_bytes or None, context_bytes or None)

    def free_cache(self) -> None:
        """Give back the VRAM that PyTorch keeps for later."""
        if cuda := _torch_cuda():
            gc.collect()  # a traceback or a model in a cycle still holds its tensors
            with suppress(RuntimeError):  # the context is broken, and the next call will tell
                cuda.empty_cache()
        self._update_holding()

    def _is_routine(self, wall_seconds: float) -> bool:
        """Whether a call was short, and has left PyTorch's VRAM as it was at a recent query."""
        is_fresh = time.monotonic() - self._asked_at < _SHORT_CALLS_ASK_SECONDS
        if not (is_fresh and wall_seconds < _SHORT_CALL_SECONDS and self.holding and _torch_cuda()):
            return False
        reserved = _allocator("memory_reserved")
        return self.holding[:2] == (reserved, reserved - _allocator("memory_allocated"))

    def _update_holding(self) -> None:
        seen = self._sample()
        if _torch_cuda():
            reserved = _allocator("memory_reserved")
            cache = reserved - _allocator("memory_allocated")
            self.holding = VramHolding(reserved, cache, max(0, seen - reserved) if seen else None)
        else:
            self.holding = VramHolding(seen, 0, 0) if seen else None

    def _watch(self) -> None:
        while not self._stopped.wait(self._pause_seconds):
            began = time.thread_time()
            self._sample()
            self._pause_seconds = max(_INTERVAL_SECONDS, (time.thread_time() - began) / _DUTY)

    def _sample(self) -> int:
        used = sum(card.process_bytes().get(self._pid, 0) for card in self._cards)
        self._peak_bytes = max(self._peak_bytes, used)
        return used


def allocator_figures(cards: Sequence[Card]) -> dict[str, tuple[int, int]]:
    """What PyTorch holds in this process, now and at its peak, by the UUID of each GPU."""
    if not (cuda := _torch_cuda()):
        return {}
    return {
        card.uuid: (cuda.memory_reserved(index), cuda.max_memory_reserved(index))
        for index, card in zip(range(cuda.device_count()), cards, strict=False)
    }


def _torch_cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and cuda.is_initialized() else None


def _allocator(figure: str) -> int:
    cuda = _torch_cuda()
    return sum(getattr(cuda, figure)(index) for index in range(cuda.device_count()))
