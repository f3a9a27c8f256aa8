"""The interface between the guards of Flower's aggregation and the screening of replies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from flwr.app import RecordDict

from umbel.errors import RunError
from umbel.flower.calls import Fault
from umbel.flower.codec.updates import Update, UpdateReader

NO_EXAMPLES = "no client that replied had any examples"

_T = TypeVar("_T")
ClientMetrics = Sequence[tuple[int | None, Mapping[str, Any]]]
"""For each reply: the client that sent it, or None if that is unknown, and its metrics."""


class NothingToAverageError(RunError):
    """No reply is left for one of Flower's averaging functions. The round keeps the old model."""


class AggregationSpec(NamedTuple):
    """What a part of Flower is about to do with replies, which decides the checks they need."""

    is_training: bool
    weight_key: str
    """The metric by which it weights the replies."""
    averages: bool = True
    """False if it only checks that the replies' records and arrays have the same names."""
    compares_arrays: bool = False
    """Whether it combines the arrays element by element, so that their shapes must agree."""
    loss_key: str | None = None
    """A second metric by which it weights the replies, as QFedAvg does."""
    withstands_outliers: bool = False
    """Whether a huge update does it no harm, as when it clips each update."""
    keeps_empty: bool = False
    """Whether it wants replies without examples too, as it counts replies and weights none."""
    is_legacy: bool = False


class ScreeningResult(NamedTuple):
    """Which replies a part of Flower must not get. Replies are identified by their index."""

    faults: Mapping[int, Fault]
    """The replies that are dropped as failures, and why."""
    empty: frozenset[int] = frozenset()
    """The replies without examples. They are left out, but do not count as failures."""
    is_all_empty: bool = False
    """Whether no reply had examples. All are then in `faults`, which a DP wrapper needs to see."""
    first: int | None = None
    """The reply to move to the front, if any. The sum takes on the first reply's precision."""

    def accepted(self, items: Sequence[_T]) -> list[_T]:
        """Return the items that have passed, in the order in which they are to be summed."""
        kept = [i for i in range(len(items)) if i not in self.faults and i not in self.empty]
        return [items[index] for index in sorted(kept, key=lambda index: index != self.first)]


class AggregationScreen(Protocol):
    """Decides which replies Flower's code gets, and tells the user of the others."""

    @property
    def reader(self) -> UpdateReader:
        """The reader that turns the current replies into updates."""

    def admit(self, updates: Mapping[int, Update], spec: AggregationSpec) -> ScreeningResult:
        """Check the replies that a part of Flower is about to use."""

    def sender_of(self, content: RecordDict) -> int | None:
        """Return the client that sent this very object, or None if the app has made it."""

    def identify_senders(self, updates: Sequence[Update]) -> dict[int, Update]:
        """Return, by index, the updates that match a client's reply, with that client filled in."""

    def aggregated(self, failure: str | None) -> None:
        """Record why the round's training gave no model, or with None, that it gave one."""

    def warn_of_repair(self, content: RecordDict, problem: str) -> None:
        """Warn the user of a problem that has been repaired in this reply."""

    def warn_of_scaled_noise(self, replies: int, expected: int) -> None:
        """Warn the user that a DP wrapper has had to scale its noise for fewer replies."""

    def robust_metrics_mean(self, replies: ClientMetrics, weight_key: str) -> dict[str, Any] | None:
        """Average the usable metrics, or return None if Flower's function can average all."""

    def combine_metrics(self, replies: ClientMetrics, combine: Callable[[list[int]], _T]) -> _T:
        """Call the app's function for metrics. `combine` takes the indices of the replies."""
