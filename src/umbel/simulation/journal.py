"""Records a run's events in its folder, and passes them on to the observer."""

from dataclasses import asdict

from umbel.runs.events import Failure, Notice, OwnLoop, Progress, Replay, Round, Start
from umbel.runs.folder import RunFolder
from umbel.simulation.observer import Observer

Event = Start | Progress | Round | Replay | Failure | Notice | OwnLoop


class Journal:
    """A resumed app runs from its top again, so what it did up to `resumed_round` comes twice."""

    def __init__(self, folder: RunFolder, observer: Observer, resumed_round: int) -> None:
        self.rounds: list[Round] = []
        self._folder = folder
        self._observer = observer
        self._resumed_round = resumed_round
        self._written = {e.get("round") for e in folder.events() if e.get("event") == "round"}

    def take(self, event: Event) -> None:
        """Handle one event."""
        match event:
            case Start():
                self._observer.started(event)
            case Progress():
                self._observer.progressed(event)
            case Replay():
                for finished in event.rounds:
                    self._add(finished)
            case Round():
                self._add(event)
                if event.round > self._resumed_round:
                    self._observer.round_ended(event)
            case Failure() if not self._resumed_round or event.round > self._resumed_round:
                self._folder.add_event("failure", asdict(event))
                self._observer.client_failed(event)
            case Notice():
                self._observer.noticed(event)
                self._folder.add_event("notice", asdict(event))
            case OwnLoop():
                self._folder.add_event("own_loop", {})

    def _add(self, finished: Round) -> None:
        self.rounds.append(finished)
        if finished.round not in self._written:  # a run may be killed between commit and event
            self._folder.add_event("round", asdict(finished))
