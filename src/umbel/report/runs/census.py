"""Each client's figures, summed over a run."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.report.runs.run import Run

MAX_LISTED = 200_000
_Ints = NDArray[np.int64]
_Floats = NDArray[np.float64]


@dataclass(frozen=True, slots=True, kw_only=True)
class Census:
    """Arrays with an entry for each of `clients`. NaN is a figure that was not measured."""

    clients: _Ints
    """All in order, or of more than MAX_LISTED, those that the run has called."""
    asked: _Ints
    used: _Ints
    late: _Ints
    failures: _Ints
    rounds_waited: _Ints
    waited_seconds: _Floats
    profiled: str
    """The kind of call that the profiles are of: "train", or all in a run without training."""
    calls: _Ints
    busy_seconds: _Floats
    mean_seconds: _Floats
    cpu_load: _Floats
    gpu_load: _Floats
    peak_ram_bytes: _Floats
    peak_vram_bytes: _Floats


def take_census(run: Run) -> Census:
    """Count and sum."""
    is_training = run.calls.in_category("train")
    calls = run.calls.rows[is_training] if is_training.any() else run.calls.rows
    waits = [line for line in run.rounds if line.straggler is not None]
    asked, used, late, failed, stragglers = (
        _array(chain.from_iterable(line.clients for line in run.rounds)),
        _array(chain.from_iterable(run.used)),
        _array(chain.from_iterable(line.late for line in run.rounds)),
        _array(failure.client for failure in run.lost_calls),
        _array(line.straggler or 0 for line in waits),
    )
    everyone = np.arange(run.clients if run.clients <= MAX_LISTED else 0)
    clients = np.unique(
        np.concatenate([everyone, asked, used, late, failed, stragglers, calls["client"]])
    )
    caller = clients.searchsorted(calls["client"])

    def total(owners: _Ints, weights: Any = None) -> Any:
        return np.bincount(clients.searchsorted(owners), weights, len(clients))

    def mean(key: str) -> Any:
        is_known = ~np.isnan(calls[key])
        owners, size = caller[is_known], len(clients)
        with np.errstate(invalid="ignore"):
            return np.bincount(owners, calls[key][is_known], size) / np.bincount(owners, None, size)

    def peak(key: str) -> _Floats:
        peaks = np.full(len(clients), np.nan)
        np.fmax.at(peaks, caller, calls[key].astype(float))
        return peaks

    return Census(
        clients=clients,
        asked=total(asked),
        used=total(used),
        late=total(late),
        failures=total(failed),
        rounds_waited=total(stragglers),
        waited_seconds=total(stragglers, [line.straggler_seconds or 0 for line in waits]),
        profiled="train" if is_training.any() else "",
        calls=np.bincount(caller, None, len(clients)),
        busy_seconds=total(calls["client"], calls["wall_seconds"]),
        mean_seconds=mean("wall_seconds"),
        cpu_load=mean("cpu_load"),
        gpu_load=mean("gpu_load"),
        peak_ram_bytes=peak("peak_ram_bytes"),
        peak_vram_bytes=peak("peak_vram_bytes"),
    )


def _array(clients: Iterable[int]) -> _Ints:
    return np.fromiter(clients, np.int64)
