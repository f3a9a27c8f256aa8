"""A network together with its placement on named nodes."""

from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from umbel.splitting.models.network import DenseNetwork
from umbel.splitting.options import Precision
from umbel.splitting.packets import MICA2_PACKET_BYTES
from umbel.splitting.plan.placement import WeightPlacement


class SplitNode(BaseModel):
    """A node's name, and the size of its flash and RAM. None means unlimited."""

    model_config = ConfigDict(frozen=True)

    name: str
    flash_bytes: int | None = None
    ram_bytes: int | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class NetworkPlan:
    """Everything that motes and firmware are built from. Users see it as a `SplitPlan`."""

    network: DenseNetwork
    placement: WeightPlacement
    nodes: tuple[SplitNode, ...]
    precision: Precision = "float"
    packet_bytes: int = MICA2_PACKET_BYTES
    layout: str
    memory_weight: float = 0.0
    lower_bound: float = 0.0
