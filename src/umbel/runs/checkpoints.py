"""A run's checkpoints. docs/run-folder.md describes the format.

A checkpoint is a small head that names blobs, and it exists from the moment that its head does.
What grows with the run, such as the clients' states, is kept in tables of layers, so that a
commit writes little more than what has changed.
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

from umbel.files import RECORD, check_format, read_json
from umbel.runs.blobs import Blobs, Document
from umbel.runs.disk import sync_names, write_whole, writing
from umbel.runs.events import Round

FORMAT_VERSION = 1

_KEPT = 2  # of the present call; of each earlier one, only the last
_BORROWED = "borrowed"
_NAME = re.compile(r"call-(\d+)-round-(\d+)(-trained)?\.json")


class Position(NamedTuple):
    """A point in the run. A call is one call of `Strategy.start`, and has its own rounds."""

    call: int
    round: int
    is_whole: bool = True
    """False between the round's training and its evaluation."""

    @property
    def file_name(self) -> str:
        """The name of its head."""
        return f"call-{self.call}-round-{self.round}{'' if self.is_whole else '-trained'}.json"


class Changes(NamedTuple):
    """The rows of a table that have changed, and how to write any of its rows."""

    keys: set[int]
    encode: Callable[[list[int]], Document]


class Checkpoint(NamedTuple):
    """What was committed. Each table's layers are its keys and their rows, the oldest first."""

    position: Position
    state: Document
    tables: dict[str, list[tuple[list[int], Document]]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Head:
    """Names the blobs of one checkpoint."""

    format: int = FORMAT_VERSION
    run_round: int
    state: str
    tables: dict[str, list[str]]
    unsaved: Sequence[str]
    base: str | None = None
    """An earlier state with the same weights, from which this one borrows its large parts."""

    @property
    def blobs(self) -> list[str]:
        """All that it names."""
        layers = (name for layers in self.tables.values() for name in layers)
        return [self.state, *layers, *filter(None, [self.base])]

    def write(self, path: Path) -> None:
        """Store it, with a hash of its own."""
        fields = {key: value for key, value in asdict(self).items() if value is not None}
        write_whole(path, [json.dumps(fields | {"sha256": _digest(fields)}, indent=2).encode()])

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if it is damaged."""
        try:
            fields = read_json(path, RECORD)
            if fields.pop("sha256") != _digest(fields):
                return None
        except (ValueError, KeyError, TypeError, AttributeError):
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
    """Where a run can go on from."""

    round: int = 0
    """The last round, of the whole run, that need not be repeated."""
    unsaved: Sequence[str] = ()
    damage: Sequence[str] = ()
    """For each checkpoint that is passed over, the file that is damaged."""
    obsolete: Sequence[Path] = ()
    """The heads to delete before the run goes on."""
    is_trained: bool = False
    """Whether the training of the next round is committed too."""


def examine(directory: Path) -> Recovery:
    """Check every checkpoint against its hashes. Nothing is changed."""
    blobs = Blobs(directory)
    is_intact = cache(blobs.is_intact)
    last_round, is_trained = 0, False
    unsaved: dict[str, None] = {}
    damage: list[str] = []
    obsolete: list[Path] = []
    for _, heads in groupby(_heads_in(directory), key=lambda item: item[0].call):
        is_cut_off = bool(damage)  # an earlier call is repeated, so this one must be too
        for position, head in heads:
            path = directory / position.file_name
            broken = [blobs.path(n) for n in head.blobs if not is_intact(n)] if head else [path]
            if is_cut_off or broken:
                obsolete.append(path)
                damage += [broken[0].name] if not is_cut_off else []
            elif head:
                last_round, is_trained, damage = head.run_round, not position.is_whole, []
                unsaved |= dict.fromkeys(head.unsaved)
    return Recovery(last_round, list(unsaved), damage, obsolete, is_trained)


class Shelf(Protocol):
    """Where the heads are kept."""

    heads: dict[Position, Head]
    if_unsaved: str
    """What it means for the user that some state is left out."""
    borrows: bool
    """Whether a state should borrow from the one before it, to spare a network the same bytes."""

    def add(self, position: Position, head: Head, finished: Round | None) -> None:
        """Make a checkpoint count. Its blobs are written."""


class _FolderShelf:
    """Keeps the heads beside the blobs, and deletes what is no longer needed."""

    if_unsaved = "resuming this run will need --force"
    borrows = False

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.heads = {position: head for position, head in _heads_in(directory) if head}

    def add(self, position: Position, head: Head, finished: Round | None) -> None:
        head.write(self._directory / position.file_name)
        sync_names(self._directory)
        self.heads[position] = head
        for call, positions in groupby(sorted(self.heads), key=lambda position: position.call):
            for old in list(positions)[: -_KEPT if call >= position.call else -1]:
                (self._directory / old.file_name).unlink()
                del self.heads[old]
        Blobs(self._directory).keep_only({n for kept in self.heads.values() for n in kept.blobs})


class Checkpoints:
    """Commits and loads. The blobs of the heads on the shelf must be known to be intact."""

    def __init__(self, directory: Path, shelf: Shelf | None = None) -> None:
        self.shelf = shelf or _FolderShelf(directory)
        self._directory = directory
        self._blobs = Blobs(directory)
        self._layers: dict[str, list[tuple[str, set[int]]]] = {}
        self._base: tuple[str, dict[bytes, int]] | None = None
        """The last state that borrows nothing, and the index of each of its parts."""

    def load(self, call: int) -> Checkpoint | None:
        """The last checkpoint of a call. The next commit builds on it."""
        if not (position := max((p for p in self.shelf.heads if p.call == call), default=None)):
            return None
        head = self.shelf.heads[position]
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
        tables: Mapping[str, Changes],
        unsaved: Callable[[], Sequence[str]],
        finished: Round | None = None,
        *,
        may_borrow: bool = False,
    ) -> None:
        """Store a checkpoint.

        `run_round` is the last whole round, counted over all calls. `unsaved` is asked, once the
        tables are written, for the names of what had to be left out. `may_borrow` says that the
        weights are those of the commit before.
        """
        with writing(self._directory):
            # It holds clients' states, and sums that have had no noise added yet.
            self._directory.mkdir(mode=0o700, exist_ok=True)
            self._layers = {name: self._stack(name, changes) for name, changes in tables.items()}
            state_name, base = self._put_state(state, may_borrow=may_borrow)
            head = Head(
                run_round=run_round,
                state=state_name,
                base=base,
                tables={name: [blob for blob, _ in stack] for name, stack in self._layers.items()},
                unsaved=unsaved(),
            )
            self.shelf.add(position, head, finished)

    def _put_state(self, state: Document, *, may_borrow: bool) -> tuple[str, str | None]:
        """Store a state, and give its name and that of its base."""
        if may_borrow and self._base:
            base, known = self._base
            borrowed = [(i, known[part]) for i, part in enumerate(state.parts) if part in known]
            own = [b"" if part in known else part for part in state.parts]
            return self._blobs.put(Document(state.tree | {_BORROWED: borrowed}, own)), base
        name = self._blobs.put(state)
        if self.shelf.borrows:
            self._base = name, {part: index for index, part in enumerate(state.parts)}
        return name, None

    def _get_state(self, head: Head) -> Document:
        tree, parts = self._blobs.get(head.state)
        if head.base:
            parts, lent = list(parts), self._blobs.get(head.base).parts
            for index, source in tree.pop(_BORROWED):
                parts[index] = lent[source]
        return Document(tree, parts)

    def _stack(self, table: str, changes: Changes) -> list[tuple[str, set[int]]]:
        """Add a layer. It swallows those not much larger than itself, so there are O(log n)."""
        layers, keys = list(self._layers.get(table, [])), set(changes.keys)
        if not keys:
            return layers
        while layers and len(layers[-1][1]) <= 2 * len(keys):
            keys |= layers.pop()[1]
        rows, parts = changes.encode(sorted(keys))
        name = self._blobs.put(Document({"keys": sorted(keys), "rows": rows}, parts))
        return [*layers, (name, keys)]
