"""Writes a run's metrics for TensorBoard, as they come."""

import importlib
import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from umbel.errors import RunError
from umbel.runs.disk import writing
from umbel.runs.events import Failure, Notice, Progress, Round, Start
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer

_BY_TIME = "by simulated ms"
_FILE = "events.out.tfevents.umbel"


@contextmanager
def with_tensorboard(folder: RunFolder, observer: Observer, *, enabled: bool) -> Iterator[Observer]:
    """Yield an observer that is as good as this one, and if `enabled` writes the metrics too."""
    if not enabled:
        yield observer
        return
    board = _TensorBoardObserver(folder, observer)
    try:
        yield board
        if not board.has_file:  # no round has been run, as when the run was complete already
            board.write_recorded_rounds()
    finally:
        with suppress(RunError):  # each round has been flushed, or has raised this before
            board.close()


class _TensorBoardObserver(Observer):
    """Keeps one file of events that agrees with the folder's `events.jsonl`.

    A resume may take rounds back, and TensorBoard can only drop the steps above one number, while
    there are two kinds of step here. So the file is written again, in place. Each round then has
    the same offset as before, and a TensorBoard that is running reads on from where it was.
    """

    def __init__(self, folder: RunFolder, observer: Observer) -> None:
        self._folder = folder
        self._directory = folder.tensorboard_path
        self._observer = observer
        self._writer: Any = None
        self._round = 0
        self._seconds: float | None = None
        self._moved_bytes = 0

    @property
    def has_file(self) -> bool:
        return self._writer is not None

    def round_ended(self, finished: Round) -> None:
        if self._writer and finished.round == self._round + 1:
            self._add(asdict(finished), time.time())
        else:
            self.write_recorded_rounds()  # this one is among them
        self._observer.round_ended(finished)

    def write_recorded_rounds(self) -> None:
        """Write the file anew, with all rounds that the run folder has."""
        _import_tensorboardx()
        from tensorboardX.record_writer import RecordWriter

        self.close()
        records = [e for e in self._folder.events() if e.get("event") == "round"]
        at = time.time() - sum(record.get("wall_seconds", 0) for record in records)
        with writing(self._directory):
            self._directory.mkdir(exist_ok=True)
            self._writer = RecordWriter(str(self._directory / _FILE))
        self._write(wall_time=at, file_version="brain.Event:2")
        self._round = self._moved_bytes = 0
        is_timed = any(record.get("simulated_seconds") is not None for record in records)
        self._seconds = 0.0 if is_timed else None
        for record in records:
            at += record.get("wall_seconds", 0)
            self._add(record, at)

    def close(self) -> None:
        if writer := self._writer:
            self._writer = None
            with writing(self._directory):
                writer.close()

    def _add(self, record: Mapping[str, Any], at: float) -> None:
        """Write one round. The evaluation of the first weights has only metrics."""
        if initial := record.get("initial_metrics"):
            self._add({"metrics": {"server": initial}}, at - record.get("wall_seconds", 0))
        self._round = record.get("round", 0)
        self._moved_bytes += record.get("download_bytes", 0) + record.get("upload_bytes", 0)
        metrics = {
            f"{source}/{name}": value
            for source, values in record["metrics"].items()
            for name, value in values.items()
            if isinstance(value, int | float | None)
        }
        totals: dict[str, float | None] = {"run/moved_bytes": self._moved_bytes}
        if self._seconds is not None:
            self._seconds += record.get("simulated_seconds") or 0
            totals["run/simulated_seconds"] = self._seconds
            by_time = {f"{_BY_TIME}/{tag}": value for tag, value in metrics.items()}
            self._write(wall_time=at, step=round(self._seconds * 1000), summary=_summary(by_time))
        self._write(wall_time=at, step=self._round, summary=_summary(metrics | totals))

    def _write(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with writing(self._directory):
            self._writer.write(Event(**fields).SerializeToString())
            self._writer.flush()

    def started(self, start: Start) -> None:
        self._observer.started(start)

    def progressed(self, progress: Progress) -> None:
        self._observer.progressed(progress)

    def client_failed(self, failure: Failure) -> None:
        self._observer.client_failed(failure)

    def noticed(self, notice: Notice) -> None:
        self._observer.noticed(notice)

    def printed(self, text: str) -> None:
        self._observer.printed(text)


def _import_tensorboardx() -> None:
    """It imports PyTorch if it can, for a type hint, at a cost of seconds and hundreds of MB."""
    hides_torch = "torch" not in sys.modules
    modules: dict[str, Any] = sys.modules
    if hides_torch:
        modules["torch"] = None
    try:
        importlib.import_module("tensorboardX")
    finally:
        if hides_torch:
            del modules["torch"]


def _summary(values: Mapping[str, float | None]) -> dict[str, object]:
    """A run folder has null for what is not finite. That, and all beyond float32, becomes NaN."""
    scalars = [
        {
            "tag": tag.encode(errors="backslashreplace").decode(),
            "simple_value": float(value) if value is not None and abs(value) < 1e38 else math.nan,
        }
        for tag, value in values.items()
    ]
    return {"value": scalars}
