"""Turns the JSON nodes that `Saver` has made back into values, or into hashes of them."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from umbel.flower.codec.serializers import SERIALIZERS, Serializer, find_by_name, serializer_for
from umbel.runs.blobs import Document


class RestoreError(Exception):
    """The saved state does not fit the objects of this process."""


class Restorer:
    """Turns JSON nodes back into values, in place where they are originals.

    If only a part of a snapshot is restored, it may refer to nodes in the other parts. `skipped`
    has those nodes, by their ids.
    """

    def __init__(
        self,
        originals: Mapping[str, object],
        parts: Sequence[bytes],
        skipped: Mapping[Any, Any] | None = None,
    ) -> None:
        self._skipped = skipped or {}
        self._originals = originals
        self._parts = parts
        self.restored: dict[int, object] = {}

    def restore(self, node: Any) -> Any:
        """Return the value of a node."""
        match node:
            case {"form": name, "parts": parts}:
                return self._build(SERIALIZERS[name], parts, node)
            case {"bytes": _}:
                return bytes_of(node, self._parts)
            case {"same": number}:
                is_new = number not in self.restored
                return self.restore(self._skipped[number]) if is_new else self.restored[number]
            case {"code": name}:
                if (code := find_by_name(name)) is None:
                    raise RestoreError(f"{name} cannot be found")
                return code
            case {"origin": path}:
                if path not in self._originals:
                    raise RestoreError(f"{path} no longer exists")
                return self._originals[path]
            case {"unsaved": path}:
                return self._originals.get(path)
        return node

    def _build(self, serializer: Serializer, nodes: list[Any], node: dict[str, Any]) -> Any:
        parts = [self.restore(part) for part in nodes[: serializer.fixed]]
        value = self._originals.get(node.get("origin", ""))
        kind: type = type(value)
        is_in_place = value is not None and serializer_for(kind, is_original=True) is serializer
        try:
            value = value if is_in_place else serializer.make(*parts)
            if serializer.fill:
                self.restored[node["id"]] = value
                parts += [self.restore(part) for part in nodes[len(parts) :]]
                if is_in_place or serializer.fixed is not None:
                    serializer.fill(value, *parts)
        except RestoreError:
            raise
        except Exception as error:
            raise RestoreError(f"{node.get('origin', serializer.name)}: {error}") from None
        return value


def bytes_of(node: Mapping[str, int], parts: Sequence[bytes]) -> bytes:
    """The part, or the end of a part, that a node refers to."""
    return parts[node["bytes"]][-node.get("last", 0) :]


def nodes_by_id(document: Document) -> dict[int, Any]:
    """The nodes that other nodes may refer to."""
    found, nodes = {}, list(document.tree.values())
    for node in nodes:
        if isinstance(node, dict):
            nodes += node.get("parts", ()) if "form" in node else node.values()
            if "id" in node and "form" in node:
                found[node["id"]] = node
    return found


def digests_of_nodes(document: Document, nodes: Mapping[str, Any]) -> dict[str, str]:
    """Hash the value of each node, however it is shared with others or laid out in the document."""
    shared, known = nodes_by_id(document), dict[int, str]()

    def digest(node: Any) -> str:
        match node:
            case {"same": number}:
                return known.get(number) or digest(shared[number])
            case {"form": form, "parts": parts}:
                known[node.get("id", -1)] = "cycle"
                name = _hash(repr([form, *map(digest, parts)]).encode())
                known[node.get("id", -1)] = name
                return name
            case {"bytes": _}:
                return _hash(bytes_of(node, document.parts))
        return repr(node)

    return {name: digest(node) for name, node in nodes.items()}


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
