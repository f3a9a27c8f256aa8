"""Reads the profiles of a run's calls into one array, because there may be millions."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NotRequired

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

from umbel.report.runs.readers.events import Amount, Count, read_lines

_ROW = np.dtype(
    [
        *((name, "i8") for name in ("round", "client")),
        *((name, "i4") for name in ("message_type", "outcome", "worker", "group")),
        *((name, "f8") for name in ("started", "wall_seconds")),
        *((name, "f4") for name in ("cpu_load", "peak_ram_bytes", "gpu_load", "peak_vram_bytes")),
    ]
)


class _ProfileLine(TypedDict):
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
class CallTable:
    """A row for each call. Its message type, outcome and worker are indexes into the lists."""

    rows: NDArray[Any]
    message_types: list[str]
    outcomes: list[str]
    workers: list[tuple[str, int]]
    """Each worker's machine, or "" if that has no name, and its number."""

    @property
    def is_ok(self) -> NDArray[np.bool_]:
        """A mask of the calls that gave a reply."""
        return self._where("outcome", self.outcomes, lambda outcome: outcome == "ok")

    def in_category(self, name: str) -> NDArray[np.bool_]:
        """Return a mask of the calls in a category. "train" includes "train.fast"."""
        return self._where("message_type", self.message_types, lambda t: t.split(".")[0] == name)

    def _where(self, key: str, words: list[str], test: Callable[[str], bool]) -> NDArray[np.bool_]:
        return np.isin(self.rows[key], [index for index, word in enumerate(words) if test(word)])


NO_CALLS = CallTable(np.empty(0, _ROW), [], [], [])


def read_calls(file: Path, remarks: list[str]) -> CallTable:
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
        for call in read_lines(file, TypeAdapter(_ProfileLine).validator.validate_json, remarks)
    )
    return CallTable(np.fromiter(rows, _ROW), list(types), list(outcomes), list(workers))
