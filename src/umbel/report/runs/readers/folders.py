"""Recognises the kind of each folder that the user named, and gives each run a unique label."""

import os
from collections.abc import Sequence
from pathlib import Path

from umbel.errors import InputError
from umbel.memory import refusing_memory_errors
from umbel.report.runs.readers.simulation import read_simulation
from umbel.report.runs.readers.sweep import read_sweep
from umbel.report.runs.redaction import without_secrets
from umbel.report.runs.run import RunData
from umbel.simulation.sweeps.folder import RECORD_NAME
from umbel.units import format_some

_MARKER_FILES = ("run.json", "roster.json", RECORD_NAME)


def read_runs(paths: Sequence[Path]) -> list[RunData]:
    """Read each distinct folder once, with the secrets of the run configs masked."""
    distinct: dict[str, Path] = {}
    for path in paths:
        distinct.setdefault(os.path.realpath(path), path)
    paths = list(distinct.values())
    with refusing_memory_errors(format_some(paths)):
        runs: dict[str, RunData] = {}
        for path, label in zip(paths, _labels(paths), strict=True):
            for run in _read_folder(path, label, is_alone=len(paths) == 1):
                runs.setdefault(os.path.realpath(run.folder if run.sweep else path), run)
    return without_secrets(list(runs.values()))


def _read_folder(path: Path, label: str, *, is_alone: bool) -> list[RunData]:
    try:
        if (path / RECORD_NAME).exists():
            return read_sweep(path, "" if is_alone else f"{label}/")
        return [_read_run(path, label)]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _read_run(path: Path, label: str) -> RunData:
    if (path / "run.json").exists():
        return read_simulation(path, label)
    from umbel.report.runs.readers.node import read_node  # certificates are slow to import

    if (path / "roster.json").exists() and (path / "node.toml").exists():
        return read_node(path, None, label)
    if (path / "status.json").exists() and (whole := path.resolve()).parent.name == "runs":
        return read_node(whole.parent.parent, whole.name, label)
    raise InputError(_no_run(path))


def _no_run(path: Path) -> str:
    """Explain why a path is not a run, and suggest runs inside it."""
    wanted = "the folder of a simulation, of a sweep or of a cluster's node"
    if not path.exists():
        return f"there is no folder {path}; give {wanted}"
    if not path.is_dir():
        return f"{path} is a file; give {wanted}. Plans and splits are drawn with --plot"
    inside = (file.parent for mark in _MARKER_FILES for file in path.glob(f"*/{mark}"))
    if runs := sorted(str(found) for found in inside if not found.name.startswith("_")):
        return f"{path} is not a run itself; give one or more of {format_some(runs)}"
    return f"{path} has neither run.json nor node.toml with roster.json; give {wanted}"


def _labels(paths: Sequence[Path]) -> list[str]:
    """Label each path with as few of its last parts as tell all of the paths apart."""
    parts = [Path(os.path.normpath(path.absolute())).parts for path in paths]
    for depth in range(1, max(map(len, parts))):
        if len(set(labels := [str(Path(*each[-depth:])) for each in parts])) == len(paths):
            return labels
    return list(map(str, paths))
