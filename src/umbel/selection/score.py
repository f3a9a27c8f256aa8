"""The types of a score function, with which a user steers client selection."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """A client that could train in this round."""

    client: int
    """The client's partition id."""
    name: str
    round: int
    predicted_seconds: float
    """How long its training is expected to take, including the round trip."""
    traits: Mapping[str, object]
    """The `traits` of its device in the fleet file."""
    metrics: Mapping[str, object]
    """The metrics of its last usable reply to training. Empty before the first."""


Score = Callable[[Candidate], float]
"""Returns a factor for the client's chance to be chosen: 1 changes nothing, 0 leaves it out."""
