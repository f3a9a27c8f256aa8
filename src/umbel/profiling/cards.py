"""The NVIDIA GPUs that this process may use, as NVML shows them."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pynvml


class Reading(NamedTuple):
    """One GPU at one moment."""

    used_bytes: int
    """By everyone."""
    process_bytes: dict[int, int]
    """By pid. In many containers these are the host's pids, or there are none."""
    load: float | None


@dataclass(frozen=True, slots=True)
class Card:
    """A GPU, or a MIG instance of one."""

    uuid: str
    kind: str
    total_bytes: int
    handle: Any

    def read(self) -> Reading:
        """Ask the driver. A GPU that has stopped answering counts as full."""
        used_bytes, load = self.total_bytes, None
        with suppress(pynvml.NVMLError):
            used_bytes = pynvml.nvmlDeviceGetMemoryInfo(self.handle).used
            load = pynvml.nvmlDeviceGetUtilizationRates(self.handle).gpu / 100  # none under MIG
        return Reading(used_bytes, self.process_bytes(), load)

    def process_bytes(self) -> dict[int, int]:
        """The VRAM of each process for which the driver gives a figure."""
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)
        except pynvml.NVMLError:
            return {}
        return {p.pid: p.usedGpuMemory for p in processes if p.usedGpuMemory}

    def load_of(self, pid: int, since_us: int) -> float | None:
        """The mean of the driver's samples of a process, if it took any."""
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self.handle, since_us)
        except pynvml.NVMLError:  # NOT_FOUND if nothing ran since then, NOT_SUPPORTED under MIG
            return None
        percents: list[int] = [sample.smUtil for sample in samples if sample.pid == pid]
        return sum(percents) / len(percents) / 100 if percents else None


def visible_cards() -> list[Card]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` allows, in its order. Numbers are `nvidia-smi`'s."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return []
    cards = [_card(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [card for card in cards if card]
    chosen: list[Card] = []
    for name in names.split(","):
        if not (card := _named(name.strip(), cards)):
            break  # CUDA ignores all that follows an entry that names no GPU
        if card.uuid in (other.uuid for other in chosen):
            return []  # and the whole list, if one comes twice
        chosen.append(card)
    return chosen


def _named(name: str, cards: list[Card | None]) -> Card | None:
    if name.isascii() and name.isdigit():
        return cards[int(name)] if int(name) < len(cards) else None
    if name.startswith("MIG-"):
        return _card(pynvml.nvmlDeviceGetHandleByUUID, name)
    matches = [card for card in cards if card and card.uuid.startswith(name)]
    return matches[0] if name.startswith("GPU-") and len(matches) == 1 else None


def _card(find: Any, key: int | str) -> Card | None:
    try:
        handle = find(key)
        return Card(
            pynvml.nvmlDeviceGetUUID(handle),
            pynvml.nvmlDeviceGetName(handle),
            pynvml.nvmlDeviceGetMemoryInfo(handle).total,
            handle,
        )
    except pynvml.NVMLError:  # this user may not open it, or it has no memory of its own
        return None
