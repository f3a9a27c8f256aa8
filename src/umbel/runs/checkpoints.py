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
from umbel.runs.disk import sync_directory, write_atomically, writing
from umbel.runs.events import Round

FORMAT_VERSION = 1

_KEPT_CHECKPOINTS = 2  # of the current call; of each earlier call, only the last one is kept
_BORROWED = "borrowed"
_NAME = re.compile(r"call-(\d+)-round-(\d+)(-trained)?\.json")


class Position(NamedTuple):
    """Where a checkpoint is in the run. Each call of `Strategy.start` counts its own rounds."""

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


class Checkpoint(NamedTuple):
    """A loaded checkpoint. Each table is a list of layers, oldest first, as (keys, rows)."""

    position: Position
    state: Document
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
    base: str | None = None
    """An earlier state with the same weights, from which this one borrows its large parts."""

    @property
    def blobs(self) -> list[str]:
        """The names of all blobs that this checkpoint needs."""
        layers = (name for layers in self.tables.values() for name in layers)
        return [self.state, *layers, *filter(None, [self.base])]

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
    """The names of the state that the usable checkpoints could not store."""
    damage: Sequence[str] = ()
    """The name of a damaged file, for each checkpoint that has to be skipped."""
    obsolete: Sequence[Path] = ()
    """The heads to delete before the run resumes."""
    is_trained: bool = False
    """Whether the training of the next round is committed too."""


def plan_recovery(directory: Path) -> Recovery:
    """Check every checkpoint against its hashes, and find where to resume. No file is changed."""
    blobs = Blobs(directory)
    is_intact = cache(blobs.is_intact)
    last_round, is_trained = 0, False
    unsaved: dict[str, None] = {}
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
                unsaved |= dict.fromkeys(head.unsaved)
    return Recovery(last_round, list(unsaved), damage, obsolete, is_trained)


class HeadStore(Protocol):
    """Where the heads are kept: in a folder, or in a cluster's key-value store."""

    heads: dict[Position, Head]
    unsaved_consequence: str
    """The end of the warning to the user about state that could not be stored."""
    borrows: bool
    """Whether a state may refer to parts of the one before, so that they are not sent twice."""

    def add(self, position: Position, head: Head, finished: Round | None) -> None:
        """Commit a checkpoint whose blobs are written. `finished` is the round that it ends."""


class _FolderHeadStore:
    """Keeps the heads as files beside the blobs, and deletes old checkpoints and their blobs."""

    unsaved_consequence = "resuming this run will need --force"
    borrows = False

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.heads = {position: head for position, head in _heads_in(directory) if head}

    def add(self, position: Position, head: Head, finished: Round | None) -> None:
        head.write(self._directory / position.file_name)
        sync_directory(self._directory)
        self.heads[position] = head
        for call, positions in groupby(sorted(self.heads), key=lambda position: position.call):
            for old in list(positions)[: -_KEPT_CHECKPOINTS if call >= position.call else -1]:
                (self._directory / old.file_name).unlink()
                del self.heads[old]
        Blobs(self._directory).keep_only({n for kept in self.heads.values() for n in kept.blobs})


class Checkpoints:
    """Commits and loads checkpoints. The caller has checked that the stored ones are intact."""

    def __init__(self, directory: Path, head_store: HeadStore | None = None) -> None:
        self.head_store = head_store or _FolderHeadStore(directory)
        self._directory = directory
        self._blobs = Blobs(directory)
        self._layers: dict[str, list[tuple[str, set[int]]]] = {}
        self._base: tuple[str, dict[bytes, int]] | None = None
        """The last state that borrows nothing, and the index of each of its parts."""

    def load(self, call: int) -> Checkpoint | None:
        """Load the last checkpoint of a call, if there is one. The next commit builds on it."""
        positions = [position for position in self.head_store.heads if position.call == call]
        if not positions:
            return None
        position = max(positions)
        head = self.head_store.heads[position]
        tables: dict[str, list[tuple[list[int], Document]]] = {name: [] for name in head.tables}
        self._layers = {name: [] for name in head.tables}
        for table, names in head.tables.items():
            for name in names:
                tree, parts = self._blobs.get(name)
                tables[table].append((tree["keys"], Document(tree["rows"], parts)))
                self._layers[table].append((name, set(tree["keys"])))
        return Checkpoint(position, self._get_state(head), tables)

    def commit(
        self,
        position: Position,
        run_round: int,
        state: Document,
        tables: Mapping[str, ChangedRows],
        unsaved: Callable[[], Sequence[str]],
        finished: Round | None = None,
        *,
        may_borrow: bool = False,
    ) -> None:
        """Store a checkpoint.

        Args:
            position: Where the run is.
            run_round: The last complete round, counted over all calls.
            state: What is written anew at each commit, such as the weights.
            tables: The changes to each table since the last commit.
            unsaved: Called after the tables are written, for the names of what was left out.
            finished: The round that has just ended, if one has.
            may_borrow: Whether the weights are the same as in the last commit.
        """
        with writing(self._directory):
            # The folder is private: it holds clients' states, and sums with no DP noise added yet.
            self._directory.mkdir(mode=0o700, exist_ok=True)
            self._layers = {
                name: self._add_layer(name, changes) for name, changes in tables.items()
            }
            state_name, base = self._put_state(state, may_borrow=may_borrow)
            head = Head(
                run_round=run_round,
                state=state_name,
                base=base,
                tables={name: [blob for blob, _ in stack] for name, stack in self._layers.items()},
                unsaved=unsaved(),
            )
            self.head_store.add(position, head, finished)

    def _put_state(self, state: Document, *, may_borrow: bool) -> tuple[str, str | None]:
        """Store a state. Returns the name of its blob, and of the blob that it borrows from."""
        if may_borrow and self._base:
            base, known = self._base
            borrowed = [(i, known[part]) for i, part in enumerate(state.parts) if part in known]
            own = [b"" if part in known else part for part in state.parts]
            return self._blobs.put(Document(state.tree | {_BORROWED: borrowed}, own)), base
        name = self._blobs.put(state)
        if self.head_store.borrows:
            self._base = name, {part: index for index, part in enumerate(state.parts)}
        return name, None

    def _get_state(self, head: Head) -> Document:
        tree, parts = self._blobs.get(head.state)
        if head.base:
            parts, base_parts = list(parts), self._blobs.get(head.base).parts
            for index, source in tree.pop(_BORROWED):
                parts[index] = base_parts[source]
        return Document(tree, parts)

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
