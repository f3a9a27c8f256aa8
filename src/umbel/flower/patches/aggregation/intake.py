"""What Flower's aggregation asks of screening, and what it is answered."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from flwr.app import RecordDict

from umbel.errors import RunError
from umbel.flower.calls import Fault
from umbel.flower.codec.updates import Examiner, Update

NO_EXAMPLES = "no client that replied had any examples"

_T = TypeVar("_T")
SentMetrics = Sequence[tuple[int | None, Mapping[str, Any]]]
"""Each reply's sender, if that is known, and its metrics."""


class NothingToAverageError(RunError):
    """One of Flower's averaging functions has no reply left. The round then keeps its model."""


class Intake(NamedTuple):
    """What a part of Flower is about to do with replies."""

    is_training: bool
    weight_key: str
    averages: bool = True
    """If not, it only checks that their records and arrays are named alike."""
    compares_arrays: bool = False
    """Whether it combines their arrays element by element."""
    loss_key: str | None = None
    """A second metric by which it weighs them."""
    withstands_outliers: bool = False
    """Whether a huge update does it no harm, as when it clips each one."""
    keeps_empty: bool = False
    """Whether it needs its number of replies, and does not weigh them by their examples."""
    is_legacy: bool = False


class Verdict(NamedTuple):
    """The replies that it must not get, by their index."""

    faults: Mapping[int, Fault]
    empty: frozenset[int] = frozenset()
    """Those without examples. They are left out, and are no failures."""
    is_all_empty: bool = False
    """Whether no reply had examples. All are then among the `faults`, as a wrapper needs that."""
    first: int | None = None
    """The reply to begin with, if not the first. The sum takes on its precision."""

    def survivors(self, items: Sequence[_T]) -> list[_T]:
        """The other items, in the order in which they are to be summed."""
        kept = [i for i in range(len(items)) if i not in self.faults and i not in self.empty]
        return [items[index] for index in sorted(kept, key=lambda index: index != self.first)]


class Gate(Protocol):
    """Decides which replies Flower's code gets, and tells the user of the others."""

    @property
    def examiner(self) -> Examiner:
        """What reads the replies' arrays."""

    def admit(self, updates: Mapping[int, Update], intake: Intake) -> Verdict:
        """Screen replies."""

    def sender_of(self, content: RecordDict) -> int | None:
        """The client that sent this very object, or None if the app has made it."""

    def trace(self, updates: Sequence[Update]) -> dict[int, Update]:
        """Those whose arrays a client has sent, by their index, each with that client."""

    def aggregated(self, failure: str | None) -> None:
        """Hear that Flower has made a model from the round's training, or else why it has not."""

    def name_sender(self, content: RecordDict, problem: str) -> None:
        """Tell the user of a reply that has been mended."""

    def scaled_noise(self, replies: int, expected: int) -> None:
        """Hear that a wrapper for privacy has had to scale its noise for fewer replies."""

    def mean_despite_faults(self, replies: SentMetrics, weight_key: str) -> dict[str, Any] | None:
        """The weighted mean of the metrics, or None if Flower's own function will do."""

    def combine_metrics(self, replies: SentMetrics, combine: Callable[[list[int]], _T]) -> _T:
        """Call the app's function for metrics, with the indices of the replies that it gets."""
