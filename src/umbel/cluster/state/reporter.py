"""A node's output: messages for the user, and the run's event log."""

import dataclasses
import time
from collections.abc import Mapping

from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.state.monitor import NodeMonitor
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.runs.events import Failure, Notice
from umbel.runs.observer import Observer


@dataclasses.dataclass(eq=False)
class NodeReporter:
    """Tells the observer, the monitor and `events.jsonl`. Nothing in a node reads them back."""

    folder: NodeFolder
    run_folder: NodeRunFolder
    observer: Observer
    monitor: NodeMonitor = dataclasses.field(default_factory=NodeMonitor)
    round: int = 0
    """The last committed round, with which each notice is labelled."""

    def notice(self, text: str) -> None:
        """Show the user a line of information."""
        self.observer.noticed(Notice(round=self.round, text=text, is_warning=False))

    def warn(self, text: str) -> None:
        """Show the user a warning."""
        self.monitor.record("warning", {})
        self.observer.noticed(Notice(round=self.round, text=text, is_warning=True))

    def client_failed(self, failure: Failure) -> None:
        """Show the user a call that failed, with the name of the node on which it ran."""
        self.monitor.record("call_failed", {"cause": failure.cause})
        reason = f"{self.folder.roster.names[failure.client]}: {failure.reason}"
        self.observer.client_failed(dataclasses.replace(failure, reason=reason))

    def log(self, name: str, fields: Mapping[str, object]) -> None:
        """Append an event to the log, with the time at which this node learned of it."""
        self.monitor.record(name, fields)
        self.run_folder.add_event(name, {**fields, "at": round(time.time(), 3)})
