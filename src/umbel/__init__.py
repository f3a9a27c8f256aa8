"""Simulate unchanged Flower apps on thousands of profiled clients, and run them on real devices.

The names listed here and in `umbel.stock` are the public API. Everything else may change.
"""

from umbel.cluster.api import (
    add_node,
    cluster_demo,
    cluster_status,
    init_cluster,
    pull_weights,
    revoke_node,
    run_node,
)
from umbel.cluster.results import ClusterNode, ClusterStatus, NodeStatus, RosterChange, Weights
from umbel.errors import InputError, RunError, UmbelError
from umbel.fleet.api import FleetSummary, describe_fleet, fleet_presets, import_pings
from umbel.runs.events import CallSummary, Failure, Notice, Progress, Round, Start
from umbel.runs.observer import Observer
from umbel.scaffold.writer import new
from umbel.selection.score import Candidate
from umbel.simulation.api import simulate
from umbel.simulation.result import Simulation

__all__ = [
    "CallSummary",
    "Candidate",
    "ClusterNode",
    "ClusterStatus",
    "Failure",
    "FleetSummary",
    "InputError",
    "NodeStatus",
    "Notice",
    "Observer",
    "Progress",
    "RosterChange",
    "Round",
    "RunError",
    "Simulation",
    "Start",
    "UmbelError",
    "Weights",
    "add_node",
    "cluster_demo",
    "cluster_status",
    "describe_fleet",
    "fleet_presets",
    "import_pings",
    "init_cluster",
    "new",
    "pull_weights",
    "revoke_node",
    "run_node",
    "simulate",
]
