"""Reads the runs that a sweep's folder lists, including those that have not begun."""

from dataclasses import replace
from pathlib import Path

from umbel.report.runs.readers.simulation import read_simulation
from umbel.report.runs.run import WALL, RunData, SweepPlace
from umbel.runs.folder import RunFolder
from umbel.simulation.sweeps.folder import ListedRun, SweepFolder, identity_of


def read_sweep(path: Path, prefix: str) -> list[RunData]:
    """Read each run, setting by setting. `prefix` goes before each run's label."""
    record = SweepFolder(path).read()
    order = {each: n for n, each in enumerate({identity_of(r.settings): 0 for r in record.runs})}
    app = record.base.get("app")
    name = str(app.get("name", "")) if isinstance(app, dict) else ""
    return [
        replace(
            _read_listed(path / listed.folder, prefix + listed.folder, listed, name),
            seed=listed.seed,
            sweep=SweepPlace(path, listed.settings),
        )
        for listed in sorted(record.runs, key=lambda r: (order[identity_of(r.settings)], r.seed))
    ]


def _read_listed(path: Path, label: str, listed: ListedRun, app: str) -> RunData:
    folder = RunFolder(path)
    if folder.manifest_path.exists() and not folder.is_blank:
        return read_simulation(path, label)
    return RunData(
        label=label,
        folder=path,
        app=app,
        began="",
        state="failed" if listed.error else "waiting",
        error=listed.error,
        settings={},
        clients=0,
        given_name=lambda _: None,
        rounds=[],
        clock=WALL,
        elapsed_seconds=[],
        failures=[],
        notices=[],
        latencies=[],
        moves=[],
        remarks=[],
    )
