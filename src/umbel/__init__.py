"""Simulate unchanged Flower apps on thousands of profiled clients.

The names listed here and in `umbel.stock` are the public API. Everything else may change.
"""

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
    "Failure",
    "FleetSummary",
    "InputError",
    "Notice",
    "Observer",
    "Progress",
    "Round",
    "RunError",
    "Simulation",
    "Start",
    "UmbelError",
    "describe_fleet",
    "fleet_presets",
    "import_pings",
    "new",
    "simulate",
]
