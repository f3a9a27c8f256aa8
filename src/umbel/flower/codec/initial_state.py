"""Records what a ServerApp's state was when its loop began, so that the loop can be extended.

An app may keep the number of its rounds in its state, as in `strategy.total` or in a scheduler's
`T_max`. To restore a checkpoint would put the old number back, and no redo of a round could notice.
So each checkpoint has a hash of the initial value of all that it holds. A plain value that the app
now begins with differently, and that the rounds have not changed, is taken from the present app.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import xxhash

from umbel.flower.codec.fingerprint import bytes_of_tensor, fingerprint
from umbel.flower.codec.kinds import is_handle, is_stateless, is_tensor
from umbel.flower.codec.restorer import bytes_of, nodes_by_id
from umbel.flower.codec.serializers import (
    MAX_DEPTH,
    OBJECT,
    SERIALIZERS,
    Parts,
    Serializer,
    array_bytes,
    is_plain,
    path_step,
    serializer_for,
)
from umbel.flower.codec.state import VARIABLES, StateCodec
from umbel.runs.blobs import Document

_KEY = "initial"
_MAX_ITEMS = 1000  # as for the originals: a longer container is probably a data set
_MAX_PLAIN_ITEMS = 100  # a longer container of plain values is hashed as one
_MAX_HASHED_ITEMS = 10_000
_STEP = re.compile(r"[.\[<]|$")


def recorded_rounds(state: Document) -> int | None:
    """How many rounds a checkpoint's loop had asked for, or None if it does not say."""
    rounds: int | None = state.tree.get(_KEY, {}).get("rounds")
    return rounds


class InitialState:
    """The state of one loop before its first round, as hashes by path.

    Args:
        codec: The loop's, which has restored nothing yet.
        roots: The codec's roots.
        rounds: How many rounds the loop asks for.
    """

    def __init__(self, codec: StateCodec, roots: Mapping[str, object], rounds: int) -> None:
        self.rounds = rounds
        self._roots = list(roots)
        self._path_of = codec.path_of
        self._hashes: dict[str, str] = {}
        self._plain: dict[str, object] = {}
        self._encoded: tuple[set[str], bytes] = set(), b"{}"
        """The last record, and the paths that it was made for."""
        seen: dict[int, object] = {}
        for name, value in {**roots, **codec.values()}.items():
            self._visit(value, name, 0, seen)

    def add_to(self, state: Document) -> Document:
        """Add the record to a snapshot. It leaves out the variables that the snapshot does."""
        if (paths := self._paths_in(state)) != self._encoded[0]:
            self._encoded = paths, json.dumps(_under(paths, self._hashes)).encode()
        record = {"rounds": self.rounds, "hashes": {"bytes": len(state.parts)}}
        return Document(state.tree | {_KEY: record}, [*state.parts, self._encoded[1]])

    def continue_from(self, state: Document) -> None:
        """Keep the record of a restored snapshot, whose values replace those of this process."""
        if recorded_rounds(state) == self.rounds:
            self._hashes |= _recorded_hashes(state)

    def adapt(self, state: Document) -> Document:
        """Give a snapshot of a shorter loop the plain values with which this one begins."""
        if recorded_rounds(state) in (None, self.rounds):
            return state
        tree = json.loads(json.dumps(state.tree))
        for path, owner, key in self._replaceable(Document(tree, state.parts)):
            owner[key] = self._plain[path]
        return Document(tree, state.parts)

    def conflicts(self, state: Document) -> list[str]:
        """The paths that began otherwise in a snapshot's loop, and that `adapt` cannot mend."""
        differing = self._differing(state)
        if recorded_rounds(state) != self.rounds:
            differing -= {path for path, _, _ in self._replaceable(state)}
        left_to_app = {
            path
            for path, owner, key in self._nodes(state)
            if isinstance(node := owner[key], dict) and node.keys() == {"origin"}
        }
        return sorted(differing - _under(left_to_app, dict.fromkeys(differing, "")).keys())

    def _differing(self, state: Document) -> set[str]:
        then, now = _recorded_hashes(state), _under(self._paths_in(state), self._hashes)
        return {path for path in then | now if then.get(path) != now.get(path)}

    def _replaceable(self, state: Document) -> list[tuple[str, Any, Any]]:
        then, differing = _recorded_hashes(state), self._differing(state) & self._plain.keys()
        return [
            (path, owner, key)
            for path, owner, key in self._nodes(state)
            if path in differing and is_plain(owner[key]) and _hash(owner[key]) == then.get(path)
        ]

    def _nodes(self, state: Document) -> Iterator[tuple[str, Any, Any]]:
        """Yield the path of each of the app's values in a snapshot, and where its node is held."""
        variables = state.tree.get(VARIABLES, {})
        places: list[tuple[str, Any, Any]] = [(n, state.tree, n) for n in self._roots]
        places += [(name, variables, name) for name in variables]
        for path, owner, key in places:
            node = owner[key]
            origin = node.get("origin", path) if isinstance(node, dict) else path
            yield origin, owner, key
            if isinstance(node, dict) and "form" in node:
                steps = _steps(SERIALIZERS[node["form"]], parts := node["parts"])
                places += [(origin + step, parts, index) for index, step in steps]

    def _paths_in(self, state: Document) -> set[str]:
        """A variable that has changed may hold an object that was found under another's name."""
        variables = state.tree.get(VARIABLES, {})
        objects = nodes_by_id(Document(variables, [])).values()
        return {*self._roots, *variables, *(node["origin"] for node in objects if "origin" in node)}

    def _visit(self, value: Any, path: str, depth: int, seen: dict[int, object]) -> None:
        kind: type = type(value)
        if is_plain(value):
            self._plain[path], self._hashes[path] = value, _hash(value)
            return
        if id(value) in seen or depth > MAX_DEPTH or is_stateless(kind) or is_handle(value):
            return
        origin = self._path_of(value)
        serializer = serializer_for(kind, is_original=bool(origin))
        if serializer and serializer.fill:
            seen[id(value)], path = value, origin or path
        with suppress(Exception):  # the saver names what cannot be split
            if digest := _hash_of_whole(value):
                self._hashes[path] = digest
            elif serializer:
                parts = serializer.split(value)
                for index, step in _steps(serializer, parts):
                    self._visit(parts[index], path + step, depth + 1, seen)


def _steps(serializer: Serializer, parts: Parts) -> Iterator[tuple[int, str]]:
    """The index and the step in a path of each part, but for the names of attributes."""
    indices = range(0, len(parts), 2 if serializer is OBJECT else 1)
    return ((index, path_step(serializer, parts, index)) for index in indices)


def _hash(value: object) -> str:
    text = hex(value) if type(value) is int else ascii(value)  # Python refuses very long decimals
    return xxhash.xxh3_64_hexdigest(text.encode())


def _hash_of_whole(value: Any) -> str | None:
    """The hash of a value that is not taken apart. It is the same in every process."""
    if type(value) is bytes or is_tensor(value):
        return xxhash.xxh3_64_hexdigest(bytes_of_tensor(value) if is_tensor(value) else value)
    if array_bytes(value) is not None:
        return fingerprint(value).hex() if value.dtype.kind in "biuf" else _hash(value.shape)
    if isinstance(value, set | frozenset):
        items = value if len(value) <= _MAX_HASHED_ITEMS else ()
        return _hash([len(value), *sorted(_hash(item) for item in items if is_plain(item))])
    if not isinstance(value, list | tuple | dict) or len(value) <= _MAX_PLAIN_ITEMS:
        return None
    first = list(islice(value.values() if isinstance(value, dict) else value, _MAX_HASHED_ITEMS))
    if len(value) <= _MAX_ITEMS and not all(map(is_plain, first)):
        return None
    return _hash([len(value), *(item if is_plain(item) else None for item in first)])


def _recorded_hashes(state: Document) -> dict[str, str]:
    hashes: dict[str, str] = json.loads(bytes_of(state.tree[_KEY]["hashes"], state.parts))
    return hashes


def _under(paths: set[str], hashes: Mapping[str, str]) -> dict[str, str]:
    """The hashes of these paths, and of all that they lead to."""
    return {
        path: digest
        for path, digest in hashes.items()
        if any(path[: step.start()] in paths for step in _STEP.finditer(path))
    }
