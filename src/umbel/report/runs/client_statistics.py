"""Statistics of each client, summed over a run."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import Floats
from umbel.report.runs.run import RunData

MAX_LISTED = 200_000
_Ints = NDArray[np.int64]


@dataclass(frozen=True, slots=True, kw_only=True)
class ClientStatistics:
    """Arrays with an entry for each of `clients`. NaN is a value that was not measured."""

    clients: _Ints
    """All partition ids in order, or above MAX_LISTED only those that the run has called."""
    asked: _Ints
    used: _Ints
    late: _Ints
    failures: _Ints
    rounds_waited: _Ints
    """The number of rounds whose training ended with this client's reply."""
    waited_seconds: Floats
    is_training_only: bool
    """Whether the fields below cover only training. Without any, they cover all calls."""
    calls: _Ints
    busy_seconds: Floats
    mean_seconds: Floats
    cpu_load: Floats
    gpu_load: Floats
    peak_ram_bytes: Floats
    peak_vram_bytes: Floats


def client_statistics(run: RunData) -> ClientStatistics:
    """Sum a run's rounds, failures and profiles by client."""
    is_training = run.calls.in_category("train")
    calls = run.calls.rows[is_training] if is_training.any() else run.calls.rows
    waits = [line for line in run.rounds if line.straggler is not None]
    asked, used, late, failed, stragglers = (
        _array(chain.from_iterable(line.clients for line in run.rounds)),
        _array(chain.from_iterable(line.participants for line in run.rounds)),
        _array(chain.from_iterable(line.late for line in run.rounds)),
        _array(failure.client for failure in run.failed_calls),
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

    def peak(key: str) -> Floats:
        peaks = np.full(len(clients), np.nan)
        np.fmax.at(peaks, caller, calls[key].astype(float))
        return peaks

    return ClientStatistics(
        clients=clients,
        asked=total(asked),
        used=total(used),
        late=total(late),
        failures=total(failed),
        rounds_waited=total(stragglers),
        waited_seconds=total(stragglers, [line.straggler_seconds or 0 for line in waits]),
        is_training_only=bool(is_training.any()),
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
