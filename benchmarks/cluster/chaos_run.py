"""Injects random faults into one running cluster, and then checks its history and its weights.

`chaos.py` runs this as a program, in namespaces of its own, and reads the JSON it prints.
"""

import json
import math
import os
import random
import sys
import time
import traceback
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

import umbel
from benchmarks.cluster.faults import (
    FAULTS,
    MODEL_BYTES,
    PATIENCE_SECONDS,
    WAITS_FOR_ROOM,
    ChaosLab,
)
from benchmarks.cluster.lab import STATEFUL_APP, EventTail, run_config
from umbel.runs.folder import RunFolder

_MAX_FAULT_SECONDS = 7.0  # some faults outlast the lease and the offline timeout, and some do not
_OVERLAPPING_SHARE = 0.25  # of faults, which begin before the cluster has recovered from the last
_ROUNDS_A_FAULT = 3


class Variant(NamedTuple):
    """An app, and the options with which it runs."""

    app: Path
    options: Mapping[str, Any] = {}


VARIANTS = {
    "`Strategy.start`": Variant(STATEFUL_APP),
    "`--buffer 2`": Variant(STATEFUL_APP.with_name("buffered_app"), {"buffer": 2}),
    "`--compress 8bit`": Variant(STATEFUL_APP, options={"compress": "8bit"}),
    "The legacy API": Variant(STATEFUL_APP.with_name("legacy_app")),
    "`umbel.resumable`": Variant(STATEFUL_APP.with_name("resumable_app")),
    "`--compress top5%`": Variant(STATEFUL_APP, options={"compress": "top5%"}),
}


class ChaosResult(NamedTuple):
    """What has happened in one cluster."""

    faults: dict[str, int]
    """How many of each kind were injected."""
    figures: dict[str, int]
    problems: list[str]
    cpu_seconds: float = 0


def run_cluster(
    scratch: Path, variant: Variant, faults: int, seed: int, deadline: float = math.inf
) -> ChaosResult:
    """Inject faults into three voters and two clients. Two faults in three hit the aggregator."""
    gate, rounds = scratch / "gate", _ROUNDS_A_FAULT * faults + 3
    gate.touch()
    config = {"rounds": rounds, "gate": str(gate), "size": MODEL_BYTES // 8}
    flags = [f"--{name}={value}" for name, value in variant.options.items()]
    arguments = ["--app", variant.app, "--seed", 0, "--linger", "2min", *flags, *run_config(config)]
    done: Counter[str] = Counter()
    figures: dict[str, int] = {}
    with ChaosLab(scratch / "cluster", arguments, random.Random(seed)) as lab:
        try:
            _inject_faults(lab, tail := EventTail(lab), gate, faults, deadline, done)
            os.truncate(gate, rounds)
            for number in range(_ROUNDS_A_FAULT * done.total(), rounds + 1):
                tail.wait_for_round(number, PATIENCE_SECONDS)
            statuses = lab.wait_for_exit(seconds=PATIENCE_SECONDS)
            figures = _count(lab, rounds) | {"Nodes with the right weights": 0}
            problems = lab.inconsistencies()
            problems += [f"{name} has exited with {n}" for name, n in statuses.items() if n]
            problems += [f"round {number} is lost" for number in _lost_rounds(lab, rounds)]
            right = _right_nodes(lab, variant, config, problems)
            problems += [f"{name} has wrong weights" for name in lab.names if name not in right]
            figures["Nodes with the right weights"] = len(right)
        except Exception:
            problems = [traceback.format_exc()]
        if problems:
            for name in lab.names:
                lab.kill(name)
            lab.keep_folders()
    return ChaosResult(done, figures, problems, _cpu_seconds())


def _cpu_seconds() -> float:
    """The time of this process, and of all below it that have ended."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return sum(os.times()[:4])


def _inject_faults(
    lab: ChaosLab, tail: EventTail, gate: Path, faults: int, deadline: float, done: Counter[str]
) -> None:
    """A fault comes at a random moment of a round, and the cluster may go on into the next."""
    chance = lab.chance
    os.truncate(gate, allowed := 2)
    lab.start_nodes()
    tail.wait_for_round(allowed, PATIENCE_SECONDS)
    for number in range(1, faults + 1):
        if time.monotonic() > deadline:
            break
        (kind,) = chance.choices(list(FAULTS), [fault.weight for fault in FAULTS.values()])
        fault, other = FAULTS[kind], chance.choice(FAULTS[kind].victims)
        name = tail.aggregator if chance.random() < 2 / 3 else other
        os.truncate(gate, allowed + 1)
        latest = sorted(tail.rounds)[-2 * _ROUNDS_A_FAULT :]
        time.sleep(chance.random() * min(tail.rounds[n]["wall_seconds"] for n in latest))
        when = f"{time.strftime('%H:%M:%S', time.gmtime())}, after round {latest[-1]}"
        print(f"fault {number}, at {when}: {kind} ({name})", file=sys.stderr)
        with fault.inject(lab, name):
            seconds = chance.uniform(0, _MAX_FAULT_SECONDS)
            time.sleep(seconds / 2)
            os.truncate(gate, allowed + 2)  # so that a fault that stops nothing meets more work
            time.sleep(seconds / 2)
        done[kind] += 1
        allowed += _ROUNDS_A_FAULT
        os.truncate(gate, allowed)
        if chance.random() > _OVERLAPPING_SHARE or not fault.may_overlap:
            tail.wait_for_round(allowed, PATIENCE_SECONDS)


def _lost_rounds(lab: ChaosLab, rounds: int) -> list[int]:
    return sorted({*range(1, rounds + 1)} - {event["round"] for event in lab.all_events("round")})


def _count(lab: ChaosLab, rounds: int) -> dict[str, int]:
    """The last three figures show that the faults have reached the nodes."""
    assert lab.namespaces
    times = ([event["at"] for event in lab.events(name, "round")] for name in lab.names)
    return {
        "Terms": len(lab.terms()),
        "Rounds": rounds,
        "Rounds lost": len(_lost_rounds(lab, rounds)),
        "Rounds or epochs with two versions, commits out of order": len(lab.inconsistencies()),
        "Connections reset within a transfer": lab.namespaces.resets,
        "Times that a node's events go back in time": sum(
            int((np.diff(at) < 0).sum()) for at in times
        ),
        "Times that a node waited for disk space": sum(
            lab.output_of(name).count(WAITS_FOR_ROOM) for name in lab.names
        ),
    }


def _right_nodes(
    lab: ChaosLab, variant: Variant, config: Mapping[str, Any], problems: list[str]
) -> list[str]:
    """The nodes with the simulator's weights or, under `--buffer`, with those of the updates."""
    folders = {name: RunFolder(lab.directory / name / "runs/default") for name in lab.names}
    if "buffer" in variant.options:
        rounds = {event["round"]: event for event in lab.all_events("round")}
        expected = buffered_weight([rounds[number] for number in sorted(rounds)], problems)
        weights = safetensors.numpy.load_file(folders["a"].weights_path)["w"]
        digest = folders["a"].weights_sha256() if np.allclose(weights, expected, 0, 1e-3) else ""
    else:
        out = lab.directory / "simulated"
        run = umbel.simulate(variant.app, 5, run_config=config, out=out, **variant.options)
        digest = run.weights_sha256
    return [name for name, folder in folders.items() if folder.weights_sha256() == digest]


def buffered_weight(rounds: list[dict[str, Any]], problems: list[str]) -> float:
    """Each weight of `buffered_app`, if every update that the rounds report has counted once.

    A client's count of its calls must rise with each update, and so must the round whose model it
    has trained on. Otherwise it has lost its state, or an update has been used twice, which is
    added to `problems`.
    """
    weight = 0.0
    last: dict[int, tuple[float, int]] = {}
    for event in rounds:
        updates = dict(zip(event["participants"], event["staleness"], strict=True))
        for client, staleness in updates.items():
            count, sent_in = event["metrics"]["train"][str(client)], event["round"] - staleness
            last_count, last_sent_in = last.get(client, (0, 0))
            if count <= last_count or sent_in <= last_sent_in:
                problems.append(f"round {event['round']} repeats an update of client {client}")
            last[client] = count, sent_in
            weight += (2 + math.sin(client + count)) / math.sqrt(1 + staleness) / len(updates)
    return weight


if __name__ == "__main__":
    folder, label, count, seed, until = sys.argv[1:]
    result = run_cluster(Path(folder), VARIANTS[label], int(count), int(seed), float(until))
    print(json.dumps(result))
