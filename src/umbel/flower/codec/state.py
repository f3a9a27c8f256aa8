"""Saves a strategy's state as JSON and bytes, with no pickle, and restores it in place.

A resumed app builds its strategy again, and may hold its own references into it, such as a list
that it reads at the end. So the objects that exist when `start` is called, here named the
originals, are indexed by their paths, such as `strategy.history[0]`. A saved original is restored
into the object at the same path in the new process. Only objects that were made later are built
anew.

The keys of the JSON nodes ("form" for a serializer's name, "parts", "origin" and so on) and the
paths are stored in checkpoints, so they must not change.
"""

import enum
import functools
import logging
import math
import re
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from flwr.app import Array
from flwr.serverapp import Grid

from umbel.flower.codec.serializers import (
    OBJECT,
    SERIALIZERS,
    STATE_DICT,
    Parts,
    Serializer,
    find_by_name,
    is_plain_torch_module,
    name_of,
    serializer_for,
)
from umbel.flower.codec.variables import Variable, indirect_variables_of, variables_of
from umbel.runs.blobs import Document

_MAX_DEPTH = 64
_MAX_WATCHED_ITEMS = 1000
_VARIABLES = "variables"
_PLAIN = {type(None), bool, int, str}
_STATELESS = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.ModuleType,
    functools.partial,
    logging.Logger,
    re.Pattern,
    np.dtype,
    np.ufunc,
    Grid,
)
_STATELESS_NAMES = {"torch:device", "torch:dtype"}


class RestoreError(Exception):
    """The saved state does not fit the objects of this process."""


class _SaveMode(enum.IntEnum):
    """How to treat originals. One that is not saved stays as the resumed app has made it."""

    FULL = 0
    """Save each, and list those that cannot be saved in `unsaved`."""
    QUIET = 1
    """Save each, but list none. This is for the insides of a PyTorch module, such as its hooks."""
    LIGHT = 2
    """As QUIET, but skip what looks like a data set or a model, which code only reads or loads."""


class StateCodec:
    """Saves and restores values that may refer to the objects under `roots`.

    The objects under `extra_roots`, and the variables that the code under either uses, are saved
    too, but only once they have changed and only if they are small. They hold test sets and loaders
    as often as they hold histories and best scores.
    """

    def __init__(
        self,
        roots: Mapping[str, object] | None = None,
        extra_roots: Mapping[str, object] | None = None,
    ) -> None:
        self.unsaved: dict[str, str] = {}
        """The path and the type of each value that has had to be left out."""
        self._paths: dict[int, tuple[str, object]] = {}
        self._constants: set[int] = set()
        self._indirect: dict[str, Variable] | None = None
        self._indirect_before: dict[str, Document] = {}
        indexer = _Saver(self._paths, self._constants, is_indexing=True)
        indexer.save_all(roots or {}, _SaveMode.FULL)
        indexer.save_all(extra_roots or {}, _SaveMode.LIGHT)
        self._variables = variables_of([value for _, value in self._paths.values()])
        for name, value in (extra_roots or {}).items():
            self._variables[name] = Variable(lambda value=value: value, lambda _: None)  # type: ignore[misc]
        indexer.save_all(_values(self._variables), _SaveMode.LIGHT)
        self._originals = dict(self._paths.values())
        self._variables_before = self._snapshots(self._variables)

    def watch_indirect_variables(self) -> None:
        """Note the present values of the variables that the app's code reaches only through calls.

        One phase of a round may leave something in them for the next. A snapshot between the
        phases, taken `with_indirect_variables`, holds those that have changed since this call, as
        far as they can be saved.
        """
        if self._indirect is None:
            self._indirect = indirect_variables_of(self._variables)
            indexer = _Saver(self._paths, self._constants, is_indexing=True)
            indexer.save_all(_values(self._indirect), _SaveMode.LIGHT)
            self._originals = dict(self._paths.values())
        self._indirect_before = self._snapshots(self._indirect)

    def _changed_indirect_variables(self) -> dict[str, object]:
        changed = {}
        for name, value in _values(self._indirect or {}).items():
            saver = _Saver(self._paths, self._constants, is_indexing=False)
            now = Document(saver.save(value, name, 0, _SaveMode.LIGHT), saver.parts)
            if now != self._indirect_before.get(name) and not saver.unsaved:
                changed[name] = value
        return changed

    def save(
        self, values: Mapping[str, object], *, with_indirect_variables: bool = False
    ) -> Document:
        """Take a snapshot of named values. In `unsaved`, a path begins with one of these names."""
        # A variable that has not changed is left alone, so it may differ in a resumed process.
        changed = {
            name: value
            for name, value in _values(self._variables).items()
            if self._snapshot(name, value) != self._variables_before.get(name)
        }
        if with_indirect_variables:
            changed |= self._changed_indirect_variables()
        saver = _Saver(self._paths, self._constants, is_indexing=False)
        tree = saver.save_all(values, _SaveMode.FULL)
        if changed:
            tree[_VARIABLES] = saver.save_all(changed, _SaveMode.LIGHT)
        self.unsaved |= saver.unsaved
        return Document(tree, saver.parts)

    def restore(
        self, document: Document, visit: Callable[[object], None] | None = None
    ) -> dict[str, Any]:
        """Put the originals and the variables back as they were saved, and return the named values.

        `visit` is then called with each mutable object that has been restored.
        """
        restorer, tree = _Restorer(self._originals, document.parts), dict(document.tree)
        variables = tree.pop(_VARIABLES, {})
        values = {name: restorer.restore(node) for name, node in tree.items()}
        known = self._variables | (self._indirect or {})
        for name, node in variables.items():
            value = restorer.restore(node)
            if name in known:
                known[name].set(value)
        if visit:
            for value in restorer.restored.values():
                visit(value)
        return values

    @staticmethod
    def pick(document: Document, name: str) -> Any:
        """Restore one plain value of a snapshot. The others may need the app's code."""
        shared, nodes = {}, list(document.tree.values())
        for node in nodes:
            if isinstance(node, dict):
                nodes += node.get("parts", ())
                shared[node.get("id")] = node
        return _Restorer({}, document.parts, shared).restore(document.tree[name])

    def _snapshots(self, variables: Mapping[str, Variable]) -> dict[str, Document]:
        return {name: self._snapshot(name, value) for name, value in _values(variables).items()}

    def _snapshot(self, name: str, value: object) -> Document:
        saver = _Saver(self._paths, self._constants, is_indexing=False)
        return Document(saver.save(value, name, 0, _SaveMode.LIGHT), saver.parts)


def _values(variables: Mapping[str, Variable]) -> dict[str, object]:
    values = {}
    for name, variable in variables.items():
        with suppress(KeyError, ValueError):
            values[name] = variable.get()
    return values


class _Saver:
    """Turns values into JSON nodes, and collects their bytes in `parts`.

    With `is_indexing` it is run for its side effects: it adds each object that it meets to `paths`,
    as an original, and those that LIGHT mode skips to `constants`.
    """

    def __init__(
        self, paths: dict[int, tuple[str, object]], constants: set[int], *, is_indexing: bool
    ) -> None:
        self.parts: list[bytes] = []
        self.unsaved: dict[str, str] = {}
        self._paths = paths
        self._constants = constants
        self._is_indexing = is_indexing
        # By id. Each value is held so that no other object can take its id.
        self._seen: dict[int, tuple[object, dict[str, int]]] = {}

    def save_all(self, values: Mapping[str, object], mode: _SaveMode) -> dict[str, Any]:
        return {name: self.save(value, name, 0, mode) for name, value in values.items()}

    def save(self, value: Any, path: str, depth: int, mode: _SaveMode) -> Any:
        kind: type = type(value)
        if kind in _PLAIN or (kind is float and math.isfinite(value)):
            return value
        if seen := self._seen.get(id(value)):
            return seen[1]
        if kind is bytes:
            self.parts.append(value)
            return self._remember(value, {"bytes": len(self.parts) - 1})
        if self._is_indexing and id(value) not in self._paths:
            self._paths[id(value)] = (path, value)
            if mode is _SaveMode.LIGHT and _looks_constant(value):
                self._constants.add(id(value))
        origin = {"origin": self._paths[id(value)][0]} if id(value) in self._paths else {}
        if mode is _SaveMode.LIGHT and id(value) in self._constants:
            return origin
        if isinstance(value, _STATELESS) or name_of(kind) in _STATELESS_NAMES:
            if find_by_name(name_of(value)) is value:
                return {"code": name_of(value)}
            return origin or self._leave_out(value, path, origin, mode)
        return self._split(value, path, depth, origin, mode)

    def _split(self, value: Any, path: str, depth: int, origin: Any, mode: _SaveMode) -> Any:
        kind: type = type(value)
        serializer = serializer_for(kind, is_original=bool(origin))
        has_unknown_class = serializer is OBJECT and not (origin or self._can_find_class(kind))
        if not serializer or has_unknown_class or depth > _MAX_DEPTH:
            return self._leave_out(value, path, origin, mode)
        is_array_like = serializer.fill and (serializer is STATE_DICT or serializer.fixed is None)
        if self._is_indexing and is_array_like:
            return None  # arrays and the like hold no originals, and are costly to split
        try:
            parts = serializer.split(value)
        except Exception:  # such as an array of objects, or a sparse tensor
            return self._leave_out(value, path, origin, mode)
        node: dict[str, Any] = {"form": serializer.name}
        if serializer.fill:
            node |= {"id": self._remember(value, {"same": len(self._seen)})["same"], **origin}
        if serializer is OBJECT and is_plain_torch_module(kind):
            mode = max(mode, _SaveMode.QUIET)
        node["parts"] = [
            part
            if type(part) in _PLAIN
            else self.save(part, path + _path_step(serializer, parts, i), depth + 1, mode)
            for i, part in enumerate(parts)
        ]
        return node

    def _can_find_class(self, kind: type) -> bool:
        return id(kind) in self._paths or find_by_name(name_of(kind)) is kind

    def _remember(self, value: object, reference: dict[str, int]) -> dict[str, int]:
        self._seen[id(value)] = (value, reference)
        return reference

    def _leave_out(self, value: object, path: str, origin: Any, mode: _SaveMode) -> Any:
        if mode is _SaveMode.FULL or not origin:
            self.unsaved[path] = type(value).__name__
        return {"unsaved": origin.get("origin")}


def _looks_constant(value: Any) -> bool:
    """Whether a value looks like a model or a data set, and not like the app's own state."""
    kind: type = type(value)
    if kind is Array or hasattr(kind, "state_dict"):
        return True
    if hasattr(kind, "shape") and serializer_for(kind, is_original=True):
        return bool(math.prod(value.shape) > _MAX_WATCHED_ITEMS)
    return isinstance(value, list | tuple | dict | set) and len(value) > _MAX_WATCHED_ITEMS


def _path_step(serializer: Serializer, parts: Parts, index: int) -> str:
    """Return what the part at `index` adds to the path of its owner, such as `.name` or `[3]`."""
    if serializer is OBJECT:
        return f".{parts[index - 1]}" if index else ".__class__"
    place = index - (serializer.fixed or 0)
    is_mapping = serializer.name.lower().endswith(("dict", "record", "counter"))
    is_value = is_mapping and place > 0 and place % 2 == 1
    if is_value and isinstance(parts[index - 1], int | str):
        return f"[{parts[index - 1]!r}]"
    return f"[{place}]" if serializer.name in ("list", "tuple", "deque") else f"<{place}>"


class _Restorer:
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
        match node:
            case {"form": name, "parts": parts}:
                return self._build(SERIALIZERS[name], parts, node)
            case {"bytes": index}:
                return self._parts[index]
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
