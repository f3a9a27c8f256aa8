"""Decides whether a run may go on with a run config that asks for more rounds.

The name of a key does not tell whether it gives the rounds. So the app is started with the new run
config in a trial, which writes only to a scratch folder. Its last loop must ask for more rounds
than before, and must come to the same checkpoint when it does its last committed round again.
"""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from umbel.errors import InputError
from umbel.runs.borrowing import WEIGHTS
from umbel.runs.disk import writing
from umbel.runs.events import Notice, Progress
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.simulation.redo import RedoDiffersError, ResumePoint, TrialEndedError, compare_redos
from umbel.simulation.resuming import cut_back
from umbel.units import format_some

RunEngine = Callable[[RunFolder, Observer, ResumePoint], object]
"""Runs one engine to its end, in a folder."""

_NEW_RUN = "start a new run"
_OR_FORCE = f"{_NEW_RUN}, or add --force to extend this one unchecked"


def extend(
    folder: RunFolder, point: ResumePoint, observer: Observer, run_engine: RunEngine
) -> ResumePoint:
    """Try out the extension that `point` asks for. If it passes, make the folder ready for it.

    Raises:
        InputError: The result would not be that of a longer run. The folder is then as it was.
    """
    extension = point.extension
    assert extension is not None
    text = f"{extension.change}; checking that this only adds rounds"
    observer.noticed(Notice(round=point.round, text=text, is_warning=False))
    with tempfile.TemporaryDirectory(prefix="umbel-trial-") as directory:
        scratch = RunFolder(Path(directory))
        with writing(scratch.path):
            scratch.checkpoints_path.symlink_to(folder.checkpoints_path)
            for path in filter(Path.exists, [folder.manifest_path, folder.calibration_path]):
                shutil.copy(path, scratch.path)
        trial = replace(point, last=extension.last, notices=())
        end = _try_out(lambda: run_engine(scratch, _TrialObserver(observer), trial), point)
    if end.refusal:
        advice = _OR_FORCE if end.can_force else _NEW_RUN
        raise InputError(
            f"cannot resume {folder.path}: {extension.change}, but {end.refusal}; {advice}"
        )
    extended = {"call": extension.last.call, "rounds": end.rounds}
    cut_back(folder, point, extension.obsolete, {**extension.manifest, "extended": extended})
    number = point.round + point.is_trained
    text = (
        "the run is extended unchecked because of --force, so it may differ from a longer one"
        if extension.is_forced
        else f"the run is extended. Only round {number} was checked: it does not depend on the "
        "number of rounds. If an earlier one does, the result differs from a longer run's"
    )
    notice = Notice(round=point.round, text=text, is_warning=extension.is_forced)
    return replace(point, extension=None, notices=(*point.notices, notice))


def _try_out(run_trial: Callable[[], object], point: ResumePoint) -> TrialEndedError:
    """Run the trial, and once more if its redo differs. Returns how it has come out."""
    redos: list[RedoDiffersError] = []
    while len(redos) < 2:
        try:
            run_trial()
        except TrialEndedError as end:
            return end
        except RedoDiffersError as redo:
            redos.append(redo)
        else:
            return TrialEndedError("the app then ends before its last loop")
    missed, erratic = compare_redos(redos[0].redone, redos[1])
    number = point.round + point.is_trained
    if WEIGHTS in erratic:
        return TrialEndedError(
            f"each run of round {number} gives other weights, so Umbel cannot check whether they "
            "depend on the number of rounds",
            can_force=True,
        )
    if missed:
        what = "weights" if WEIGHTS in missed else f"values in {format_some(missed)}"
        return TrialEndedError(
            f"round {number} then gives other {what}: the rounds depend on their number, as with "
            "a schedule, or the app has state that its checkpoints lack"
        )
    end = TrialEndedError()
    end.rounds = redos[1].rounds
    return end


class _TrialObserver(Observer):
    """Shows only a trial's progress, since the run that follows says and prints the same again."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def progressed(self, progress: Progress) -> None:
        self._observer.progressed(progress)

    def printed(self, text: str) -> None:
        """Notices and failures end here too."""
