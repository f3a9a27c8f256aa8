"""What runs inside a worker: take a call, run and profile it, report."""

import faulthandler
import gc
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from umbel.flower.client import Answer, Call, Client, Fault, NodeState
from umbel.flower.loading import configure_logging
from umbel.flower.project import Project
from umbel.profiling.monitor import Monitor, cpu_seconds
from umbel.profiling.profile import Profile
from umbel.workers.channel import Channel, ClosedError
from umbel.workers.processes import flush_output, keep_from_children


@dataclass(frozen=True, slots=True)
class Setup:
    """What every worker of a run is told."""

    project: Project
    clients: int
    seed: int
    profiling: bool
    verbose: bool
    preload: tuple[str, ...] = ()


class Order(NamedTuple):
    """A call for a worker. With `same_blobs`, its arrays are left out: they are the last call's."""

    call: Call
    node: NodeState | None
    same_blobs: bool


class Report(NamedTuple):
    """A worker's word when it is ready, and after each call."""

    resting_bytes: int
    cpu_seconds: float
    outcome: Answer | Fault | None = None
    profile: Profile | None = None


def serve(setup: Setup, connection: socket.socket) -> None:
    """Run calls until the server goes away."""
    keep_from_children(connection.fileno())
    faulthandler.enable(2)  # a segmentation fault then says where it was
    configure_logging(verbose=setup.verbose)
    channel = Channel(connection)
    client = Client(setup.project, setup.clients, setup.seed)
    gc.freeze()
    monitor = Monitor(enabled=setup.profiling)
    blobs: tuple[bytes, ...] = ()
    with suppress(ClosedError):
        channel.send(Report(monitor.resting_bytes, cpu_seconds()))
        while True:
            call, node, same_blobs = channel.receive()
            if same_blobs:
                call = call._replace(content=call.content._replace(blobs=blobs))
            blobs = call.content.blobs
            monitor.start()
            outcome = client.answer(call, node)
            profile = monitor.stop()
            del node
            flush_output()
            grown_bytes = monitor.rest(leaving_bytes=_own_bytes(outcome, blobs))
            if profile and grown_bytes > 0:
                profile = profile._replace(kept_ram_bytes=min(grown_bytes, profile.peak_ram_bytes))
            channel.send(Report(monitor.resting_bytes, cpu_seconds(), outcome, profile))
            del outcome
            monitor.tidy()


def _own_bytes(outcome: Answer | Fault, received: tuple[bytes, ...]) -> int:
    """The size of the arrays that go out with a reply, and are freed once it is sent."""
    if isinstance(outcome, Fault):
        return 0
    staying = set(map(id, received))
    return sum({id(blob): len(blob) for blob in outcome.blobs if id(blob) not in staying}.values())
