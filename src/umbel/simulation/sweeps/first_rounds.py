"""Runs the first rounds of an app as a pilot, to measure its clients' calls."""

import json
import statistics
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from umbel.errors import UmbelError
from umbel.runs.events import Round
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.simulation.api import run_settings
from umbel.simulation.pool.worker.line_counter import COUNTS_VARIABLE
from umbel.simulation.settings import SimulationSettings
from umbel.simulation.sweeps.factors import KINDS, Measurement
from umbel.simulation.sweeps.launcher import EngineServer, SweepLauncher

GUESSED_EXAMPLE_SECONDS = 1e-3

_MIN_CALLS, _MAX_ROUNDS = 8, 3


def run_pilot(
    settings: SimulationSettings,
    server: EngineServer,
    measured: dict[str, Measurement],
    *,
    counts_lines: bool,
) -> None:
    """Add a pilot's times, or else its counts of lines, to what is `measured` of each kind of call.

    The least figure is kept for each client. A busy machine or a cold cache can only add to one.
    """
    with tempfile.TemporaryDirectory(prefix="umbel-pilot-") as scratch:
        folder, log = RunFolder(Path(scratch, "run")), Path(scratch, "lines")
        log.touch()
        launcher = SweepLauncher(server, {COUNTS_VARIABLE: str(log)} if counts_lines else {})
        observer = _FirstRoundsObserver(folder)
        try:
            run_settings(
                _for_pilot(settings, folder, counts_lines=counts_lines), observer, launcher
            )
        except _EnoughCalls:
            pass
        except UmbelError:
            if not _calls_in(folder):  # an app that diverges has still been measured
                raise
        calls, lines = _calls_in(folder), _least_lines(log)
    for kind, own in calls.items():
        measurement = measured[kind]
        measurement.model_bytes = observer.model_bytes
        figures = measurement.lines if counts_lines else measurement.seconds
        this_pilot = []
        for call in own if counts_lines else _warm(own):
            client = call["client"]
            if cost := lines.get((kind, client)) if counts_lines else call["cpu_seconds"]:
                this_pilot.append(figure := cost / call["examples"])
                figures[client] = min(figure, figures.get(client, figure))
        if this_pilot and not counts_lines:
            measurement.pilot_seconds.append(statistics.median(this_pilot))


def _for_pilot(
    settings: SimulationSettings, folder: RunFolder, *, counts_lines: bool
) -> SimulationSettings:
    options = settings.options
    changes: dict[str, Any] = {"out": folder.path, "seed": 0, "target": None, "profiling": True}
    changes |= {
        "checkpoints": False,
        "tensorboard": False,
        "batching": options.batching and not counts_lines,
    }
    if not options.ray_address:
        changes["backend"] = None
    if settings.fleet and settings.fleet.needs_calibration and options.example_time is None:
        changes["example_time"] = GUESSED_EXAMPLE_SECONDS
    return replace(settings, options=replace(options, **changes))


def _calls_in(folder: RunFolder) -> dict[str, list[dict[str, Any]]]:
    """The profiles of the calls that have worked on examples, by their kind."""
    calls = defaultdict(list)
    for _, call in folder.profiles():
        if (kind := call["message_type"].partition(".")[0]) in KINDS and call["examples"]:
            calls[kind].append(call)
    return calls


def _warm(calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Leave out each worker's first call, which is slow to start, unless there are no others."""
    first = {call["worker"]: call for call in reversed(calls)}
    return [call for call in calls if call is not first[call["worker"]]] or calls


def _least_lines(log: Path) -> dict[tuple[str, int], int]:
    least: dict[tuple[str, int], int] = {}
    for message_type, client, count in map(json.loads, log.read_text("utf-8").splitlines()):
        key = message_type.partition(".")[0], client
        least[key] = min(count, least.get(key, count))
    return least


class _EnoughCalls(Exception):  # noqa: N818
    """Ends a pilot."""


class _FirstRoundsObserver(Observer):
    """Ends the pilot after its first round, or after a later one if that has few calls."""

    def __init__(self, folder: RunFolder) -> None:
        self.model_bytes = 0
        """The mean size of a message to a client."""
        self._folder = folder
        self._is_over = False

    def round_ended(self, finished: Round) -> None:
        if self._is_over:  # the engine is a little ahead of its caller
            return
        profiles = (call for _, call in self._folder.profiles())
        if count := sum(call["round"] == finished.round for call in profiles):
            self.model_bytes = self.model_bytes or finished.download_bytes // count
        training = [c for c in _calls_in(self._folder)["train"] if c["round"] <= finished.round]
        self._is_over = len(training) >= _MIN_CALLS or finished.round >= _MAX_ROUNDS
        if self._is_over:
            raise _EnoughCalls

    def printed(self, text: str) -> None:
        """The runs will print the same."""
