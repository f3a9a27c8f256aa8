"""The interface of a pool of workers, which the local and the Ray backend both have."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from umbel.flower.calls import Call, Fault, PackedReply
from umbel.flower.codec.partial_sum import PartialSum
from umbel.profiling.profile import Profile
from umbel.simulation.pool.capacity import Capacity
from umbel.simulation.pool.limits import Limits


class AttemptPlace(NamedTuple):
    """Where an attempt ran."""

    worker: int
    gpu: int | None = None
    gpu_kind: str = ""
    group: int = 1
    """How many clients were trained together."""
    machine: str | None = None

    def description(self) -> dict[str, object]:
        """Its keys in a line of `profiles.jsonl`, without those that have their default."""
        group = self.group if self.group > 1 else None
        keys = {"worker": self.worker, "machine": self.machine, "gpu": self.gpu, "group": group}
        return {key: value for key, value in keys.items() if value is not None}


class AttemptResult(NamedTuple):
    """How one attempt at a call ended."""

    call: Call
    outcome: PackedReply | Fault
    retried: bool
    """Whether the call gets another attempt."""
    place: AttemptPlace
    started: float
    profile: Profile | None
    is_provisional: bool = False
    """Whether the reply's arrays are only on their machine so far. If that is lost before the
    listener hears `confirmed`, the call runs and ends again."""


class MachineStatus(NamedTuple):
    """What a machine on Ray reports of itself, to get more calls."""

    free: Capacity
    whole: Capacity
    slots: int
    """How many more workers may be busy."""
    workers: int
    returned: list[Call]
    """The calls that it gives back, since they have waited there too long."""
    group_sizes: dict[str, int]


class PoolListener(Protocol):
    """Is told what happens in a pool. Its methods are called on the pool's thread."""

    def ended(self, result: AttemptResult) -> None:
        """An attempt has ended."""

    def confirmed(self, calls: Sequence[Call]) -> None:
        """The provisional results of these calls stand."""

    def noticed(self, text: str, *, is_warning: bool = True) -> None:
        """The pool has a notice for the user."""

    def aborted(self, error: BaseException) -> None:
        """The pool has stopped, and no more calls will end."""


class Pool(Protocol):
    """Runs calls, and keeps each client's state between its calls."""

    @property
    def workers(self) -> int:
        """How many workers there are now."""

    @property
    def peak_workers(self) -> int:
        """The most workers that there have been at once."""

    def wait_for_machines(self) -> list[Limits]:
        """Wait until the machines are ready, and return the limits on each."""

    def submit(self, calls: Sequence[Call]) -> None:
        """Queue calls that were sent together. Safe from any thread."""

    def take_sum(self, number: int) -> PartialSum:
        """Wait for what the workers have added up for a fold, whose calls have all ended."""

    def close(self) -> None:
        """Stop what still runs, and end all processes."""
