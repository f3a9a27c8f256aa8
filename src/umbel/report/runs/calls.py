"""The profiles of a run's calls, as one array: there may be millions."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NotRequired

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter
from typing_extensions import TypedDict  # pydantic takes that of `typing` from Python 3.12 on

from umbel.report.runs.records import Amount, Count, read_lines

_ROW = np.dtype(
    [
        *((name, "i8") for name in ("round", "client")),
        *((name, "i4") for name in ("message_type", "outcome", "worker", "group")),
        *((name, "f8") for name in ("started", "wall_seconds")),
        *((name, "f4") for name in ("cpu_load", "peak_ram_bytes", "gpu_load", "peak_vram_bytes")),
    ]
)


class _Call(TypedDict):
    round: Count
    client: Count
    message_type: str
    outcome: str
    worker: Count
    started: Amount
    wall_seconds: Amount
    cpu_load: Amount
    peak_ram_bytes: Amount
    gpu_load: NotRequired[Amount | None]
    peak_vram_bytes: NotRequired[Amount | None]
    machine: NotRequired[str | None]
    gpu: NotRequired[Count | None]
    group: NotRequired[Count | None]


@dataclass(frozen=True, slots=True)
class Calls:
    """A row for each call. Its message type, outcome and worker are indexes into the lists."""

    rows: NDArray[Any]
    message_types: list[str]
    outcomes: list[str]
    workers: list[tuple[str, int]]
    """The machine, if it has a name, and the worker's number."""

    @property
    def is_ok(self) -> NDArray[np.bool_]:
        """Which calls gave a reply."""
        return self._where("outcome", self.outcomes, lambda outcome: outcome == "ok")

    def in_category(self, name: str) -> NDArray[np.bool_]:
        """Which calls are of a kind, such as "train", that "train.fast" is of too."""
        return self._where("message_type", self.message_types, lambda t: t.split(".")[0] == name)

    def _where(self, key: str, words: list[str], test: Callable[[str], bool]) -> NDArray[np.bool_]:
        return np.isin(self.rows[key], [index for index, word in enumerate(words) if test(word)])


NO_CALLS = Calls(np.empty(0, _ROW), [], [], [])


def read_calls(file: Path, remarks: list[str]) -> Calls:
    """Read `profiles.jsonl`, as far as it has been written."""
    types, outcomes, workers = (defaultdict[Any, int](count().__next__) for _ in range(3))
    rows = (
        (
            call["round"],
            call["client"],
            types[call["message_type"]],
            outcomes[call["outcome"]],
            workers[call.get("machine") or "", call["worker"]],
            min(call.get("group") or 1, 2**31 - 1),
            call["started"],
            call["wall_seconds"],
            call["cpu_load"],
            call["peak_ram_bytes"],
            call.get("gpu_load"),
            call.get("peak_vram_bytes"),
        )
        for call in read_lines(file, TypeAdapter(_Call).validator.validate_json, remarks)
    )
    return Calls(np.fromiter(rows, _ROW), list(types), list(outcomes), list(workers))
