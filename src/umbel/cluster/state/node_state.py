"""What a running node knows, and the one place where news comes in."""

import dataclasses
import time
from collections.abc import Collection, Mapping
from typing import Any

from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.roster import Member, Roster, SignedRoster
from umbel.cluster.options import NodeOptions
from umbel.cluster.rpc.peer import Peer
from umbel.cluster.rpc.transfers import Transfers
from umbel.cluster.state.manifest import ClusterManifest
from umbel.cluster.state.records import NodeProfile, NodeView, RunEnding, Term
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.cluster.tasks import ChangeSignal
from umbel.errors import InputError
from umbel.runs.events import Failure, Notice, Round, from_record
from umbel.runs.observer import Observer

_LASTING = {"term", "ending", "informed"}
_PASSING = {"is_aggregator": False, "waiting": None}


class NodeState:
    """Shared by all of a node's tasks, which run on one thread."""

    def __init__(self, folder: NodeFolder, settings: NodeOptions, observer: Observer) -> None:
        self.folder = folder
        self.settings = settings
        self.observer = observer
        self.home = NodeRunFolder(folder.path, settings.run)
        self.manifest = ClusterManifest.of(settings)
        self.changes = ChangeSignal()
        self.transfers = Transfers()
        self.profile = NodeProfile()
        self.view = NodeView(manifest=self.manifest)
        self._peers: dict[int, Peer] = {}
        self._ended_epochs: dict[str, int] = {}
        self._retried_epoch: int | None = None
        """A failure of this epoch or before is what --retry has meant. None is not known yet."""
        if stored := self.home.read_view():
            self._take_up(stored)

    @property
    def me(self) -> Member:
        """This node."""
        return self.folder.me

    @property
    def roster(self) -> Roster:
        """The newest that has come."""
        return self.folder.roster

    @property
    def epoch(self) -> int:
        """The highest that has been heard of. Nothing from a lower one is heeded."""
        return self.view.term.epoch if self.view.term else 0

    def peer(self, member: Member) -> Peer:
        """The connections to a node."""
        if member.serial not in self._peers:
            listen = self.folder.listen if member == self.me else None
            at = listen and listen.from_this_machine()
            self._peers[member.serial] = Peer(member, self.folder.credentials, at)
        return self._peers[member.serial]

    async def hang_up(self, members: Collection[Member] | None = None) -> None:
        """Close the connections to some nodes, or to all."""
        for peer in list(self._peers.values()):
            if members is None or peer.member in members:
                await peer.hang_up()

    def update(self, **fields: Any) -> None:
        """Change the view, and keep it on disk."""
        changed = {name for name, value in fields.items() if getattr(self.view, name) != value}
        if changed:
            self.view = self.view.model_copy(update=fields)
            if changed - _PASSING.keys():
                stored = self.view.model_copy(update=_PASSING)
                self.home.write_view(stored, must_last=bool(changed & _LASTING))
            self.changes.notify()

    def hear_term(self, term: Term | None) -> None:
        """Take in who has the role."""
        if term and term.epoch > self.epoch:
            self.update(term=term)
            self.log("term", term.model_dump())
            self.tell(f"{term.reason} (epoch {term.epoch})")

    def hear_round(self, number: int, finished: Mapping[str, Any] | None, **more: object) -> None:
        """Take in a round that is committed."""
        if number > self.view.round and finished:
            self.update(round=number, finished=finished)
            self.log("round", {**finished, **more})
            self.observer.round_ended(from_record(Round, finished))

    def hear_ending(self, ending: RunEnding | None) -> None:
        """Take in that this very run has ended. With --retry, an earlier failure is no news."""
        if not ending or self.view.ending or ending.epoch < self.epoch:
            return
        if ending.error and self.settings.retry:
            if self._retried_epoch is None:
                self._retried_epoch = 0 if ending.is_retried else ending.epoch
            if ending.epoch <= self._retried_epoch:
                return
        self.update(ending=ending, round=ending.round, informed=())
        self.log("end", ending.model_dump())
        for name, epoch in self._ended_epochs.items():
            self.hear_informed(name, epoch)

    def hear_informed(self, name: str, epoch: int) -> None:
        """Take in that a node has the ending of this epoch. It may have had it before this one."""
        self._ended_epochs[name] = epoch
        if self.view.ending and self.view.ending.epoch == epoch:
            self.update(informed=tuple(sorted({*self.view.informed, name})))

    def took_part(self, epoch: int) -> None:
        """Note that this node has been in a term, whose failure is therefore news."""
        if self._retried_epoch is None:
            self._retried_epoch = epoch - 1

    def adopt(self, signed: SignedRoster) -> None:
        """Take in a roster. Raises `ValueError` if it is not the authority's."""
        before, partitions = set(self.roster.members), len(self.roster.names)
        if self.folder.adopt(signed):
            after = set(self.roster.members)
            for members, fate in ((before - after, "revoked"), (after - before, "added")):
                for member in sorted(members, key=lambda member: member.partition):
                    self.tell(f"{member.name} has been {fate}")
            if len(self.roster.names) != partitions:
                self.tell(f"the app's num-partitions is now {len(self.roster.names)}")
            self.changes.notify()

    def tell(self, text: str, *, is_warning: bool = False) -> None:
        """Tell the user something."""
        self.observer.noticed(Notice(round=self.view.round, text=text, is_warning=is_warning))

    def show_failure(self, failure: Failure) -> None:
        """Tell the user of a call that went wrong, with the name of its node."""
        reason = f"{self.roster.names[failure.client]}: {failure.reason}"
        self.observer.client_failed(dataclasses.replace(failure, reason=reason))

    def log(self, name: str, fields: Mapping[str, object]) -> None:
        """Record an event, with the time at which this node heard of it."""
        self.home.add_event(name, {**fields, "at": round(time.time(), 3)})

    def ended_otherwise(self, theirs: ClusterManifest) -> InputError:
        """The error for a run of this name that is complete, and was not this one."""
        there = "in that run"
        changes = self.manifest.differences(theirs, there, with_rules=self.me.is_voter)
        return InputError(
            f'the run "{self.manifest.run}" is complete, but {changes}; to train again, give '
            "every node --run with a new name"
        )

    def _take_up(self, stored: NodeView) -> None:
        ending, theirs = stored.ending, stored.manifest.migrated_for(self.manifest)
        is_same = theirs.app_digest == self.manifest.app_digest and (
            theirs.digest == self.manifest.digest or not self.me.is_voter
        )
        if ending and not ending.error and not is_same:
            raise self.ended_otherwise(theirs)
        if ending and ending.error and (self.settings.retry or not is_same):
            self._retried_epoch = ending.epoch
            stored = stored.model_copy(update={"ending": None, "informed": ()})
        self.view = stored.model_copy(update={"manifest": self.manifest})
