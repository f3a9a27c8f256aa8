"""The faults of the chaos benchmark, and a cluster that can suffer them all."""

import os
import random
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.cluster.lab import Lab
from umbel.cluster.demo.proxy import LinkDelay
from umbel.units import MB

VOTERS, CLIENTS = "abc", "de"
MODEL_BYTES = 200_000  # of float64. It travels in 7 chunks, and a checkpoint of FedAdam in 25.
PATIENCE_SECONDS = 240.0
WAITS_FOR_ROOM = "until the disk has room"

_VOTER_DISK, _CLIENT_DISK = "400M", "40M"  # etcd sets aside 64 MB for each file of its log


def find_libfaketime() -> Path | None:
    """The library that shows a process another time of day, if it is installed."""
    return next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)


class ChaosLab(Lab):
    """Each node has a disk and a wall clock of its own. It needs a private mount namespace."""

    poll_seconds = 0.1
    packet_bytes = 8000

    def __init__(self, directory: Path, arguments: Sequence[object], chance: random.Random) -> None:
        super().__init__(directory, arguments, VOTERS, CLIENTS, shaped=True)
        self.chance = chance
        _mount_tmpfs(Path("/dev/shm"), "64M")  # a killed process leaves libfaketime's files there
        for name in self.names:
            folder = directory / name
            written = folder.rename(folder.with_suffix(".new"))
            folder.mkdir()
            _mount_tmpfs(folder, _VOTER_DISK if name in VOTERS else _CLIENT_DISK)
            shutil.copytree(written, folder, dirs_exist_ok=True)
            shutil.rmtree(written)
            self.set_clock(name, 0)

    def set_clock(self, name: str, offset_seconds: int) -> None:
        """Set a node's wall clock off from the machine's. Its processes notice within a second."""
        (partial := self.directory / "clock.partial").write_text(f"{offset_seconds:+}\n")
        partial.replace(self.directory / f"{name}.clock")

    def keep_folders(self) -> None:
        """Copy the nodes' folders off their disks, which vanish with this process."""
        for name in self.names:
            large = shutil.ignore_patterns("filler", "*.tmp")
            shutil.copytree(self.directory / name, self.directory / f"{name}.kept", ignore=large)

    def _prefix(self, name: str) -> list[str]:
        paths = str(Path(__file__).with_name("faketime")), os.environ.get("PYTHONPATH", "")
        variables = {
            "LD_PRELOAD": find_libfaketime(),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "FAKETIME_TIMESTAMP_FILE": self.directory / f"{name}.clock",
            "FAKETIME_CACHE_DURATION": 1,
            "FAKETIME_DONT_FAKE_MONOTONIC": 1,
            "FAKETIME_FORCE_MONOTONIC_FIX": 0,
            "NO_FAKE_STAT": 1,
        }
        return [*super()._prefix(name), "env", *(f"{k}={v}" for k, v in variables.items())]


def _mount_tmpfs(folder: Path, size: str) -> None:
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)


@contextmanager
def _kill(lab: ChaosLab, name: str) -> Iterator[None]:
    lab.kill(name)
    yield
    lab.start_nodes(name)


@contextmanager
def _kill_all(lab: ChaosLab, late: str) -> Iterator[None]:
    for name in lab.names:
        lab.kill(name)
    lab.start_nodes(*(name for name in lab.names if name != late))
    yield
    lab.start_nodes(late)


@contextmanager
def _freeze(lab: ChaosLab, name: str) -> Iterator[None]:
    lab.signal(name, signal.SIGSTOP)
    yield
    lab.signal(name, signal.SIGCONT)


@contextmanager
def _cut_off(lab: ChaosLab, name: str) -> Iterator[None]:
    lab.shape_links(LinkDelay(loss=1), name)
    yield
    lab.shape_links(LinkDelay())


def _cut_transfers(lab: ChaosLab, name: str) -> AbstractContextManager[None]:
    assert lab.namespaces
    return lab.namespaces.reset_transfers(name, int(lab.chance.uniform(0.1, 0.9) * MODEL_BYTES))


@contextmanager
def _jump_clock(lab: ChaosLab, name: str) -> Iterator[None]:
    """Forwards or back, by 10 seconds to 3 years, and in the end by as much the other way."""
    lab.set_clock(name, lab.chance.choice((-1, 1)) * int(10 ** lab.chance.uniform(1, 8)))
    yield
    lab.set_clock(name, 0)


@contextmanager
def _fill_disk(lab: ChaosLab, name: str) -> Iterator[None]:
    """Half of the time, room for up to ten models is left, so that a later write fails."""
    filler = lab.directory / name / "filler"
    left_bytes = max(0, lab.chance.randrange(-10 * MODEL_BYTES, 10 * MODEL_BYTES))
    with filler.open("wb", 0) as file:
        while (missing := shutil.disk_usage(filler).free - left_bytes) > 0:
            with suppress(OSError):  # the node has just taken some of the space
                size_bytes = os.fstat(file.fileno()).st_size
                os.posix_fallocate(file.fileno(), size_bytes, min(missing, 16 * MB))
    yield
    filler.unlink()


@contextmanager
def _restart_on_full_disk(lab: ChaosLab, name: str) -> Iterator[None]:
    lab.kill(name)
    with _fill_disk(lab, name):
        known = len(lab.output_of(name))
        lab.start_nodes(name)
        has_started = re.compile(f"{WAITS_FOR_ROOM}|Running|error:").search
        lab.wait_until(lambda: has_started(lab.output_of(name), known), PATIENCE_SECONDS)
        yield


@contextmanager
def _kill_etcd(lab: ChaosLab, name: str) -> Iterator[None]:
    for process in lab.family(name):
        with suppress(psutil.Error):
            if process.name() == "etcd":
                process.kill()
    yield


@contextmanager
def _damage(lab: ChaosLab, name: str) -> Iterator[None]:
    with _kill(lab, name):
        for blob in (lab.directory / name).glob("runs/*/checkpoints/*.blob"):
            os.truncate(blob, blob.stat().st_size // 2)
        yield


class FaultKind(NamedTuple):
    """A fault, which lasts as long as the context that `inject` gives."""

    inject: Callable[[ChaosLab, str], AbstractContextManager[None]]
    weight: int
    """For the random choice."""
    victims: str = VOTERS + CLIENTS
    may_overlap: bool = True
    """Whether the next fault may come before the cluster has recovered."""


FAULTS = {
    "`kill -9` a node": FaultKind(_kill, 8),
    "Freeze a node": FaultKind(_freeze, 4),
    "Cut a node off": FaultKind(_cut_off, 4),
    "Cut a node's transfers": FaultKind(_cut_transfers, 4),
    "Make a node's clock jump": FaultKind(_jump_clock, 3),
    "Fill a node's disk": FaultKind(_fill_disk, 4),
    "Kill a node, and start it on a full disk": FaultKind(_restart_on_full_disk, 1),
    "Kill a voter's etcd": FaultKind(_kill_etcd, 1, VOTERS),
    # Two voters with damaged copies at once would be beyond what replication promises.
    "Kill a voter, and damage its checkpoints": FaultKind(_damage, 2, VOTERS, may_overlap=False),
    "Kill all, and start one late": FaultKind(_kill_all, 1),
}
