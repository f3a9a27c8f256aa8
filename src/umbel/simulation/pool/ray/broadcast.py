"""Sends the arrays that many calls share to each machine once, through Ray's object store."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray

_MIN_BYTES = 16_000  # less is sent with each call

BlobRef = tuple[int, int] | bytes
"""The number of a shared object and an index in it, or for a small array the bytes themselves."""


@dataclass(slots=True)
class _SharedObject:
    """Arrays that are stored as one object in Ray."""

    blobs: tuple[bytes, ...]
    """Kept alive, since they are recognised by their `id`."""
    reference: Any
    calls: int = 0
    is_shared: bool = False


class BroadcastUpdate(NamedTuple):
    """The shared objects that a machine must fetch, and those that it can drop."""

    new: dict[int, Any]
    gone: list[int]


class BroadcastSender:
    """The server's end."""

    def __init__(self) -> None:
        self._objects: dict[int, _SharedObject] = {}
        self._refs: dict[int, tuple[int, int]] = {}
        self._numbers = itertools.count()

    def put(self, blobs: Sequence[bytes]) -> list[BlobRef]:
        """Store a call's arrays unless they are stored already. They stay until `release`."""
        new = {id(blob): blob for blob in blobs if id(blob) not in self._refs}
        if sum(map(len, new.values())) >= _MIN_BYTES:
            number, content = next(self._numbers), tuple(new.values())
            self._objects[number] = _SharedObject(content, ray.put(content))
            self._refs |= {key: (number, place) for place, key in enumerate(new)}
        refs = [self._refs.get(id(blob), blob) for blob in blobs]
        for number in _objects_in(refs):
            shared = self._objects[number]
            shared.is_shared |= shared.calls > 0
            shared.calls += 1
        return refs

    def release(self, refs: Sequence[BlobRef]) -> None:
        """Record that a call has ended for good. Arrays that only it used are dropped at once."""
        for number in _objects_in(refs):
            self._objects[number].calls -= 1
            if not self._objects[number].is_shared:
                self._drop(number)

    def sweep(self) -> None:
        """Drop what no call needs. Call this after new calls, which often bring the same model."""
        for number in [number for number, shared in self._objects.items() if not shared.calls]:
            self._drop(number)

    def update_for(self, calls: Sequence[Sequence[BlobRef]], held: set[int]) -> BroadcastUpdate:
        """What a machine lacks for these calls. `held`, which lists what it has, is updated."""
        lacking = {number for refs in calls for number in _objects_in(refs)} - held
        gone = [number for number in held if number not in self._objects]
        held.difference_update(gone)
        held.update(lacking)
        return BroadcastUpdate(
            {number: self._objects[number].reference for number in lacking}, gone
        )

    def _drop(self, number: int) -> None:
        for blob in self._objects.pop(number).blobs:
            del self._refs[id(blob)]


class BroadcastReceiver:
    """A machine's end."""

    def __init__(self) -> None:
        self._objects: dict[int, tuple[bytes, ...]] = {}

    def apply(self, update: BroadcastUpdate) -> None:
        """Drop the old objects, and fetch the new."""
        for number in update.gone:
            del self._objects[number]
        if new := update.new:
            self._objects |= zip(new, ray.get(list(new.values())), strict=True)

    def blobs(self, refs: Sequence[BlobRef]) -> tuple[bytes, ...]:
        """A call's arrays. They are the same objects for each call, so a worker gets them once."""
        return tuple(
            ref if isinstance(ref, bytes) else self._objects[ref[0]][ref[1]] for ref in refs
        )


def _objects_in(refs: Sequence[BlobRef]) -> set[int]:
    return {ref[0] for ref in refs if isinstance(ref, tuple)}
