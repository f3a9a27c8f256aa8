"""Leaves the arrays of a reply on the machine that has added them to its sum.

The server gets only their summaries, and fetches an array if it has to read it, as it does to take
a late reply out of the sum again.
"""

from collections.abc import Sequence

import ray
from ray.exceptions import RayError

from umbel.errors import RunError
from umbel.flower.codec.spill import Extent, StoredArray
from umbel.simulation.pool.ray.machines import Machine


class _RemoteLease:
    """Reserves one reply on its machine, and has it freed when garbage collected."""

    def __init__(self, machine: Machine, number: int) -> None:
        self._machine = machine
        self._number = number

    def read(self, offset: int, size: int) -> bytes:
        try:
            data: bytes = ray.get(self._machine.actor.read.remote(self._number, offset))
        except RayError:
            raise RunError(
                f"{self._machine.name} was lost with a reply that the server had yet to read; "
                "resume the run"
            ) from None
        return data

    def __del__(self) -> None:
        self._machine.unused_replies.append(self._number)


def extents_on(
    machine: Machine, number: int, blobs: Sequence[bytes | StoredArray]
) -> tuple[bytes | Extent, ...]:
    """Return the arrays of the reply to a call, which an agent has kept."""
    lease = _RemoteLease(machine, number)
    return tuple(Extent(lease, b) if isinstance(b, StoredArray) else b for b in blobs)
