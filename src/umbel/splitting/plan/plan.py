"""A network on named nodes."""

from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from umbel.splitting.models.network import DenseNetwork
from umbel.splitting.options import Precision
from umbel.splitting.plan.placement import WeightPlacement


class SplitNode(BaseModel):
    """A mote, with its memory if that is limited."""

    model_config = ConfigDict(frozen=True)

    name: str
    flash_bytes: int | None = None
    ram_bytes: int | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class NetworkPlan:
    """All that motes and firmware are made from."""

    network: DenseNetwork
    placement: WeightPlacement
    nodes: tuple[SplitNode, ...]
    precision: Precision
    packet_bytes: int
    layout: str
    memory_weight: float = 0.0
    lower_bound: float = 0.0
