"""The files that a node keeps of one run. docs/cluster-files.md describes the format."""

import itertools
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from umbel.cluster.state.records import VIEW_FORMAT_VERSION, NodeView
from umbel.errors import InputError
from umbel.files import RECORD
from umbel.formats import check_format, read_json
from umbel.runs.disk import PARTIAL_SUFFIX, sync_directory, write_atomically, writing
from umbel.runs.folder import RunFolder


class NodeRunFolder:
    """The folder `runs/NAME` in a node's folder."""

    def __init__(self, node: Path, run: str) -> None:
        self.path = node / "runs" / run
        self.blobs = self.path / "checkpoints"
        self.states = self.path / "states"
        self.replies = self.path / "replies"
        self.spool = self.path / "spool"
        self.incoming = self.path / "incoming"
        self.weights = RunFolder(self.path).weights_path
        self._view = self.path / "status.json"
        self._private = self.path / "private"
        self._numbers = itertools.count()

    @classmethod
    def all(cls, node: Path) -> list[Self]:
        """The folders of the runs that a node has taken part in, the oldest first."""
        files = sorted(node.glob("runs/*/status.json"), key=lambda file: file.stat().st_mtime_ns)
        return [cls(node, file.parent.name) for file in files]

    @classmethod
    def latest(cls, node: Path) -> Self | None:
        """The folder of the run that a node took part in last, if any."""
        return next(reversed(cls.all(node)), None)

    @property
    def is_private(self) -> bool:
        """Whether the run is known to use differential privacy."""
        return self._private.exists()

    def mark_private(self) -> None:
        """Record that the app uses differential privacy, so that more rounds need confirming."""
        if not self.is_private:
            with writing(self._private):
                self._private.touch()
                sync_directory(self.path)

    def prepare(self) -> None:
        """Create the folders, and remove the messages that an earlier process left in the spool."""
        self.clear_spool()
        with writing(self.path):
            folders = self.blobs, self.states, self.replies, self.spool, self.incoming
            for directory in (self.path.parent, self.path, *folders):
                directory.mkdir(mode=0o700, exist_ok=True)

    def clear_spool(self) -> None:
        """Remove the spool, which holds messages and blobs only while they are in transit."""
        shutil.rmtree(self.spool, ignore_errors=True)

    def clear_incoming(self) -> None:
        """Remove the partial downloads, which unlike the spool outlast a restart."""
        shutil.rmtree(self.incoming, ignore_errors=True)

    def clear_replies(self) -> None:
        """Remove the replies that were kept in case a new leader would repeat their calls."""
        shutil.rmtree(self.replies, ignore_errors=True)

    def new_spool_file(self, owner: str = "node") -> Path:
        """An unused path in the spool. A file of the owner "term" is deleted when the term ends."""
        return self.spool / f"{owner}-{next(self._numbers)}"

    def add_event(self, name: str, fields: Mapping[str, object]) -> None:
        """Append an event to `events.jsonl`."""
        RunFolder(self.path).add_event(name, fields)

    def read_view(self) -> NodeView | None:
        """The stored view, or None. Damage is no error: the other nodes can tell it all again."""
        try:
            fields = read_json(self._view, RECORD)
        except (InputError, ValueError):
            return None
        with suppress(ValueError, KeyError, TypeError):
            check_format(fields["format"], VIEW_FORMAT_VERSION, self._view)
            return NodeView.model_validate(fields)
        return None

    def amend_view(self, view: NodeView) -> None:
        """Replace the view of an earlier run, which must not become the `latest` by that."""
        if view != self.read_view():
            with writing(self._view):
                times = self._view.stat()
                self.write_view(view, sync=True)
                os.utime(self._view, ns=(times.st_atime_ns, times.st_mtime_ns))

    def write_view(self, view: NodeView, *, sync: bool) -> None:
        """Replace the stored view atomically. With `sync`, it also survives a power cut."""
        if sync:
            write_atomically(self._view, [view.encode()])
            return
        with writing(self._view):
            (partial := self._view.with_suffix(PARTIAL_SUFFIX)).write_bytes(view.encode())
            partial.replace(self._view)
