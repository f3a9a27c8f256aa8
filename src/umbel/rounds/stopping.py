"""Stops the round loop at `--target`, and tells the user what the target is judged by."""

from umbel.errors import InputError
from umbel.rounds.tracker import RoundTracker
from umbel.runs.target import Reached, TargetProgress, read_target

_MISSING = "the target's metric is missing"


class TargetStop:
    """Says whether another round may run.

    It goes by the rounds that the tracker has reported, which include those that were restored. So
    a resumed app and a new aggregator stop where the first did, with no state of their own.
    """

    def __init__(self, target: str | None, tracker: RoundTracker) -> None:
        self._progress = TargetProgress(read_target(target)) if target else None
        self._has_given_source = bool(self._progress and self._progress.target.source)
        self._tracker = tracker
        if self._progress:
            tracker.on_round = self._progress.add

    @property
    def reached(self) -> Reached | None:
        """The round that has met the target, if one has."""
        return self._progress.reached if self._progress else None

    def allows_round(self) -> bool:
        """Return whether the run needs another round.

        Raises:
            InputError: The target's metric is a misspelling of one that the app reports.
        """
        if not (progress := self._progress):
            return True
        if progress.reached:
            return False
        if progress.is_misspelt:
            raise InputError(progress.misspelling())
        if progress.has_other_metrics_only:
            self._tracker.notify(f"so far, {progress.missing_metric()}", topic=_MISSING)
        elif progress.readings and not self._has_given_source:
            self._tracker.notify(f"--target goes by {progress.target.name}", is_warning=False)
        return True

    def begin_loop(self) -> None:
        """Warn if a loop of the app's begins after the target has been met."""
        if self.reached:
            self._tracker.notify("--target has been met, so the app's further loops run no rounds")

    def end_run(self) -> None:
        """Warn if the metric has never come."""
        if self._progress and not self._progress.readings:
            self._tracker.notify(self._progress.missing_metric(), topic=_MISSING)
