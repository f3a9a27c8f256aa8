"""Writes, checks and loads a run's checkpoints. docs/run-folder.md describes the format.

A checkpoint is a small JSON file, its head, which names blobs by their hashes. The blobs are
written first, so the checkpoint is committed at the moment when its head is stored.

State that grows with the run, such as the clients' states, is kept in tables. A table is a stack
of layers, as in an LSM tree, so that a commit writes little more than the rows that have changed.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from umbel.files import RECORD
from umbel.formats import check_format, read_json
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


class Snapshot(NamedTuple):
    """What is written anew at each commit, such as the weights."""

    position: Position
    run_round: int
    """The last complete round, counted over all calls."""
    state: Document
    unsaved: Callable[[], Sequence[str]]
    """Is called after the tables are written, for the names of what was left out."""


class Checkpoint(NamedTuple):
    """A loaded checkpoint. Each table is a list of layers, oldest first, as (keys, rows)."""

    snapshot: Snapshot
    tables: dict[str, list[tuple[list[int], Document]]]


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
    is_intact = cache(blobs.is_intact)
    last_round, is_trained = 0, False
    unsaved: dict[int, Sequence[str]] = {}
    positions: list[Position] = []
    damage: list[str] = []
    obsolete: list[Path] = []
    for _, heads in groupby(_heads_in(directory), key=lambda item: item[0].call):
        follows_damage = bool(damage)  # an earlier call is repeated, so this one must be too
        for position, head in heads:
            path = directory / position.file_name
            broken = [blobs.path(n) for n in head.blobs if not is_intact(n)] if head else [path]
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
    """Commits and loads checkpoints. The caller has checked that the stored ones are intact."""

    def __init__(self, directory: Path, head_store: HeadStore | None = None) -> None:
        self.head_store = head_store or _FolderHeadStore(directory)
        self._directory = directory
        self._blobs = Blobs(directory)
        self._layers: dict[str, list[tuple[str, set[int]]]] = {}
        self._writer = StateWriter(self._blobs)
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
        tables: dict[str, list[tuple[list[int], Document]]] = {name: [] for name in head.tables}
        self._layers = {name: [] for name in head.tables}
        for table, names in head.tables.items():
            for name in names:
                tree, parts = self._blobs.get(name)
                tables[table].append((tree["keys"], Document(tree["rows"], parts)))
                self._layers[table].append((name, set(tree["keys"])))
        snapshot = Snapshot(position, head.run_round, self._state_of(head), lambda: head.unsaved)
        return Checkpoint(snapshot, tables)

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
                tables={name: [blob for blob, _ in stack] for name, stack in self._layers.items()},
                unsaved=snapshot.unsaved(),
            )
            self.head_store.add(snapshot.position, head, finished)

    def _add_layer(self, table: str, changes: ChangedRows) -> list[tuple[str, set[int]]]:
        """Write a table's changed rows as a new layer, and return all of its layers.

        The new layer absorbs those that are at most twice its size, so there are O(log n) layers.
        """
        layers, keys = list(self._layers.get(table, [])), set(changes.keys)
        if not keys:
            return layers
        while layers and len(layers[-1][1]) <= 2 * len(keys):
            keys |= layers.pop()[1]
        rows, parts = changes.encode(sorted(keys))
        name = self._blobs.put(Document({"keys": sorted(keys), "rows": rows}, parts))
        return [*layers, (name, keys)]
