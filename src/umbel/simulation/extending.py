"""Decides whether a run may go on with a run config that asks for more rounds.

The name of a key does not tell whether it gives the rounds. So the app is started with the new run
config in a trial, which writes only to a scratch folder. Its last loop must ask for more rounds
than before, and must come to the same checkpoint when it does its last committed round again.
"""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, Self

from umbel.errors import InputError
from umbel.runs.borrowing import WEIGHTS
from umbel.runs.disk import writing
from umbel.runs.events import Notice, Progress
from umbel.runs.extension import ENDS_EARLY
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.simulation.redo import (
    Digests,
    RedoDiffersError,
    ResumePoint,
    TrialEndedError,
    compare_redos,
)
from umbel.simulation.resuming import cut_back
from umbel.units import format_some


class ExtensionTrial:
    """The trial of the extension that `point` asks for. Use it as a context manager.

    Run an engine with its `folder`, `observer` and `point`, and give `conclude` how that has ended.
    """

    def __init__(self, run_folder: RunFolder, point: ResumePoint, observer: Observer) -> None:
        assert point.extension is not None
        self._run_folder = run_folder
        self._resume_point = point
        self._extension = point.extension
        self._first_redo: Digests | None = None
        self.observer = _TrialObserver(observer)
        self.point = replace(point, last=point.extension.last, notices=())
        text = f"{point.extension.change}; checking that this only adds rounds"
        observer.noticed(Notice(round=point.round, text=text, is_warning=False))

    def __enter__(self) -> Self:
        with writing(Path(tempfile.gettempdir())):
            self._scratch = tempfile.TemporaryDirectory(prefix="umbel-trial-")
            self.folder, real = RunFolder(Path(self._scratch.name)), self._run_folder
            # A link for each file, since the engine adds and deletes clients' states in there.
            shutil.copytree(
                real.checkpoints_path, self.folder.checkpoints_path, copy_function=os.symlink
            )
            for path in filter(Path.exists, [real.manifest_path, real.calibration_path]):
                shutil.copy(path, self.folder.path)
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()

    def conclude(self, end: RedoDiffersError | None) -> ResumePoint | None:
        """Return the point from which the run goes on, or None if the trial must be run again.

        Args:
            end: What has ended the trial's engine, or None if the app has run to its end.

        Raises:
            InputError: The result would not be that of a longer run. The folder is untouched.
        """
        if end is None:
            self._refuse(ENDS_EARLY)
        if isinstance(end, TrialEndedError):
            if end.refusal:
                self._refuse(end.refusal, can_force=end.can_force)
        elif self._first_redo is None:
            self._first_redo = end.redone
            return None
        else:
            self._judge(*compare_redos(self._first_redo, end))
        return self._accept(end.rounds)

    @property
    def _checked_round(self) -> int:
        return self.point.round + self.point.is_trained

    def _judge(self, missed: list[str], erratic: list[str]) -> None:
        """State that varies by itself, as a time does, does not count against the extension."""
        if WEIGHTS in erratic:
            self._refuse(
                f"each run of round {self._checked_round} gives other weights, so Umbel cannot "
                "check whether they depend on the number of rounds",
                can_force=True,
            )
        if missed:
            what = "weights" if WEIGHTS in missed else f"values in {format_some(missed)}"
            self._refuse(
                f"round {self._checked_round} then gives other {what}: the rounds depend on their "
                "number, as with a schedule, or the app has state that its checkpoints lack"
            )

    def _refuse(self, reason: str, *, can_force: bool = False) -> NoReturn:
        force = ", or add --force to extend this one unchecked" if can_force else ""
        raise InputError(
            f"cannot resume {self._run_folder.path}: {self._extension.change}, but {reason}; "
            f"start a new run{force}"
        )

    def _accept(self, rounds: int) -> ResumePoint:
        extension, point = self._extension, self._resume_point
        extended = {"extended": {"call": extension.last.call, "rounds": rounds}}
        cut_back(self._run_folder, point, extension.obsolete, {**extension.manifest, **extended})
        text = (
            "the run is extended unchecked because of --force, so it may differ from a longer one"
            if extension.is_forced
            else f"the run is extended. Only round {self._checked_round} was checked: if an "
            "earlier one depends on the number of rounds, the result differs from a longer run's"
        )
        notice = Notice(round=point.round, text=text, is_warning=extension.is_forced)
        return replace(point, extension=None, notices=(*point.notices, notice))


class _TrialObserver(Observer):
    """Shows only a trial's progress, since the run that follows says and prints the same again."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def progressed(self, progress: Progress) -> None:
        self._observer.progressed(progress)

    def printed(self, text: str) -> None:
        """Notices and failures end here too."""
