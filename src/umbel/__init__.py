"""Simulate unchanged Flower apps on thousands of profiled clients.

The names listed here are the public API. Everything in the submodules may change.
"""

from umbel.errors import InputError, RunError, UmbelError
from umbel.runs.events import CallSummary, Failure, Progress, Round, Start
from umbel.scaffold.writer import new
from umbel.simulation.api import simulate
from umbel.simulation.observer import Observer
from umbel.simulation.result import Simulation

__all__ = [
    "CallSummary",
    "Failure",
    "InputError",
    "Observer",
    "Progress",
    "Round",
    "RunError",
    "Simulation",
    "Start",
    "UmbelError",
    "new",
    "simulate",
]
