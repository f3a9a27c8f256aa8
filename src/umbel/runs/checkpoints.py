"""Writes, checks and loads a run's checkpoints. docs/run-folder.md describes the format.

A checkpoint is a small JSON file, its head, which names blobs by their hashes. The blobs are
written first, so the checkpoint is committed at the moment when its head is stored.

State that grows with the run, such as the clients' states, is kept in tables. A table is a stack
of layers, as in an LSM tree, so that a commit writes little more than the rows that have changed.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from umbel.files import RECORD
from umbel.formats import check_format, read_json
from umbel.runs.attachments import ATTACHMENTS_FOLDER, Attachment, Attachments
from umbel.runs.blobs import Blobs, Document
from umbel.runs.borrowing import StateWriter, read_state
from umbel.runs.disk import sync_directory, write_atomically, writing
from umbel.runs.events import Round

FORMAT_VERSION = 1

_NAME = re.compile(r"call-(\d+)-round-(\d+)(-trained)?\.json")


class Position(NamedTuple):
    """Where a checkpoint is in the run. Each loop, as a call of `start`, counts its own rounds."""

    call: int
    round: int
    is_whole: bool = True
    """Whether the round is complete. False between its training and its evaluation."""

    @property
    def file_name(self) -> str:
        """The file name of the checkpoint's head."""
        return f"call-{self.call}-round-{self.round}{'' if self.is_whole else '-trained'}.json"


class ChangedRows(NamedTuple):
    """The keys of a table's changed rows, and a function that encodes the rows of any keys."""

    keys: set[int]
    encode: Callable[[list[int]], Document]
    attached: Callable[[set[int]], Mapping[int, Attachment]] = lambda _: {}
    """Returns those of the given rows that are in files of their own, and so need no encoding."""
    sealed_rows: float = math.inf
    """A layer with so many rows is never merged again. That suits a table that only grows."""


class Snapshot(NamedTuple):
    """What is written anew at each commit, such as the weights."""

    position: Position
    run_round: int
    """The last complete round, counted over all calls."""
    state: Document
    unsaved: Callable[[], Sequence[str]]
    """Is called after the tables are written, for the names of what was left out."""


class Layer(NamedTuple):
    """Some rows of a table: those of `keys` in `rows`, in that order, and others in `attached`."""

    keys: list[int]
    rows: Document
    attached: dict[int, Attachment]


class Checkpoint(NamedTuple):
    """A loaded checkpoint. Each table is a list of layers, oldest first."""

    snapshot: Snapshot
    tables: dict[str, list[Layer]]


class _LayerIndex(NamedTuple):
    """Which rows a stored layer has."""

    keys: set[int]
    attached: dict[int, str]

    @classmethod
    def read(cls, blobs: Blobs, name: str) -> Self:
        tree = blobs.tree_of(name)
        attached = {int(key): blob for key, blob in tree.get("attached", {}).items()}
        return cls({*tree["keys"], *attached}, attached)


def _attachments_of(head: "Head", index_of: Callable[[str], _LayerIndex]) -> set[str]:
    """The names of the attachments that a checkpoint needs: those of rows that none replaces."""
    names: set[str] = set()
    for layers in (list(map(index_of, table)) for table in head.tables.values()):
        for depth, layer in enumerate(layers, 1):
            rows = layer.attached.items()
            names.update(n for key, n in rows if all(key not in up.keys for up in layers[depth:]))
    return names


@dataclass(frozen=True, slots=True, kw_only=True)
class Head:
    """The record that commits a checkpoint, by naming its blobs."""

    format: int = FORMAT_VERSION
    run_round: int
    """The last complete round, counted over all calls."""
    state: str
    tables: dict[str, list[str]]
    unsaved: Sequence[str]
    """The names of the state that could not be stored."""
    lenders: Sequence[str] = ()
    """The blobs from which the state borrows its large parts that have not changed."""
    base: str | None = None
    """The lender that is an earlier state with the same weights, if the state lacks them."""

    @property
    def blobs(self) -> list[str]:
        """The names of all blobs that this checkpoint needs."""
        layers = (name for layers in self.tables.values() for name in layers)
        return [self.state, *layers, *self.lenders]

    def write(self, path: Path) -> None:
        """Write the head to a file, with a hash of its own fields."""
        fields = {key: value for key, value in asdict(self).items() if value is not None}
        fields["sha256"] = _digest(fields)
        write_atomically(path, [json.dumps(fields, indent=2).encode()])

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Read a head from a file, or return None if the file is damaged."""
        try:
            fields = read_json(path, RECORD)
            if fields.pop("sha256") != _digest(fields):
                return None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None
        check_format(fields["format"], FORMAT_VERSION, path)
        return cls(**fields)


def _digest(fields: object) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _heads_in(directory: Path) -> Iterator[tuple[Position, Head | None]]:
    matches = (_NAME.fullmatch(path.name) for path in directory.glob("*.json"))
    for position in sorted(Position(int(m[1]), int(m[2]), not m[3]) for m in matches if m):
        yield position, Head.read(directory / position.file_name)


class Recovery(NamedTuple):
    """Where a run can resume, judged by its intact checkpoints."""

    round: int = 0
    """The last round that need not be repeated, counted over all calls."""
    unsaved: Sequence[str] = ()
    """The names of the state that the last checkpoint of any call could not store."""
    damage: Sequence[str] = ()
    """The name of a damaged file, for each checkpoint that has to be skipped."""
    obsolete: Sequence[Path] = ()
    """The heads to delete before the run resumes."""
    is_trained: bool = False
    """Whether the training of the next round is committed too."""
    positions: Sequence[Position] = ()
    """The usable checkpoints, oldest first."""


def plan_recovery(directory: Path) -> Recovery:
    """Check every checkpoint against its hashes, and find where to resume. No file is changed."""
    blobs = Blobs(directory)
    rows = Blobs(directory / ATTACHMENTS_FOLDER)
    is_intact, index_of = cache(Blobs.is_intact), cache(partial(_LayerIndex.read, blobs))

    def damaged_files(head: Head) -> list[Path]:
        return [blobs.path(name) for name in head.blobs if not is_intact(blobs, name)] or [
            rows.path(name) for name in _attachments_of(head, index_of) if not is_intact(rows, name)
        ]

    last_round, is_trained = 0, False
    unsaved: dict[int, Sequence[str]] = {}
    positions: list[Position] = []
    damage: list[str] = []
    obsolete: list[Path] = []
    for _, heads in groupby(_heads_in(directory), key=lambda item: item[0].call):
        follows_damage = bool(damage)  # an earlier call is repeated, so this one must be too
        for position, head in heads:
            path = directory / position.file_name
            broken = damaged_files(head) if head else [path]
            if follows_damage:
                obsolete.append(path)
            elif broken:
                obsolete.append(path)
                damage.append(broken[0].name)
            elif head:
                last_round, is_trained, damage = head.run_round, not position.is_whole, []
                unsaved[position.call] = head.unsaved
                positions.append(position)
    names = dict.fromkeys(name for names in unsaved.values() for name in names)
    return Recovery(last_round, list(names), damage, obsolete, is_trained, positions)


def redo_start(positions: Sequence[Position]) -> Position | None:
    """The checkpoint from which to redo the round of the last of these, or None for round 1.

    That is the end of the round before, or failing that, the oldest checkpoint of the last's call.
    """
    last = positions[-1]
    own = [position for position in positions if position.call == last.call]
    before = Position(last.call, last.round - 1)
    return None if last.round <= 1 else before if before in own else own[0]


class HeadStore(Protocol):
    """Where the heads are kept: in a folder, or in a cluster's key-value store."""

    heads: dict[Position, Head]
    unsaved_consequence: str
    """The end of the warning to the user about state that could not be stored."""

    def add(self, position: Position, head: Head, finished: Round | None) -> None:
        """Commit a checkpoint whose blobs are written. `finished` is the round that it ends."""


class _FolderHeadStore:
    """Keeps the heads as files beside the blobs, and deletes old checkpoints and their blobs."""

    unsaved_consequence = "--resume would have to compute this run again from its start"

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.heads = {position: head for position, head in _heads_in(directory) if head}

    def add(self, position: Position, head: Head, finished: Round | None) -> None:
        head.write(self._directory / position.file_name)
        sync_directory(self._directory)
        self.heads[position] = head
        for call, group in groupby(sorted(self.heads), key=lambda position: position.call):
            *older, last = group
            first_kept = redo_start([*older, last]) if call >= position.call else last
            for old in (old for old in older if first_kept and old < first_kept):
                (self._directory / old.file_name).unlink()
                del self.heads[old]
        Blobs(self._directory).keep_only({n for kept in self.heads.values() for n in kept.blobs})


class LoopStart(Protocol):
    """How a loop begins in this process. An extended run's checkpoints were made by a shorter."""

    rounds: int

    def adapt(self, state: Document) -> Document:
        """A stored state, as this loop would have made it."""

    def conflicts(self, state: Document) -> list[str]:
        """The names of the stored values that began otherwise, and cannot be adapted."""


class Checkpoints:
    """Commits and loads checkpoints. The caller has checked that the stored ones are intact.

    Only a simulation has `attachments`.
    """

    def __init__(
        self,
        directory: Path,
        head_store: HeadStore | None = None,
        attachments: Attachments | None = None,
    ) -> None:
        self.head_store = head_store or _FolderHeadStore(directory)
        self._directory = directory
        self._blobs = Blobs(directory)
        self._layers: dict[str, list[str]] = {}
        self._indexes: dict[str, _LayerIndex] = {}
        self._writer = StateWriter(self._blobs)
        self._attachments = attachments
        self._prune()
        self._start: LoopStart | None = None

    def begin(self, call: int, start: LoopStart) -> None:
        """Learn how a loop begins, before its checkpoint is loaded."""
        self._start = start

    def load(self, call: int) -> Checkpoint | None:
        """Load the last checkpoint of a call, if there is one. The next commit builds on it."""
        positions = [position for position in self.head_store.heads if position.call == call]
        return self._load(max(positions)) if positions else None

    def _load(self, position: Position) -> Checkpoint:
        head = self.head_store.heads[position]
        self._layers = dict(head.tables)
        tables = {table: list(map(self._read_layer, names)) for table, names in head.tables.items()}
        snapshot = Snapshot(position, head.run_round, self._state_of(head), lambda: head.unsaved)
        return Checkpoint(snapshot, tables)

    def _read_layer(self, name: str) -> Layer:
        (tree, parts), store = self._blobs.get(name), self._attachments
        named = self._index_of(name).attached
        attached = {key: store.open(blob) for key, blob in named.items()} if store else {}
        return Layer(tree["keys"], Document(tree["rows"], parts), attached)

    def _index_of(self, layer: str) -> _LayerIndex:
        if layer not in self._indexes:
            self._indexes[layer] = _LayerIndex.read(self._blobs, layer)
        return self._indexes[layer]

    def _prune(self) -> None:
        """Delete the attachments that no checkpoint needs, and forget the layers that are gone."""
        heads = self.head_store.heads.values() if self._attachments else ()
        needed = {name for head in heads for name in _attachments_of(head, self._index_of)}
        tables = [self._layers, *(head.tables for head in heads)]
        layers = {name for table in tables for names in table.values() for name in names}
        self._indexes = {name: index for name, index in self._indexes.items() if name in layers}
        if self._attachments:
            self._attachments.keep_only(needed)

    def _state_of(self, head: Head) -> Document:
        state = read_state(self._blobs, head.state, head.lenders)
        return self._start.adapt(state) if self._start else state

    def commit(
        self, snapshot: Snapshot, tables: Mapping[str, ChangedRows], finished: Round | None = None
    ) -> None:
        """Store a checkpoint.

        Args:
            snapshot: The state.
            tables: The changes to each table since the last commit.
            finished: The round that has just ended, if one has.
        """
        with writing(self._directory):
            # The folder is private: it holds clients' states, and sums with no DP noise added yet.
            self._directory.mkdir(mode=0o700, exist_ok=True)
            self._layers = {
                name: self._add_layer(name, changes) for name, changes in tables.items()
            }
            head = Head(
                run_round=snapshot.run_round,
                **self._writer.put(snapshot.state)._asdict(),
                tables=self._layers,
                unsaved=snapshot.unsaved(),
            )
            self.head_store.add(snapshot.position, head, finished)
            self._prune()

    def _add_layer(self, table: str, changes: ChangedRows) -> list[str]:
        """Write a table's changed rows as a new layer, and return all of its layers.

        The new layer absorbs those that are at most twice its size, so there are O(log n) layers,
        besides those that are sealed.
        """
        layers, keys = list(self._layers.get(table, [])), set(changes.keys)
        if not keys:
            return layers
        while layers:
            top = self._index_of(layers[-1]).keys
            if len(top) > 2 * len(keys) or len(top) >= changes.sealed_rows:
                break
            keys |= top
            layers.pop()
        attached = changes.attached(keys)
        names = {key: attached[key].name for key in sorted(attached)}
        rows, parts = changes.encode(inline := sorted(keys - names.keys()))
        tree = {"keys": inline, "rows": rows}
        if self._attachments and attached:
            self._attachments.sync(attached.values())
            tree["attached"] = names
        name = self._blobs.put(Document(tree, parts))
        self._indexes[name] = _LayerIndex(keys, names)
        if layers and len(keys) >= changes.sealed_rows:
            self._indexes.pop(layers[-1], None)  # no merge gets past the new layer
        return [*layers, name]
