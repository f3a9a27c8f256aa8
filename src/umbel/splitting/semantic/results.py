"""The public results of `semantic_split`."""

from dataclasses import dataclass, field

from umbel.splitting.plan.results import NOT_IN_JSON, SplitPlan


@dataclass(frozen=True, slots=True, kw_only=True)
class SemanticPoint:
    """One changed network, evaluated on the held-out examples."""

    method: str
    values_sent: int
    """The values that all sensors together send for one inference."""
    weights: int
    accuracy: float | None
    """None unless the examples have classes."""
    deviation: float
    """The root mean square of its outputs' difference from the whole network's."""
    plan: SplitPlan = field(repr=False, metadata=NOT_IN_JSON)
    """Its plan, whose nodes are the sensors and then the node that merges their values."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SemanticSplit:
    """The values sent and the accuracy, for the whole network and for each changed one."""

    whole: SemanticPoint
    """The network as it is, on one node, to which the sensors send their inputs."""
    points: tuple[SemanticPoint, ...]
    held_out: int
    remarks: tuple[str, ...]
