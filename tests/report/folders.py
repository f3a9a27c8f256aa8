"""Run folders written by hand, for cases whose every figure is known."""

import csv
import json
from pathlib import Path

from umbel.runs.folder import RunFolder

STORED = Path(__file__).parents[1] / "simulation" / "stored"
STORED_CLUSTER = Path(__file__).parents[1] / "cluster" / "stored" / "format-1" / "cluster"
DONE = {"event": "end", "status": "done"}


def round_(number, clients=(0,), **fields):
    return {
        "event": "round",
        "round": number,
        "clients": list(clients),
        "participants": list(clients),
        "failed": 0,
        "wall_seconds": 1.0,
        "metrics": {},
        **fields,
    }


def scores(name, values, seconds=None):
    return [
        round_(number, metrics={"server": {name: value}}, simulated_seconds=seconds)
        for number, value in enumerate(values, start=1)
    ]


def failure(number, client, cause="raised", reason="no", **fields):
    call = {"round": number, "client": client, "message_type": "train"}
    return {"event": "failure", **call, "cause": cause, "reason": reason, **fields}


def call(client, started, seconds=1.0, **fields):
    return {
        "client": client,
        "message_type": "train",
        "round": 1,
        "outcome": "ok",
        "worker": 1,
        "started": started,
        "wall_seconds": seconds,
        "cpu_seconds": seconds,
        "cpu_load": 1.0,
        "peak_ram_bytes": 10**6,
        **fields,
    }


def write_run(name, events, calls=(), *, clients=4, app="trial", rules=None, **manifest):
    folder = RunFolder(Path(name))
    folder.path.mkdir(parents=True)
    folder.manifest_path.touch()
    settings = {"clients": clients, "rules": rules or {}}
    folder.write_manifest({"app": {"name": app}, "settings": settings, **manifest})
    folder.events_path.write_text("".join(json.dumps(event) + "\n" for event in events))
    folder.add_profiles(calls)
    return folder.path


def read_csv(file):
    with Path(file).open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))
