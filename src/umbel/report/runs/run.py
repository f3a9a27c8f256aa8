"""A run as a report sees it, whether it was simulated or ran on a cluster."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from umbel.cluster.results import NodeStatus
from umbel.flower.app.project import Value
from umbel.report.runs.readers.calls import NO_CALLS, CallTable
from umbel.report.runs.readers.events import FailureLine, LatencyLine, NoticeLine, RoundLine
from umbel.report.runs.results import RunState
from umbel.runs.metrics import Metric

SIMULATED, WALL = "Simulated time", "Wall time"


@dataclass(frozen=True, slots=True, kw_only=True)
class AggregatorMove:
    """A move of the aggregator's role. `round` is the first round of the new aggregator."""

    round: int
    source: str
    target: str
    reason: str = ""


class SweepPlace(NamedTuple):
    """The sweep that a run belongs to, and the run's values for what that varies."""

    folder: Path
    values: Mapping[str, Value | None]


@dataclass(frozen=True, kw_only=True)
class RunData:
    """Everything that a run's folder holds so far."""

    label: str
    folder: Path
    app: str
    began: str
    state: RunState
    error: str | None
    settings: Mapping[str, str]
    clients: int
    given_name: Callable[[int], str | None]
    """Returns a client's name in the fleet or the cluster, or None if it has none."""
    rounds: Sequence[RoundLine]
    clock: str
    """The kind of time that the report uses for this run: SIMULATED or WALL."""
    elapsed_seconds: Sequence[float]
    """The time on that clock at the end of each round."""
    failures: Sequence[FailureLine]
    notices: Sequence[NoticeLine]
    latencies: Sequence[LatencyLine]
    moves: Sequence[AggregatorMove]
    remarks: Sequence[str]
    """Warnings about what is missing from the report."""
    calls: CallTable = NO_CALLS
    nodes: Sequence[NodeStatus] = ()
    """The nodes of a cluster, which keeps a profile of each node but none of each call."""
    seed: int | None = None
    code: str = ""
    """Is the same for runs of the same source files. Empty if they are not known."""
    weights_sha256: str | None = None
    sweep: SweepPlace | None = None

    def name(self, client: int) -> str:
        """Return a client's name for display."""
        return self.given_name(client) or f"client {client}"

    @property
    def initial(self) -> Mapping[str, Mapping[str, Any]]:
        """The metrics of round 0, by their source."""
        metrics = self.rounds[0].initial_metrics if self.rounds else None
        return {"server": metrics} if metrics else {}

    @cached_property
    def metrics(self) -> dict[Metric, dict[int, Any]]:
        """Each metric's values, by the index of their round."""
        values: dict[Metric, dict[int, Any]] = {}
        for index, line in enumerate(self.rounds):
            for source, metrics in line.metrics.items():
                for name, value in metrics.items():
                    values.setdefault((source, name), {})[index] = value
        return values

    @cached_property
    def curves(self) -> dict[Metric, dict[int, float | None]]:
        """The metrics that can be drawn. None is a value that is not a finite number."""
        curves = {
            metric: {index: _number(value) for index, value in values.items()}
            for metric, values in self.metrics.items()
        }
        return {m: c for m, c in curves.items() if any(v is not None for v in c.values())}

    @cached_property
    def failed_calls(self) -> list[FailureLine]:
        """The failures that were not retried."""
        return [failure for failure in self.failures if not failure.retried]


def _number(value: object) -> float | None:
    if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
        return float(value)
    return None
