"""Measures the values sent and the accuracy of each method of changing a network."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from umbel.splitting.arrays import Ints
from umbel.splitting.models.examples import ExampleSet
from umbel.splitting.models.network import DenseNetwork, check_sizes
from umbel.splitting.plan.plan import NetworkPlan, SplitNode
from umbel.splitting.plan.summary import summarise
from umbel.splitting.search.lower_bound import with_lower_bound
from umbel.splitting.semantic.distillation import distil
from umbel.splitting.semantic.linear import collapse, low_rank
from umbel.splitting.semantic.pruning import place_to_send_least, prune
from umbel.splitting.semantic.results import SemanticPoint
from umbel.splitting.semantic.sensor_split import SensorSplit

METHODS = ("prune", "collapse", "low-rank", "distil")


@dataclass(frozen=True, kw_only=True, eq=False)
class SemanticStudy:
    """A network, its sensors, the examples to fit and to evaluate on, and the settings to try."""

    network: DenseNetwork
    sensors: Ints
    names: Sequence[str]
    fitted: ExampleSet
    held_out: ExampleSet
    values: Sequence[int]
    sparsities: Sequence[float]
    width: int
    steps: int
    seed: int

    def whole(self) -> SemanticPoint:
        """Evaluate the unchanged network, to which the sensors send all their inputs."""
        return self._evaluate("whole", SensorSplit.of(self.network, self.sensors))

    def points(self, method: str) -> Iterator[SemanticPoint]:
        """Evaluate one of the METHODS at each of its settings."""
        return (self._evaluate(method, split) for split in self._splits(method))

    def _splits(self, method: str) -> Iterator[SensorSplit]:
        network, sensors = self.network, self.sensors
        if method == "collapse":
            yield place_to_send_least(collapse(network), sensors)
        elif method == "prune":
            yield from (
                place_to_send_least(prune(network, share), sensors) for share in self.sparsities
            )
        elif method == "low-rank":
            yield from (low_rank(network, sensors, self.fitted.inputs, n) for n in self.values)
        else:
            hidden = self.width * min(len(self.names), max(self.values))
            check_sizes([len(sensors), hidden, max(self.values), 2 * self.width, network.sizes[-1]])
            settings = {"width": self.width, "steps": self.steps, "seed": self.seed}
            yield from (distil(network, sensors, self.fitted, n, **settings) for n in self.values)

    def _evaluate(self, method: str, split: SensorSplit) -> SemanticPoint:
        bare = NetworkPlan(
            network=split.network,
            placement=split.placement,
            nodes=tuple(SplitNode(name=name) for name in (*self.names, "merger")),
            layout=method,
        )
        plan = summarise(with_lower_bound(bare))
        outputs, wanted = split.network(self.held_out.inputs), self.network(self.held_out.inputs)
        return SemanticPoint(
            method=method,
            values_sent=sum(node.tx for node in plan.nodes[:-1]),
            weights=sum(node.weights for node in plan.nodes),
            accuracy=self.held_out.accuracy(outputs),
            deviation=float(np.sqrt(np.mean(np.square(outputs - wanted)))),
            plan=plan,
        )
