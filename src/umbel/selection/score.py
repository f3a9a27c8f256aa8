"""What a user's own score is told of a client."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """A client that could train in this round."""

    client: int
    """Its partition id."""
    name: str
    round: int
    predicted_seconds: float
    """How long its training would take, with the link."""
    traits: Mapping[str, object]
    """The `traits` of its device in the fleet file."""
    metrics: Mapping[str, object]
    """The metrics of its last usable reply to training. Empty before the first."""


Score = Callable[[Candidate], float]
"""Gives a factor for the client's chance: 1 changes nothing, and 0 leaves it out."""
