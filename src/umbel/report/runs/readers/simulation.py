"""Reads a simulation's run folder, and changes nothing in it."""

import bisect
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from umbel.errors import InputError
from umbel.report.runs.readers.calls import read_calls
from umbel.report.runs.readers.events import (
    Count,
    EndLine,
    FailureLine,
    Items,
    LatencyLine,
    LoggedEvents,
    NoticeLine,
    RoundLine,
    problem_in,
)
from umbel.report.runs.results import RunState
from umbel.report.runs.run import SIMULATED, WALL, AggregatorMove, RunData
from umbel.runs.folder import RunFolder

_FLAGS = (
    "clients",
    "seed",
    "threads",
    "workers",
    "fleet",
    "example_time",
    "train_factor",
    "evaluate_factor",
    "target",
)


class _StoredApp(BaseModel):
    name: str
    run_config: dict[str, Any] = {}
    sources: dict[str, str] = {}


class _StoredSettings(BaseModel, extra="allow"):
    clients: Count
    seed: Annotated[int, Field(ge=0)] | None = None
    rules: dict[str, Any] = {}


class _StoredDeviceKind(BaseModel):
    count: Count
    is_counted: bool


class _StoredFleet(BaseModel):
    device: dict[str, _StoredDeviceKind]
    first_aggregator: Count | None = None


class _StoredManifest(BaseModel):
    created: str = ""
    app: _StoredApp
    settings: _StoredSettings
    fleet: _StoredFleet | None = None
    names: Items[str] | None = None


def read_simulation(path: Path, label: str) -> RunData:
    """Read a simulation as far as it has come."""
    folder, remarks = RunFolder(path), list[str]()
    # Check this before reading the events, so that a run which ends meanwhile does not look killed.
    is_running = folder.is_claimed
    manifest = _read_manifest(folder)
    events = LoggedEvents(folder.events_path, remarks)
    rounds, ends = events.rounds(), events.of(EndLine)
    given_name = _client_names(manifest)
    latencies = events.of(LatencyLine)
    # A run without latency tables did not record the names of its nodes either.
    first = manifest.fleet.first_aggregator if manifest.fleet and latencies else None
    is_simulated = any(line.simulated_seconds is not None for line in rounds)
    lengths = (r.simulated_seconds or 0 if is_simulated else r.wall_seconds for r in rounds)
    return RunData(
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
        seed=manifest.settings.seed,
        code=" ".join(sorted(manifest.app.sources.values())),
        weights_sha256=ends[-1].weights_sha256 if ends else None,
    )


def _read_manifest(folder: RunFolder) -> _StoredManifest:
    if folder.is_blank:
        raise InputError(f"the run in {folder.path} has not begun, so there is nothing to report")
    try:
        return _StoredManifest.model_validate(folder.manifest())
    except ValidationError as error:
        raise InputError(f"{folder.manifest_path} is damaged: {problem_in(error)}") from None


def _state(end: EndLine | None, *, is_running: bool) -> RunState:
    if end is None:
        return "running" if is_running else "killed"
    if end.status == "interrupted":
        return "interrupted"
    if end.ruin == "diverged":
        return "diverged"
    return "done" if end.status == "done" else "failed"


def _settings(manifest: _StoredManifest) -> dict[str, str]:
    given = dict(manifest.settings)
    flags = {key: given.get(key) for key in _FLAGS} | manifest.settings.rules
    flags["no_batching"] = given.get("batching") is False or None
    values = {
        **{f"--{key.replace('_', '-')}": value for key, value in flags.items()},
        **{f"run config: {key}": value for key, value in manifest.app.run_config.items()},
    }
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in values.items()
        if value is not None
    }


def _client_names(manifest: _StoredManifest) -> Callable[[int], str | None]:
    """Return a function that gives a client's name in the fleet, without listing millions."""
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


def _moves(rounds: Sequence[RoundLine], aggregator: str | None) -> Iterator[AggregatorMove]:
    for line in rounds:
        if aggregator and line.aggregator and line.aggregator != aggregator:
            yield AggregatorMove(round=line.round, source=aggregator, target=line.aggregator)
        aggregator = line.aggregator
