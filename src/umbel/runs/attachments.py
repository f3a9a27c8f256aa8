"""Large rows of a checkpoint's tables, each in a file of its own that the run also works from.

A row is written once, when it changes. A commit then only syncs the file and names it.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from umbel.runs.blobs import Blobs, Document
from umbel.runs.disk import sync_directory, writing

ATTACHMENTS_FOLDER = "rows"
"""Inside the checkpoints' folder."""


@dataclass(frozen=True, eq=False)
class Attachment:
    """A stored row. Its file lasts while this object does, or while a checkpoint names it."""

    name: str
    path: Path

    def read(self) -> Document:
        """Load the row."""
        with self.path.open("rb") as file:
            return Document.read(file)


class Attachments:
    """The attachments in the folder of one run's checkpoints. Thread-safe."""

    def __init__(self, checkpoints: Path) -> None:
        self._directory = checkpoints / ATTACHMENTS_FOLDER
        self._blobs = Blobs(self._directory)
        self._lock = threading.RLock()
        self._in_use: weakref.WeakValueDictionary[str, Attachment] = weakref.WeakValueDictionary()
        self._dropped: deque[str] = deque()
        self._committed: set[str] = set()

    def put(self, row: Document) -> Attachment:
        """Store a row, unless it is stored already. The file is not yet synced."""
        name = row.sha256()
        with self._lock, writing(self._directory):
            self._delete_dropped()
            is_known = name in self._in_use or name in self._committed
            if not (is_known and self._blobs.path(name).exists()):  # a crash may have left a part
                self._directory.parent.mkdir(mode=0o700, exist_ok=True)
                self._directory.mkdir(exist_ok=True)
                row.write(self._blobs.path(name))
            return self.open(name)

    def open(self, name: str) -> Attachment:
        """Take up a row that a checkpoint names."""
        with self._lock:
            if not (attachment := self._in_use.get(name)):
                attachment = self._in_use[name] = Attachment(name, self._blobs.path(name))
                weakref.finalize(attachment, self._dropped.append, name).atexit = False
            return attachment

    def sync(self, attachments: Iterable[Attachment]) -> None:
        """Make these rows survive a power cut, and keep them until `keep_only` lets them go."""
        with self._lock:
            new = {one.name: one.path for one in attachments if one.name not in self._committed}
            self._committed.update(new)
        for path in new.values():
            with writing(path), path.open("rb") as file:
                os.fsync(file.fileno())
        if new:
            sync_directory(self._directory)

    def keep_only(self, committed: set[str]) -> None:
        """Delete the rows that are not in use, except these, which the checkpoints name."""
        with self._lock:
            self._committed = committed
            if self._directory.exists():
                self._blobs.keep_only(committed | set(self._in_use))

    def _delete_dropped(self) -> None:
        while self._dropped:
            if (
                name := self._dropped.popleft()
            ) not in self._in_use and name not in self._committed:
                self._blobs.path(name).unlink(missing_ok=True)
