"""Measures how much work each setting is, so that more work takes more simulated time.

A fleet's times are those of the base config. Each other config gets a factor for training and one
for evaluation: its CPU time per example on this machine, divided by the base config's.
"""

import hashlib
import json
import os
import platform
import statistics
import time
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
from umbel.simulation.settings import SimulationSettings
from umbel.simulation.sweeps.factors import KINDS, Measurement, assign_factors, resting_on_time
from umbel.simulation.sweeps.first_rounds import GUESSED_EXAMPLE_SECONDS, run_pilot
from umbel.simulation.sweeps.folder import WorkFactors
from umbel.simulation.sweeps.launcher import EngineServer
from umbel.simulation.sweeps.summary import SEED_KEY

_MIN_PASSES, _MAX_PASSES = 2, 5
_PATIENCE_SECONDS = 60.0  # pilots that take longer average the noise out by themselves


def config_key(project: Project) -> str:
    """The name of a run config in a calibration. It is a hash, since a config may hold secrets."""
    return _hash({key: value for key, value in project.run_config.items() if key != SEED_KEY})


def timed(settings: SimulationSettings, calibration: WorkFactors | None) -> SimulationSettings:
    """A run's settings with its times from the calibration, so that it measures none itself."""
    if not (settings.fleet and calibration):
        return settings
    options, changes = settings.options, dict[str, Any]()
    if settings.fleet.needs_calibration and options.example_time is None:
        changes["example_time"] = calibration.example_seconds or GUESSED_EXAMPLE_SECONDS
    factors = calibration.factors(config_key(settings.project))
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
            self.calibration.train = cached.train | self.calibration.train
            self.calibration.evaluate = cached.evaluate | self.calibration.evaluate

    def missing(self, runs: Iterable[SimulationSettings]) -> dict[str, Project]:
        """The configs that need a pilot for these runs, with the base config first."""
        base = config_key(self._base.project)
        runs = [run for run in runs if run.fleet]
        configs = {config_key(run.project): run.project for run in runs}
        new = {k: p for k, p in configs.items() if k != base and k not in self.calibration.train}
        needs_speed = base not in self.calibration.train and any(
            run.fleet and run.fleet.needs_calibration and run.options.example_time is None
            for run in runs
        )
        return {base: self._base.project, **new} if new or needs_speed else {}

    def measure(self, configs: dict[str, Project], server: EngineServer) -> None:
        """Run pilots of what is `missing`, in turn, so that a busy machine slows all alike."""
        base, began = next(iter(configs)), time.monotonic()
        measured = {key: {kind: Measurement() for kind in KINDS} for key in configs}
        known = {kind: getattr(self.calibration, kind) for kind in KINDS}
        if len(configs) > 1:
            self._run_pilots(configs, server, measured, counts_lines=True)
        due = configs
        for passes in range(1, _MAX_PASSES + 1):
            self._run_pilots(due, server, measured, counts_lines=False)
            again = {base}
            for kind in KINDS:
                own = {key: each[kind] for key, each in measured.items()}
                setattr(self.calibration, kind, works := assign_factors(own, base, known[kind]))
                again |= resting_on_time(works, known[kind])
            is_long = time.monotonic() - began > _PATIENCE_SECONDS
            if passes >= _MIN_PASSES and (is_long or again == {base}):
                break
            due = {key: project for key, project in configs.items() if key in again}
        if base not in known["train"] and (seconds := measured[base]["train"].seconds):
            self.calibration.example_seconds = float(f"{statistics.median(seconds.values()):.2g}")

    def _run_pilots(
        self,
        configs: dict[str, Project],
        server: EngineServer,
        measured: dict[str, dict[str, Measurement]],
        *,
        counts_lines: bool,
    ) -> None:
        for key in [key for key in configs if key in measured]:
            settings = replace(self._base, project=configs[key])
            try:
                run_pilot(settings, server, measured[key], counts_lines=counts_lines)
            except UmbelError as error:
                if key == config_key(self._base.project):
                    raise _in_base_pilot(error) from None
                self.errors[key] = error
                del measured[key]

    def remember(self, warn: Callable[[str], object]) -> None:
        """Keep the calibration for this user's later sweeps."""
        if self._shares_cache:
            try:
                self.cache_path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self.cache_path, [self.calibration.model_dump_json().encode()])
            except (OSError, DiskError):
                warn(f"cannot write {self.cache_path}, so another sweep will measure anew")


def _agree(one: WorkFactors, other: WorkFactors) -> bool:
    shared = one.train.keys() & other.train.keys()
    is_same = all(one.factors(key) == other.factors(key) for key in shared)
    return is_same and one.example_seconds == other.example_seconds


def _in_base_pilot(error: UmbelError) -> UmbelError:
    error.__notes__ = [
        "That was in a pilot with the app's own run config, which the fleet's times stand for. "
        "To have them stand for other values, give those with --run-config."
    ]
    vars(error).pop(RESUMABLE, None)
    return error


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
