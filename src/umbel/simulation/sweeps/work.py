"""Measures how much work each setting is, so that more work takes more simulated time.

A fleet's times are those of the base config. Each other config gets a factor for training and one
for evaluation: its CPU time per example on this machine, divided by the base config's.
"""

import hashlib
import json
import os
import platform
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from umbel.errors import RESUMABLE, DiskError, InputError, UmbelError
from umbel.files import SETTINGS
from umbel.flower.app.project import Project
from umbel.flower.app.sources import source_hashes
from umbel.formats import read_json
from umbel.runs.disk import write_atomically
from umbel.runs.events import Round
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.simulation.api import run_settings
from umbel.simulation.engine_process import EngineLauncher
from umbel.simulation.settings import SimulationSettings
from umbel.simulation.sweeps.factors import KINDS, CallCosts, Cost, assign_factors, in_doubt
from umbel.simulation.sweeps.folder import WorkFactors

_MIN_PASSES, _MAX_PASSES = 2, 7
_MIN_CALLS, _MAX_ROUNDS = 8, 3
_GUESSED_SECONDS = 1e-3


def config_key(project: Project) -> str:
    """The name of a run config in a calibration. It is a hash, since a config may hold secrets."""
    return _hash(project.run_config)


def timed(settings: SimulationSettings, calibration: WorkFactors | None) -> SimulationSettings:
    """A run's settings with its times from the calibration, so that it measures none itself."""
    if not (settings.fleet and calibration):
        return settings
    options, changes = settings.options, dict[str, Any]()
    if settings.fleet.needs_calibration and options.example_time is None:
        changes["example_time"] = calibration.example_seconds or _GUESSED_SECONDS
    factors = calibration.factors.get(config_key(settings.project), (1.0, 1.0))
    for name, factor in zip(("train_factor", "evaluate_factor"), factors, strict=True):
        if factor != 1:
            changes[name] = factor * (getattr(options, name) or 1)
    return replace(settings, options=replace(options, **changes))


class WorkMeter:
    """Completes the calibration of a sweep, from this user's earlier ones or else by pilots.

    Args:
        base: The settings of a run on the fleet with the base config.
        known: What the sweep's folder holds.
    """

    def __init__(self, base: SimulationSettings, known: WorkFactors | None) -> None:
        self.errors: dict[str, UmbelError] = {}
        """Why a config could not be measured, by its key."""
        self.cache_path = _cache_path(base)
        self._base = base
        cached = _read_cache(self.cache_path)
        self.calibration = known or cached or WorkFactors()
        # The folder may come from another machine, and then it alone counts.
        self._shares_cache = not (known and cached) or _agree(known, cached)
        if cached and self._shares_cache:
            self.calibration.factors = cached.factors | self.calibration.factors

    def missing(self, runs: Iterable[SimulationSettings]) -> dict[str, Project]:
        """The configs that need a pilot for these runs, with the base config first."""
        base = config_key(self._base.project)
        runs = [run for run in runs if run.fleet]
        configs = {config_key(run.project): run.project for run in runs}
        new = {k: p for k, p in configs.items() if k != base and k not in self.calibration.factors}
        needs_speed = base not in self.calibration.factors and any(
            run.fleet and run.fleet.needs_calibration and run.options.example_time is None
            for run in runs
        )
        return {base: self._base.project, **new} if new or needs_speed else {}

    def measure(self, configs: dict[str, Project], launcher: EngineLauncher) -> None:
        """Run pilots of what is `missing`, in turn, so that a busy machine slows all alike."""
        base, costs = next(iter(configs)), dict[str, CallCosts]()
        known = self.calibration.factors
        for number in range(_MAX_PASSES):
            keys = configs if number < _MIN_PASSES else in_doubt(_medians(costs), base, known)
            for key in [key for key in configs if key in keys and key not in self.errors]:
                try:
                    calls = _pilot(replace(self._base, project=configs[key]), launcher)
                except UmbelError as error:
                    if key == base:
                        raise _in_base_pilot(error) from None
                    if key not in costs:
                        self.errors[key] = error
                    continue
                # Another program can only slow a call down, so its fastest time is the truest.
                best = costs.setdefault(key, {})
                best |= {call: min(cost, best.get(call, cost)) for call, cost in calls.items()}
        medians = _medians(costs)
        if base not in known and (training := medians[base].get("train")):
            self.calibration.example_seconds = float(f"{training.example_seconds:.2g}")
        self.calibration.factors = assign_factors(medians, base, known)

    def remember(self, warn: Callable[[str], object]) -> None:
        """Keep the calibration for this user's later sweeps."""
        if self._shares_cache:
            try:
                self.cache_path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self.cache_path, [self.calibration.model_dump_json().encode()])
            except (OSError, DiskError):
                warn(f"cannot write {self.cache_path}, so another sweep will measure anew")


def _agree(one: WorkFactors, other: WorkFactors) -> bool:
    shared = one.factors.keys() & other.factors.keys()
    is_same = all(one.factors[key] == other.factors[key] for key in shared)
    return is_same and one.example_seconds == other.example_seconds


def _in_base_pilot(error: UmbelError) -> UmbelError:
    error.__notes__ = [
        "That was in a pilot with the app's own run config, which the fleet's times stand for. "
        "To have them stand for other values, give those with --run-config."
    ]
    vars(error).pop(RESUMABLE, None)
    return error


def _medians(costs: dict[str, CallCosts]) -> dict[str, dict[str, Cost]]:
    medians: dict[str, dict[str, Cost]] = {}
    for key, calls in costs.items():
        by_kind: dict[str, list[Cost]] = defaultdict(list)
        for (kind, _, _), cost in calls.items():
            by_kind[kind].append(cost)
        medians[key] = {
            kind: Cost(*map(statistics.median, zip(*each, strict=True)))
            for kind, each in by_kind.items()
        }
    return medians


def _pilot(settings: SimulationSettings, launcher: EngineLauncher) -> CallCosts:
    """Run the first round, or more if it has few calls, in a folder that is then deleted."""
    with tempfile.TemporaryDirectory(prefix="umbel-pilot-") as scratch:
        folder, options = RunFolder(Path(scratch)), settings.options
        changes: dict[str, Any] = {"out": folder.path, "seed": 0, "target": None}
        changes |= {"profiling": True, "checkpoints": False}
        if not options.ray_address:
            changes["backend"] = None
        if settings.fleet and settings.fleet.needs_calibration and options.example_time is None:
            changes["example_time"] = _GUESSED_SECONDS
        try:
            settings = replace(settings, options=replace(options, **changes))
            run_settings(settings, _FirstRoundsObserver(folder), launcher)
        except _EnoughCalls:
            pass
        except UmbelError:
            if not _call_costs(folder):  # an app that diverges has still been measured
                raise
        return _call_costs(folder)


def _call_costs(folder: RunFolder) -> CallCosts:
    """The calls of a pilot. A worker's first is slow to start, and counts only if no other does."""
    first: dict[tuple[str, int], CallCosts] = {}
    later: CallCosts = {}
    for _, call in folder.profiles():
        kind, seconds = call["message_type"].partition(".")[0], call["cpu_seconds"]
        if kind in KINDS and call["examples"] and seconds:
            cost = {
                (kind, call["round"], call["client"]): Cost(seconds / call["examples"], seconds)
            }
            if first.setdefault((kind, call["worker"]), cost) is not cost:
                later |= cost
    warm = {kind for kind, _, _ in later}
    return later | {k: c for each in first.values() for k, c in each.items() if k[0] not in warm}


class _EnoughCalls(Exception):  # noqa: N818
    """Ends a pilot."""


class _FirstRoundsObserver(Observer):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._is_over = False

    def round_ended(self, finished: Round) -> None:
        calls = sum(kind == "train" for kind, _, _ in _call_costs(self._folder))
        if not self._is_over and (calls >= _MIN_CALLS or finished.round >= _MAX_ROUNDS):
            self._is_over = True
            raise _EnoughCalls

    def printed(self, text: str) -> None:
        """The runs will print the same."""


def _cache_path(base: SimulationSettings) -> Path:
    """A file for each machine, app's code, base config and flags that change a client's work."""
    options, project = base.options, base.project
    identity = [
        [platform.node(), platform.machine(), options.ray_address],
        [project.server_app, project.client_app, sorted(source_hashes(project.directory))],
        [str(project.directory), project.run_config],
        [base.clients, options.threads, options.batching],
    ]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "umbel", "calibrations", f"{_hash(identity)}.json")


def _read_cache(file: Path) -> WorkFactors | None:
    with suppress(InputError, ValueError):  # it is then measured again
        return WorkFactors.model_validate(read_json(file, SETTINGS))
    return None


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
