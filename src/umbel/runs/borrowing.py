"""Lets a checkpoint's state borrow its large parts from earlier blobs, and not write them again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from umbel.runs.blobs import Blobs, Document

WEIGHTS = "arrays"
"""The key of the weights in a state's tree."""

_BORROWED = "borrowed"
_MIN_PART_BYTES = 1024
_MIN_LOAN_BYTES = 64 * 1024
_MAX_LENDERS = 8


class StoredState(NamedTuple):
    """The names of the blobs that hold a state."""

    state: str
    lenders: list[str]
    base: str | None
    """The lender that holds all of the weights, unless `state` does."""


class StateWriter:
    """Writes one state after another.

    A blob that lends anything must be kept whole. So parts that are the lesser half of their blob
    are copied once more, into a blob of their own. The weights always stay together in one blob,
    from which a cluster hands them out.
    """

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._places: dict[bytes, tuple[str, int]] = {}
        """The blob and the index of each large part of the last state, by its hash."""
        self._sizes: dict[str, int] = {}
        self._weights: tuple[list[bytes], str] = [], ""
        """The hashes of the last weights, and their blob."""

    def put(self, state: Document) -> StoredState:
        """Store a state."""
        parts, digests = state.parts, [xxhash.xxh3_128_digest(part) for part in state.parts]
        weights = set(_indices_in(state.tree.get(WEIGHTS)))
        weights_digests, (last_digests, last_blob) = [digests[i] for i in weights], self._weights
        is_same = weights_digests == last_digests and _size(parts, weights) >= _MIN_LOAN_BYTES
        base = last_blob if is_same else None
        known = (
            i for i, d in enumerate(digests) if d in self._places and (base or i not in weights)
        )
        loans = self._loans(parts, {index: self._places[digests[index]] for index in known}, base)
        lenders = sorted({blob for blob, _ in loans.values()} | ({base} if base else set()))
        borrowed = [(i, lenders.index(blob), source) for i, (blob, source) in loans.items()]
        own = [b"" if index in loans else part for index, part in enumerate(parts)]
        name = self._blobs.put(Document(state.tree | ({_BORROWED: borrowed} if loans else {}), own))
        self._sizes = {blob: self._sizes[blob] for blob in lenders} | {name: sum(map(len, own))}
        self._places = {
            digest: loans.get(index, (name, index))
            for index, digest in enumerate(digests)
            if len(parts[index]) >= _MIN_PART_BYTES
        }
        self._weights = weights_digests, base or name
        return StoredState(name, lenders, base)

    def _loans(
        self, parts: Sequence[bytes], known: dict[int, tuple[str, int]], base: str | None
    ) -> dict[int, tuple[str, int]]:
        """Decide from where to borrow each part that is stored already."""
        by_blob: dict[str, list[int]] = defaultdict(list)
        for index, (blob, _) in known.items():
            by_blob[blob].append(index)
        lent = {blob: _size(parts, indices) for blob, indices in by_blob.items()}
        worthy = [b for b in lent if lent[b] >= max(_MIN_LOAN_BYTES, self._sizes[b] / 2)]
        kept = {base, *sorted(worthy, key=lent.__getitem__)[-_MAX_LENDERS:]}
        loans = {index: place for index, place in known.items() if place[0] in kept}
        if (
            _size(parts, moved := [index for index in known if index not in loans])
            >= _MIN_LOAN_BYTES
        ):
            name = self._blobs.put(Document({}, [parts[index] for index in moved]))
            self._sizes[name] = _size(parts, moved)
            loans |= {index: (name, source) for source, index in enumerate(moved)}
        return loans


def read_state(blobs: Blobs, name: str, lenders: Sequence[str]) -> Document:
    """Load a state, with the parts that it has borrowed."""
    tree, own = blobs.get(name)
    parts, lent = list(own), [blobs.get(lender).parts for lender in lenders]
    for index, lender, source in tree.pop(_BORROWED, ()):
        parts[index] = lent[lender][source]
    return Document(tree, parts)


def _size(parts: Sequence[bytes], indices: Iterable[int]) -> int:
    return sum(len(parts[index]) for index in indices)


def _indices_in(node: Any) -> Iterator[int]:
    if isinstance(node, dict):
        if "bytes" in node:
            yield node["bytes"]
        for part in node.get("parts", ()):
            yield from _indices_in(part)
