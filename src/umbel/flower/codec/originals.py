"""Indexes the objects that exist when a round loop begins, by paths such as `strategy.history[0]`.

A resumed app makes these *originals* again, and may hold its own references to them, such as a list
that it reads at the end. So a saved original is restored into the object at the same path, and one
that has not changed need not be saved. Checkpoints store the paths, so they must not change.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from umbel.flower.codec.fingerprint import fingerprint
from umbel.flower.codec.kinds import is_foreign, is_handle, is_stateless
from umbel.flower.codec.serializers import (
    MAX_DEPTH,
    OBJECT,
    STATE_DICT,
    array_bytes,
    is_plain,
    path_step,
    serializer_for,
)

_MAX_INDEXED_ITEMS = 1000
_MAX_SKIMMED_OBJECTS = 10_000


class Originals:
    """The originals by path, with fingerprints of those that are saved only if they change.

    An index that `skims` is only for finding objects. It takes no fingerprints, and gives up on a
    value that holds very many, as a data set does.
    """

    def __init__(self, *, skims: bool = False) -> None:
        self._skims = skims
        self._max_held = math.inf
        self.by_path: dict[str, object] = {}
        self._paths: dict[int, str] = {}
        self._fingerprints: dict[int, bytes] = {}
        self._held: list[object] = []  # so that no other object can take an original's id

    def add(self, values: Mapping[str, object], *, are_variables: bool) -> list[object]:
        """Index named values and all that they hold, and return the objects that are new.

        Variables hold data sets as often as state, so their arrays and long containers get
        fingerprints too.
        """
        count = len(self._held)
        for name, value in values.items():
            self._max_held = len(self._held) + _MAX_SKIMMED_OBJECTS if self._skims else math.inf
            self._visit(value, name, 0, are_variables)
        return self._held[count:]

    def path_of(self, value: object) -> str | None:
        """The first path at which a value was found, or None if it is no original."""
        return self._paths.get(id(value))

    def fingerprint_of(self, value: object) -> bytes | None:
        """The fingerprint that an original had when it was indexed, if one was taken."""
        return self._fingerprints.get(id(value))

    def _visit(self, value: Any, path: str, depth: int, is_variable: bool) -> None:
        if is_plain(value) or type(value) is bytes or len(self._held) > self._max_held:
            return
        self.by_path.setdefault(path, value)
        if id(value) in self._paths:
            return
        self._paths[id(value)] = path
        self._held.append(value)
        kind: type = type(value)
        if is_stateless(kind) or is_handle(value):
            return
        serializer = serializer_for(kind, is_original=True)
        is_long = is_variable and _is_long(value)
        is_array = array_bytes(value) is not None
        is_opaque = not serializer or depth > MAX_DEPTH
        is_foreign_object = serializer in (OBJECT, STATE_DICT) and is_foreign(kind)
        is_watched = is_opaque or is_long or is_foreign_object or (is_array and is_variable)
        if is_watched and not self._skims:
            self._fingerprints[id(value)] = fingerprint(value)
        if serializer and not (is_opaque or is_long or is_array or serializer is STATE_DICT):
            with suppress(Exception):  # the saver names what cannot be split
                parts = serializer.split(value)
                for index, part in enumerate(parts):
                    step = "" if is_plain(part) else path_step(serializer, parts, index)
                    self._visit(part, path + step, depth + 1, is_variable)


def _is_long(value: object) -> bool:
    return isinstance(value, list | tuple | dict | set) and len(value) > _MAX_INDEXED_ITEMS
