"""Adds a command's runs to a sweep's record, or says why they do not belong with its runs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from umbel.errors import InputError
from umbel.runs.folder import RunFolder
from umbel.simulation.manifest import changed_settings, changed_sources, manifest_of
from umbel.simulation.settings import resolve_settings
from umbel.simulation.sweeps.folder import (
    ListedRun,
    SweepFolder,
    SweepRecord,
    folder_name,
    identity_of,
    storable,
)
from umbel.simulation.sweeps.grid import SettingGrid, flags_in
from umbel.simulation.sweeps.options import SweepOptions
from umbel.simulation.sweeps.runs import PlannedRun
from umbel.units import format_some


def plan_runs(
    folder: SweepFolder, options: SweepOptions, grid: SettingGrid
) -> tuple[SweepRecord, list[PlannedRun]]:
    """Return the record with the new runs, and this command's runs. Nothing is written yet."""
    record = folder.read() if folder.record_path.exists() else None
    if record and not any((folder.path / run.folder / "run.json").exists() for run in record.runs):
        record = None  # no run ever began, so any settings may take their place
    has_new_code = bool(record and _check_belonging(folder, record, options, grid))
    listed = {(identity_of(run.settings), run.seed): run for run in record.runs} if record else {}
    names = {identity: run.folder.partition("/")[0] for (identity, _), run in listed.items()}
    taken = {name.lower() for name in names.values()}
    planned = []
    for setting in grid.settings:
        if (identity := identity_of(setting.values)) not in names:
            names[identity] = folder_name(setting.values, taken)
            taken.add(names[identity].lower())
    # Seed by seed, so that a sweep which is half done has something on every setting.
    for seed in range(options.seed, options.seed + options.seeds):
        for setting in grid.settings:
            identity, simulation = identity_of(setting.values), setting.simulation
            path = f"{names[identity]}/seed-{seed}"
            new = ListedRun(settings=storable(setting.values), seed=seed, folder=path)
            run = listed.setdefault((identity, seed), new)
            changes: dict[str, Any] = {"seed": seed, "out": folder.path / run.folder}
            if has_new_code and options.checkpoints:
                changes |= {"resume": True, "force": True}
            simulation = replace(simulation, options=replace(simulation.options, **changes))
            planned.append(PlannedRun(setting.values, run, RunFolder(changes["out"]), simulation))
    base = record.base if record else manifest_of(replace(grid.first, project=grid.base))
    return SweepRecord(
        base=base,
        varied_flags=grid.varied_flags,
        runs=list(listed.values()),
        calibration=record.calibration if record else None,
    ), planned


def _check_belonging(
    folder: SweepFolder, record: SweepRecord, options: SweepOptions, grid: SettingGrid
) -> list[str]:
    """Refuse runs that would not compare with the folder's. Returns the app's changed files."""
    refusal = f"cannot add to the sweep in {folder.path}"
    before, now = record.runs[0].settings, grid.settings[0].values
    if before.keys() != now.keys() or {*record.varied_flags} != {*grid.varied_flags}:
        then_text, now_text = (format_some(list(keys)) or "nothing" for keys in (before, now))
        raise InputError(
            f"{refusal}: it varies {then_text}, and this command {now_text}. Vary the same keys "
            "and flags, if only with one value, or give --out a new folder"
        )
    try:
        first = resolve_settings(options.run_options(flags_in(before, record.varied_flags)))
        manifest = manifest_of(first)
        manifest["settings"]["seed"] = record.base["settings"]["seed"]
        differences = changed_settings(record.base, manifest) + _changed_target(
            record.base, options
        )
        sources = changed_sources(record.base, manifest)
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{refusal}: its {folder.record_path.name} is damaged") from None
    if differences:
        raise InputError(
            f"{refusal}: {'; '.join(differences[:5])}. Give the same settings, or a new --out"
        )
    if sources and not options.force:
        raise InputError(
            f"{refusal}: the app's {format_some(sources)} has changed, so new runs may not compare "
            "with its runs; give --out a new folder, or add --force to go on all the same"
        )
    return sources


def _changed_target(base: Mapping[str, Any], options: SweepOptions) -> list[str]:
    then, now = (text or "not given" for text in (base["settings"].get("target"), options.target))
    return [] if then == now else [f"--target was {then} and is now {now}"]
