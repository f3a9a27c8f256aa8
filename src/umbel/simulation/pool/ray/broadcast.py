"""Sends the arrays that many calls share to each machine once, through Ray's object store."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray

_MIN_BYTES = 16_000  # less is sent with each call

Label = tuple[int, int] | bytes
"""A parcel's number and a place in it, or the bytes themselves."""


@dataclass(slots=True)
class _Parcel:
    blobs: tuple[bytes, ...]
    """Held, since they are known by their `id`."""
    reference: Any
    calls: int = 0
    is_shared: bool = False


class Consignment(NamedTuple):
    """The changes to a machine's shelf."""

    new: dict[int, Any]
    gone: list[int]


class BroadcastSender:
    """The server's end."""

    def __init__(self) -> None:
        self._parcels: dict[int, _Parcel] = {}
        self._labels: dict[int, tuple[int, int]] = {}
        self._numbers = itertools.count()

    def deposit(self, blobs: Sequence[bytes]) -> list[Label]:
        """Store a call's arrays, unless they are there. They stay until it is `released`."""
        new = {id(blob): blob for blob in blobs if id(blob) not in self._labels}
        if sum(map(len, new.values())) >= _MIN_BYTES:
            number, content = next(self._numbers), tuple(new.values())
            self._parcels[number] = _Parcel(content, ray.put(content))
            self._labels |= {key: (number, place) for place, key in enumerate(new)}
        labels = [self._labels.get(id(blob), blob) for blob in blobs]
        for number in _parcels_in(labels):
            parcel = self._parcels[number]
            parcel.is_shared |= parcel.calls > 0
            parcel.calls += 1
        return labels

    def release(self, labels: Sequence[Label]) -> None:
        """A call has ended for good. What was for it alone goes now, lest a round pile it up."""
        for number in _parcels_in(labels):
            self._parcels[number].calls -= 1
            if not self._parcels[number].is_shared:
                self._drop(number)

    def sweep(self) -> None:
        """Drop what no call needs. Done after new calls, since they often bring the same model."""
        for number in [number for number, parcel in self._parcels.items() if not parcel.calls]:
            self._drop(number)

    def consign(self, calls: Sequence[Sequence[Label]], held: set[int]) -> Consignment:
        """What a machine lacks for these calls. `held`, what it has, is brought up to date."""
        lacking = {number for labels in calls for number in _parcels_in(labels)} - held
        gone = [number for number in held if number not in self._parcels]
        held.difference_update(gone)
        held.update(lacking)
        return Consignment({number: self._parcels[number].reference for number in lacking}, gone)

    def _drop(self, number: int) -> None:
        for blob in self._parcels.pop(number).blobs:
            del self._labels[id(blob)]


class BroadcastReceiver:
    """A machine's end."""

    def __init__(self) -> None:
        self._parcels: dict[int, tuple[bytes, ...]] = {}

    def stock(self, consignment: Consignment) -> None:
        """Drop the old parcels, and fetch the new."""
        for number in consignment.gone:
            del self._parcels[number]
        if new := consignment.new:
            self._parcels |= zip(new, ray.get(list(new.values())), strict=True)

    def blobs(self, labels: Sequence[Label]) -> tuple[bytes, ...]:
        """A call's arrays. They are the same objects for each call, so a worker gets them once."""
        return tuple(
            label if isinstance(label, bytes) else self._parcels[label[0]][label[1]]
            for label in labels
        )


def _parcels_in(labels: Sequence[Label]) -> set[int]:
    return {label[0] for label in labels if isinstance(label, tuple)}
