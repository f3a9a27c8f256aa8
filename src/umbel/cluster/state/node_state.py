"""What a running node knows about its run: the term, the last round, and how the run ended."""

from collections.abc import Mapping
from typing import Any

from umbel.cluster.state.manifest import ClusterManifest, completed_run_differs
from umbel.cluster.state.records import NodeView, RunEnding, Term
from umbel.cluster.state.reporter import NodeReporter
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.cluster.tasks import ChangeSignal
from umbel.runs.events import Round, from_record

_SYNCED_FIELDS = {"term", "ending", "informed"}  # a change to these must survive a power cut
_UNSTORED_FIELDS = {"is_aggregator": False, "waiting": None}  # true only of a running process


class NodeState:
    """Holds the node's `NodeView`, and keeps it in `status.json`.

    The same fact may arrive from the key-value store and from several nodes' gossip, in any order,
    so each `observe_` method ignores what is stale or known already. All of a node's tasks run on
    one thread, so there is no lock.
    """

    def __init__(
        self,
        manifest: ClusterManifest,
        run_folder: NodeRunFolder,
        reporter: NodeReporter,
        *,
        is_voter: bool,
        retry: bool,
    ) -> None:
        self.manifest = manifest
        self.view = NodeView(manifest=manifest)
        self.changes = ChangeSignal()
        self.is_standing = False
        """Whether this node takes orders."""
        self.fault: str | None = None
        """Why a standing node cannot take part in its run."""
        self._run_folder = run_folder
        self._reporter = reporter
        self._retry = retry
        self._ending_epochs: dict[str, int] = {}
        """For each node that has said that it knows of an ending, the epoch of that ending."""
        self._retried_epoch: int | None = None
        """The last epoch whose failure --retry overrides; None until the node can tell."""
        if stored := run_folder.read_view():
            self._restore(stored, is_voter=is_voter)

    @property
    def epoch(self) -> int:
        """The highest epoch that this node has seen. It ignores anything from a lower one."""
        return self.view.term.epoch if self.view.term else 0

    @property
    def is_private(self) -> bool:
        """Whether the run is known to use differential privacy, on this node or on another."""
        return self._run_folder.is_private

    def update(self, **fields: Any) -> None:
        """Change fields of the view, store it, and wake the tasks that wait for a change."""
        changed = {name for name, value in fields.items() if getattr(self.view, name) != value}
        if changed:
            self._set_view(self.view.model_copy(update=fields))
            if changed - _UNSTORED_FIELDS.keys():
                stored = self.view.model_copy(update=_UNSTORED_FIELDS)
                self._run_folder.write_view(stored, sync=bool(changed & _SYNCED_FIELDS))
            self.changes.notify()

    def observe_term(self, term: Term | None) -> None:
        """Learn that a node has been elected leader."""
        if term and term.epoch > self.epoch:
            self.update(term=term)
            self._reporter.log("term", term.model_dump())
            self._reporter.notice(f"{term.reason} (epoch {term.epoch})")

    def observe_round(
        self, number: int, finished: Mapping[str, Any] | None, **logged: object
    ) -> None:
        """Learn that a round is committed. `finished` has the fields of its `Round`."""
        if number > self.view.round and finished:
            self.update(round=number, finished=finished)
            self._reporter.log("round", {**finished, **logged})
            self._reporter.observer.round_ended(from_record(Round, finished))

    def observe_ending(self, ending: RunEnding | None) -> None:
        """Learn that the run has ended. With --retry, the failure being retried is ignored."""
        if not ending or self.view.ending or ending.epoch < self.epoch:
            return
        if ending.error and self._retry:
            if self._retried_epoch is None:
                self._retried_epoch = 0 if ending.is_retried else ending.epoch
            if ending.epoch <= self._retried_epoch:
                return
        self.update(ending=ending, round=ending.round, informed=())
        self._reporter.log("end", ending.model_dump())
        for name, epoch in self._ending_epochs.items():
            self.observe_informed(name, epoch)

    def observe_informed(self, name: str, epoch: int) -> None:
        """Learn that a node knows of the ending of `epoch`, perhaps before this node does."""
        self._ending_epochs[name] = epoch
        if self.view.ending and self.view.ending.epoch == epoch:
            self.update(informed=tuple(sorted({*self.view.informed, name})))

    def observe_privacy(self) -> None:
        """Learn of differential privacy, which a client may be the only one to use."""
        self._run_folder.mark_private()

    def joined_term(self, epoch: int) -> None:
        """Note that this process works in a term, so --retry cannot mean that term's failure."""
        if self._retried_epoch is None:
            self._retried_epoch = epoch - 1

    def _set_view(self, view: NodeView) -> None:
        self.view = view
        self._reporter.round = view.round

    def _restore(self, stored: NodeView, *, is_voter: bool) -> None:
        """Start from the view that an earlier process of this node has stored."""
        ending, theirs = stored.ending, stored.manifest.migrated_for(self.manifest)
        is_same = theirs.app_digest == self.manifest.app_digest and (
            theirs.digest == self.manifest.digest or not is_voter
        )
        if ending and not ending.error and not is_same:
            raise completed_run_differs(self.manifest, theirs, with_rules=is_voter)
        if ending and ending.error and (self._retry or not is_same):
            self._retried_epoch = ending.epoch
            stored = stored.model_copy(update={"ending": None, "informed": ()})
        self._set_view(stored.model_copy(update={"manifest": self.manifest}))
