"""Turns values into JSON nodes and bytes. docs/run-folder.md describes the nodes.

The nodes' keys ("form" for a serializer's name, "parts", "origin" and so on) must not change.
"""

from typing import Any

from umbel.flower.codec.fingerprint import fingerprint
from umbel.flower.codec.kinds import is_handle, is_stateless, name_of
from umbel.flower.codec.originals import Originals
from umbel.flower.codec.serializers import (
    MAX_DEPTH,
    OBJECT,
    Parts,
    Serializer,
    array_bytes,
    find_by_name,
    is_plain,
    path_step,
    serializer_for,
)

_MIN_SHARED_BYTES = 1024
_TAIL_BYTES = 64

EncodedArrays = dict[bytes, Parts | None]
"""The large arrays of one save, by fingerprint, with the parts of those that have not changed."""


class Saver:
    """Makes one snapshot. `earlier` spares it from encoding again the arrays that do not change."""

    def __init__(self, originals: Originals, earlier: EncodedArrays) -> None:
        self.parts: list[bytes] = []
        self.unsaved: dict[str, str] = {}
        """The path and the type of each value that has had to be left out."""
        self.encoded: EncodedArrays = {}
        self.is_in_variables = False
        """Whether an array or a container that has not changed is left as the app makes it."""
        self._originals = originals
        self._earlier = earlier
        self._tails: dict[bytes, int] = {}
        # By id. Each value is held so that no other object can take its id.
        self._seen: dict[int, tuple[object, dict[str, Any]]] = {}

    def save(self, value: Any, path: str, depth: int = 0) -> Any:
        """Return the node for a value. `path` names it to the user."""
        kind: type = type(value)
        if is_plain(value):
            return value
        if seen := self._seen.get(id(value)):
            return seen[1]
        if kind is bytes:
            return self._remember(value, self._add_part(value))
        origin = self._originals.path_of(value)
        if is_stateless(kind) and find_by_name(name_of(value)) is value:
            return {"code": name_of(value)}
        serializer = serializer_for(kind, is_original=bool(origin))
        if is_stateless(kind) or (serializer in (OBJECT, None) and is_handle(value)):
            return {"origin": origin} if origin else self._leave_out(value, path, origin)
        before = self._originals.fingerprint_of(value)
        if not self.is_in_variables and serializer and serializer.is_data:
            before = None
        is_large = (array_bytes(value) or 0) >= _MIN_SHARED_BYTES
        now = fingerprint(value) if before or is_large else None
        if before and before == now:
            return self._remember(value, {"origin": origin})
        has_unknown_class = serializer is OBJECT and not (origin or self._can_find_class(kind))
        if not serializer or has_unknown_class or depth > MAX_DEPTH:
            return self._leave_out(value, path, origin)
        try:
            parts = self._split(value, serializer, now if is_large else None)
        except Exception:  # such as an array of objects, or a sparse tensor
            return self._leave_out(value, path, origin)
        return self._node(value, serializer, parts, path, depth)

    def _node(
        self, value: object, serializer: Serializer, parts: Parts, path: str, depth: int
    ) -> Any:
        origin = self._originals.path_of(value)
        node: dict[str, Any] = {"form": serializer.name}
        if serializer.fill:
            node["id"] = self._remember(value, {"same": len(self._seen)})["same"]
            node |= {"origin": origin} if origin else {}
        node["parts"] = [
            part
            if is_plain(part)
            else self.save(part, path + path_step(serializer, parts, i), depth + 1)
            for i, part in enumerate(parts)
        ]
        return node

    def _split(self, value: object, serializer: Serializer, digest: bytes | None) -> Parts:
        if digest is None:
            return serializer.split(value)
        parts = self._earlier.get(digest) or serializer.split(value)
        self.encoded[digest] = parts if digest in self._earlier else None
        return parts

    def _add_part(self, data: bytes) -> dict[str, Any]:
        """A scratch model's tensor is the end of a `.npy` among the weights, so it is shared."""
        if len(data) >= _MIN_SHARED_BYTES:
            index = self._tails.setdefault(data[-_TAIL_BYTES:], len(self.parts))
            if index < len(self.parts) and self.parts[index].endswith(data):
                return {"bytes": index, "last": len(data)}
        self.parts.append(data)
        return {"bytes": len(self.parts) - 1}

    def _can_find_class(self, kind: type) -> bool:
        return bool(self._originals.path_of(kind)) or find_by_name(name_of(kind)) is kind

    def _remember(self, value: object, reference: dict[str, Any]) -> dict[str, Any]:
        self._seen[id(value)] = (value, reference)
        return reference

    def _leave_out(self, value: object, path: str, origin: str | None) -> Any:
        self.unsaved[path] = type(value).__name__
        return {"unsaved": origin}
