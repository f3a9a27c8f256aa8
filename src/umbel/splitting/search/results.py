"""The public results of `split_tradeoff` and `split_figures`."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class TradeoffPoint:
    """One layout on one number of nodes. Each figure is the highest among the nodes."""

    layout: str
    nodes: int
    communication: int
    memory: int
    flash_bytes: int
    ram_bytes: int
    sink_rx: int
    lower_bound: float


@dataclass(frozen=True, slots=True, kw_only=True)
class RegularCost:
    """Section IV's cost of a node with `depth` (l) layers of `lower` (d) x `upper` (u) weights."""

    depth: int
    lower: int
    upper: float
    rx: float
    tx: float
    memory: float


@dataclass(frozen=True, slots=True, kw_only=True)
class SplitFigures:
    """The numbers behind the paper's figures."""

    smooth: tuple[RegularCost, ...]
    """The costs as Figs. 3 and 4 draw them, without the ceilings of the formulas."""
    printed: tuple[RegularCost, ...]
    """The costs by the formulas of Section IV as printed, with their ceilings."""
    visited: tuple[tuple[float, float], ...]
    """Fig. 5: the degree of horizontal decomposition, and the cost, of each solution visited."""
