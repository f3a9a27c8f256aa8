"""Finds the runs of a report that differ only by seed, and gives them a sweep's form."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from umbel.errors import InputError
from umbel.flower.app.project import Value
from umbel.formats import parse_json
from umbel.report.runs.readers.events import RoundLine
from umbel.report.runs.run import RunData
from umbel.runs.events import BufferedRound, Round
from umbel.runs.target import Target, TargetProgress, read_target
from umbel.simulation.sweeps.results import SweepRun, SweepRunState, VariedValues
from umbel.simulation.sweeps.summary import with_figures

CONFIG_PREFIX = "run config: "

_STATES: dict[str, SweepRunState] = {"done": "done", "diverged": "diverged", "failed": "failed"}
_NO_SETTING = ("--seed", "--workers")  # the second changes no result
_CALIBRATED = ("--train-factor", "--evaluate-factor")


def sweep_of(runs: Sequence[RunData]) -> Path | None:
    """The folder of the sweep, if all runs are of one."""
    folders = {run.sweep and run.sweep.folder for run in runs}
    return folders.pop() if len(folders) == 1 else None


def target_for(runs: Sequence[RunData], given: str | None) -> Target | None:
    """The target that was given, or else the one that all runs which have begun stopped at."""
    if given is None:
        own = {run.settings.get("--target") for run in runs if run.settings}
        return read_target(text) if len(own) == 1 and (text := own.pop()) else None
    target = read_target(given)
    progress = [TargetProgress(target, _rounds(run)) for run in runs if run.rounds]
    if progress and not any(each.readings for each in progress):
        raise InputError(progress[0].missing_metric())
    return target


def as_sweep_runs(runs: Sequence[RunData], target: Target | None) -> list[SweepRun]:
    """Describe each run by the settings that tell it from the others, and by its figures."""
    return [
        with_figures(
            SweepRun(
                settings=settings,
                seed=run.seed or 0,
                folder=run.folder,
                state=_STATES.get(run.state, "unfinished"),
                weights_sha256=run.weights_sha256,
                error=run.error,
            ),
            _rounds(run),
            target,
        )
        for run, settings in zip(runs, _distinct_settings(runs), strict=True)
    ]


def differing_settings(runs: Sequence[RunData]) -> list[VariedValues]:
    """For each run, its values for what a sweep varied, or else for what is not the same in all."""
    if sweep_of(runs):
        return [dict(run.sweep.values) for run in runs if run.sweep]
    versions = list(dict.fromkeys(run.code for run in runs if run.code))
    given = [
        {
            "the app": run.app,
            **({"the code": f"version {versions.index(run.code) + 1}"} if run.code else {}),
            **{k: v for k, v in run.settings.items() if not (run.sweep and k in _CALIBRATED)},
        }
        for run in runs
    ]
    begun = [each for each, run in zip(given, runs, strict=True) if run.settings]
    names = [
        name
        for name in dict.fromkeys(name for each in begun for name in each)
        if name not in _NO_SETTING and len({each.get(name) for each in begun}) > 1
    ]
    keys = {name.removeprefix(CONFIG_PREFIX) for name in names}
    short = {n: n[2:] if n[:2] == "--" and n[2:] not in keys else n for n in names}
    return [
        {short[n].removeprefix(CONFIG_PREFIX): typed(each[n]) if n in each else None for n in names}
        for each in given
    ]


def typed(text: str) -> Value:
    """A setting's value, from the text in which a report keeps it."""
    with suppress(ValueError):
        if isinstance(value := parse_json(text), int | float) and value - value == 0:  # finite
            return value
    return text


def _distinct_settings(runs: Sequence[RunData]) -> list[VariedValues]:
    """A run that repeats another's seed, or has none, is no further sample of its setting."""
    all_settings, seen = differing_settings(runs), Counter[object]()
    for run, settings in zip(runs, all_settings, strict=True):
        seen[key := (frozenset(settings.items()), run.seed)] += 1
        if seen[key] > 1 or run.seed is None:
            settings["the run"] = run.label
    return all_settings


def _kind_of(line: RoundLine) -> Callable[..., Round]:
    if line.staleness is None:
        return Round
    evaluation = line.model_dump(include={"evaluated_round", "is_evaluating"})
    return partial(BufferedRound, staleness=(), **evaluation)


def _rounds(run: RunData) -> list[Round]:
    return [
        _kind_of(line)(
            round=line.round,
            clients=(),
            failed=line.failed,
            failed_evaluations=0,
            wall_seconds=line.wall_seconds,
            metrics=line.metrics,
            initial_metrics=line.initial_metrics,
            simulated_seconds=line.simulated_seconds,
            download_bytes=line.download_bytes or 0,
            upload_bytes=line.upload_bytes or 0,
        )
        for line in run.rounds
    ]
