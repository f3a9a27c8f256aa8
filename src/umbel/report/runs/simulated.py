"""Reads a simulation's run folder, and changes nothing in it."""

import bisect
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from umbel.errors import InputError
from umbel.report.runs.calls import read_calls
from umbel.report.runs.records import (
    Count,
    EndLine,
    Events,
    FailureLine,
    Items,
    LatencyLine,
    NoticeLine,
    RoundLine,
    problem_in,
)
from umbel.report.runs.results import State
from umbel.report.runs.run import SIMULATED, WALL, Move, Run
from umbel.runs.folder import RunFolder

_FLAGS = ("clients", "seed", "threads", "workers", "fleet", "example_time")


class _App(BaseModel):
    name: str
    run_config: dict[str, Any] = {}


class _Settings(BaseModel, extra="allow"):
    clients: Count
    rules: dict[str, Any] = {}


class _Kind(BaseModel):
    count: Count
    is_counted: bool


class _Fleet(BaseModel):
    device: dict[str, _Kind]
    first_aggregator: Count | None = None


class _Manifest(BaseModel):
    created: str = ""
    app: _App
    settings: _Settings
    fleet: _Fleet | None = None
    names: Items[str] | None = None


def read_simulation(path: Path, label: str) -> Run:
    """The run as far as it has come."""
    folder, remarks = RunFolder(path), list[str]()
    is_running = folder.is_claimed  # asked first: a run that ends meanwhile must not look killed
    manifest = _read_manifest(folder)
    events = Events(folder.events_path, remarks)
    rounds, ends = events.rounds(), events.of(EndLine)
    given_name = _namer(manifest)
    latencies = events.of(LatencyLine)
    # A run that kept no latency table did not keep that table's names either.
    first = manifest.fleet.first_aggregator if manifest.fleet and latencies else None
    is_simulated = any(line.simulated_seconds is not None for line in rounds)
    lengths = (r.simulated_seconds or 0 if is_simulated else r.wall_seconds for r in rounds)
    return Run(
        label=label,
        folder=path,
        app=manifest.app.name,
        began=manifest.created.replace("T", " ").replace("Z", " UTC"),
        state=_state(ends[-1] if ends else None, is_running=is_running),
        error=ends[-1].error if ends else None,
        settings=_settings(manifest),
        clients=manifest.settings.clients,
        given_name=given_name,
        rounds=rounds,
        clock=SIMULATED if is_simulated else WALL,
        elapsed_seconds=list(accumulate(lengths)),
        failures=events.of(FailureLine),
        notices=events.of(NoticeLine),
        latencies=latencies,
        moves=list(_moves(rounds, None if first is None else given_name(first))),
        calls=read_calls(folder.profiles_path, remarks),
        remarks=remarks,
    )


def _read_manifest(folder: RunFolder) -> _Manifest:
    if folder.is_blank:
        raise InputError(f"the run in {folder.path} has not begun, so there is nothing to report")
    try:
        return _Manifest.model_validate(folder.manifest())
    except ValidationError as error:
        raise InputError(f"{folder.manifest_path} is damaged: {problem_in(error)}") from None


def _state(end: EndLine | None, *, is_running: bool) -> State:
    if end is None:
        return "running" if is_running else "killed"
    if end.status == "interrupted":
        return "interrupted"
    return "done" if end.status == "done" else "failed"


def _settings(manifest: _Manifest) -> dict[str, str]:
    given = dict(manifest.settings)
    flags = {key: given.get(key) for key in _FLAGS} | manifest.settings.rules
    values = {
        **{f"--{key.replace('_', '-')}": value for key, value in flags.items()},
        **{f"run config: {key}": value for key, value in manifest.app.run_config.items()},
    }
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in values.items()
        if value is not None
    }


def _namer(manifest: _Manifest) -> Callable[[int], str | None]:
    """Names as the fleet gives them, without a list of what may be millions."""
    if names := manifest.names:
        return lambda client: names[client] if client < len(names) else None
    kinds = list(manifest.fleet.device.items()) if manifest.fleet else []
    starts = [0, *accumulate(kind.count for _, kind in kinds)]

    def name_of(client: int) -> str | None:
        if client >= starts[-1]:
            return None
        index = bisect.bisect_right(starts, client) - 1
        name, kind = kinds[index]
        return f"{name}-{client - starts[index]}" if kind.is_counted else name

    return name_of


def _moves(rounds: Sequence[RoundLine], holder: str | None) -> Iterator[Move]:
    for line in rounds:
        if holder and line.aggregator and line.aggregator != holder:
            yield Move(round=line.round, source=holder, target=line.aggregator)
        holder = line.aggregator
