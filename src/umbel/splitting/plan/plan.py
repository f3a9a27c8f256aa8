"""A network together with its placement on named nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from umbel.errors import InputError
from umbel.splitting.models.graph_network import AnyNetwork, GraphNetwork
from umbel.splitting.models.network import DenseNetwork
from umbel.splitting.options import Precision
from umbel.splitting.packets import MICA2_PACKET_BYTES
from umbel.splitting.plan.cuts import GraphPlacement
from umbel.splitting.plan.graph_costs import GraphSizes
from umbel.splitting.plan.placement import WeightPlacement
from umbel.splitting.plan.timing import DeviceRates, SplitDevice


class SplitNode(BaseModel):
    """A node's name, and the size of its flash and RAM. None means unlimited."""

    model_config = ConfigDict(frozen=True)

    name: str
    flash_bytes: int | None = None
    ram_bytes: int | None = None
    device: SplitDevice | None = None
    """Its speed and its radio, if it comes from a fleet."""


def device_rates(nodes: Sequence[SplitNode]) -> DeviceRates | None:
    """Return the rates of these nodes, if their devices are known."""
    devices = [node.device for node in nodes if node.device]
    return DeviceRates.of(devices) if len(devices) == len(nodes) else None


@dataclass(frozen=True, kw_only=True, eq=False)
class BasePlan:
    """What a plan has besides its network and its placement."""

    nodes: tuple[SplitNode, ...]
    precision: Precision = "float"
    packet_bytes: int = MICA2_PACKET_BYTES
    layout: str
    memory_weight: float = 0.0
    lower_bound: float = 0.0


@dataclass(frozen=True, kw_only=True, eq=False)
class NetworkPlan(BasePlan):
    """The plan of a dense network, which places each weight. Users see it as a `SplitPlan`."""

    network: DenseNetwork
    placement: WeightPlacement


@dataclass(frozen=True, kw_only=True, eq=False)
class GraphPlan(BasePlan):
    """The plan of a graph, which cuts each layer. Users see it as a `SplitPlan`."""

    network: GraphNetwork
    placement: GraphPlacement

    @property
    def sizes(self) -> GraphSizes:
        """The sizes in bytes for its precision and its packets."""
        return GraphSizes(self.precision, self.packet_bytes)


AnyPlan = NetworkPlan | GraphPlan


def check_precision(network: AnyNetwork, precision: Precision) -> Precision:
    """Return the precision, after checking that nodes can compute the network in it."""
    if isinstance(network, GraphNetwork) and network.is_int8 and precision == "float":
        raise InputError("the model is quantised, so its precision is int8; leave out --precision")
    return precision
