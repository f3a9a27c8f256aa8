"""Records a run's events in its folder, and passes them on to the observer."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

from umbel.runs.events import (
    ClientFiles,
    Failure,
    Notice,
    OwnLoop,
    Progress,
    Replay,
    Round,
    Start,
)
from umbel.runs.folder import RunFolder
from umbel.runs.observer import Observer
from umbel.simulation import client_files
from umbel.simulation.redo import ResumePoint
from umbel.simulation.time.latency_log import LatencyLog

if TYPE_CHECKING:
    from umbel.fleet.fleet import Fleet

Event = Start | Progress | Round | Replay | Failure | Notice | OwnLoop | ClientFiles


class EventLog:
    """A resumed app repeats its events up to its resume point, and those are not logged again.

    With `has_started`, an earlier engine has told the observer of the run's start.
    """

    def __init__(
        self,
        folder: RunFolder,
        observer: Observer,
        point: ResumePoint,
        fleet: "Fleet | None",
        *,
        has_started: bool,
    ) -> None:
        self.rounds: list[Round] = []
        self._folder = folder
        self._observer = observer
        self._point = point
        self._has_started = has_started
        self._latencies = LatencyLog(fleet) if fleet and fleet.changes else None
        self._files = client_files.RecordedFiles(folder)
        self._written = {_key(event.get("event"), event) for event in folder.events()}

    def take(self, event: Event) -> None:
        """Log one event, and tell the observer of it."""
        match event:
            case Start() if not self._has_started:
                self._observer.started(event)
            case Progress():
                self._observer.progressed(event)
            case Replay():
                self._add(*event.rounds)
            case Round():
                self._add(event)
                if event.round > self._point.round:
                    self._observer.round_ended(event)
            case Failure() if not self._point.has_record_of(event.round, event.message_type):
                self._folder.add_event("failure", asdict(event))
                self._observer.client_failed(event)
            case Notice():
                self._observer.noticed(event)
                self._write_once("notice", asdict(event))
            case OwnLoop():
                self._write_once("own_loop", {})
            case ClientFiles():
                self._add_files(event)

    def _add_files(self, event: ClientFiles) -> None:
        if not self._files.has(event):
            self._folder.add_event(client_files.EVENT, asdict(event))
        point = self._point
        if point.last and not point.recomputes and event.round <= point.round + point.is_trained:
            self._files.check_redo(event)

    def _add(self, *rounds: Round) -> None:
        for finished in rounds:
            self.rounds.append(finished)
            if self._latencies and (table := self._latencies.change_in(finished)):
                self._write_once("latency", table)
            self._write_once("round", asdict(finished))  # it may be committed but not yet logged

    def _write_once(self, name: str, fields: Mapping[str, object]) -> None:
        if _key(name, fields) not in self._written:
            self._folder.add_event(name, fields)


def _key(name: object, fields: Mapping[str, object]) -> tuple[object, ...]:
    return name, fields.get("round"), fields.get("text")
