"""The NVIDIA GPUs that this process may use, as NVML shows them."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

_MAX_READINGS = 4


class GpuReading(NamedTuple):
    """One GPU at one moment."""

    used_bytes: int
    """The VRAM of all processes, without what the driver reserves for itself."""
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
    reserved_bytes: int = 0
    """The part of the total that the driver keeps for itself."""
    is_exclusive: bool = False
    """Whether only one process at a time can use it."""

    def read(self) -> GpuReading:
        """Ask the driver. A GPU that has stopped answering counts as full.

        NVML gives the total and each process's share in separate calls. They disagree if a process
        allocates in between, so the reading is repeated, a few times at most, while shares change.
        """
        before = self.process_bytes()
        for _ in range(_MAX_READINGS):
            reading = self._read_once()
            if reading.process_bytes == before:
                break
            before = reading.process_bytes
        return reading

    def _read_once(self) -> GpuReading:
        used_bytes, load = self.total_bytes, None
        with suppress(pynvml.NVMLError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(self.handle)
            used_bytes = max(0, memory.used - self.reserved_bytes)
            load = pynvml.nvmlDeviceGetUtilizationRates(self.handle).gpu / 100  # none under MIG
        return GpuReading(used_bytes, self.process_bytes(), load)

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


def visible_cards(warn: Callable[[str], object] = lambda _: None) -> list[Card]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` allows. `warn` is told of unusable ones."""
    return cards_named(os.environ.get("CUDA_VISIBLE_DEVICES"), warn)


def cards_named(names: str | None, warn: Callable[[str], object] = lambda _: None) -> list[Card]:
    """The GPUs in a value of `CUDA_VISIBLE_DEVICES`, in its order. Numbers are `nvidia-smi`'s."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return []
    gpus = [_examine(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
    chosen = gpus if names is None else _choose(names, gpus)
    for gpu in chosen:
        if gpu.problem:
            warn(f"GPU {gpu.name} {gpu.problem}, so Umbel packs no clients on it")
    # Of a GPU that is named and is split by MIG, CUDA takes the first instance.
    return [card for gpu in chosen for card in (gpu.cards if names is None else gpu.cards[:1])]


class _Gpu(NamedTuple):
    name: str
    uuid: str
    cards: list[Card]
    """The GPU itself, or its MIG instances."""
    problem: str | None = None


def _choose(names: str, gpus: list[_Gpu]) -> list[_Gpu]:
    chosen: list[_Gpu] = []
    for name in names.split(","):
        if not (gpu := _named(name.strip(), gpus)):
            break  # CUDA ignores all that follows an entry that names no GPU
        if gpu.uuid in (other.uuid for other in chosen):
            return []  # and the whole list, if one comes twice
        chosen.append(gpu)
    return chosen


def _named(name: str, gpus: list[_Gpu]) -> _Gpu | None:
    if name.isascii() and name.isdigit():
        return gpus[int(name)] if int(name) < len(gpus) else None
    if name.startswith("MIG-"):
        return _examine(pynvml.nvmlDeviceGetHandleByUUID, name)
    matches = [gpu for gpu in gpus if gpu.uuid.startswith(name)]
    return matches[0] if name.startswith("GPU-") and len(matches) == 1 else None


def _examine(find: Any, key: int | str) -> _Gpu:
    name = uuid = str(key)
    try:
        handle = find(key)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        if _compute_mode(handle) == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            return _Gpu(name, uuid, [], "is in the compute mode Prohibited")
        cards = [_card(part) for part in _parts(handle)]
    except pynvml.NVMLError as error:  # this user may not open it, or it has no memory of its own
        return _Gpu(name, uuid, [], f"cannot be read through NVML ({error})")
    return _Gpu(name, uuid, cards, None if cards else "has no MIG instance that this user may use")


def _parts(handle: Any) -> list[Any]:
    """A GPU's MIG instances, or else the GPU. Under MIG, only root may read the whole."""
    try:
        if pynvml.nvmlDeviceGetMigMode(handle)[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return [handle]
    except pynvml.NVMLError:  # it has no MIG, or is an instance itself
        return [handle]
    instances = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError):  # the slot is empty, or another container's
            instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))
    return instances


def _card(handle: Any) -> Card:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    is_exclusive = _compute_mode(handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    # Under MPS, the one process is NVIDIA's server, through which any number can work.
    has_mps = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()
    return Card(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        kind=pynvml.nvmlDeviceGetName(handle),
        total_bytes=memory.total,
        handle=handle,
        reserved_bytes=_reserved_bytes(handle),
        is_exclusive=is_exclusive and not has_mps,
    )


def _reserved_bytes(handle: Any) -> int:
    """The VRAM that the driver reserves. Only version 2 of NVML's call tells it from used."""
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2).reserved)
    except pynvml.NVMLError:  # the driver is older than version 2
        return 0


def _compute_mode(handle: Any) -> int | None:
    try:
        return int(pynvml.nvmlDeviceGetComputeMode(handle))
    except pynvml.NVMLError:
        return None
