"""Saves a strategy's state as JSON and bytes, with no pickle, and restores it in place.

A resumed app builds its strategy anew, and may hold its own references into it, such as a list
that it reads at the end. So the objects that are there when `start` is called, the originals, are
noted by their paths. A saved original is restored into its twin in the new process, and only what
was made later is built afresh.
"""

import functools
import logging
import math
import re
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flwr.serverapp import Grid

from umbel.flower.forms import FORMS, OBJECT, STATE_DICT, Form, Parts, find, form_of, name_of
from umbel.runs.blobs import Document

_DEEPEST = 64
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
    """Saved state does not fit the objects of this process."""


class State:
    """Saves and restores values that may refer to the objects under `roots`."""

    def __init__(self, roots: Mapping[str, object] | None = None) -> None:
        self.unsaved: dict[str, str] = {}
        """The path and the type of each value that has had to be left out."""
        survey = _Saver({}, is_survey=True)
        for name, root in (roots or {}).items():
            survey.save(root, name, 0)
        self._paths = survey.paths
        self._originals = dict(self._paths.values())

    def save(self, values: Mapping[str, object]) -> Document:
        """Take a snapshot. The names begin the paths of what cannot be saved."""
        saver = _Saver(self._paths, is_survey=False)
        tree = {name: saver.save(value, name, 0) for name, value in values.items()}
        self.unsaved |= saver.unsaved
        return Document(tree, saver.parts)

    def restore(self, document: Document) -> dict[str, Any]:
        """Put the originals back as they were saved, and return the values."""
        restorer = _Restorer(self._originals, document.parts)
        return {name: restorer.restore(node) for name, node in document.tree.items()}


class _Saver:
    def __init__(self, paths: dict[int, tuple[str, object]], *, is_survey: bool) -> None:
        self.paths = paths
        self.parts: list[bytes] = []
        self.unsaved: dict[str, str] = {}
        self._is_survey = is_survey
        # By id. Each value is held, or its id could pass to another.
        self._seen: dict[int, tuple[object, dict[str, int]]] = {}

    def save(self, value: Any, path: str, depth: int) -> Any:
        kind: type = type(value)
        if kind in _PLAIN or (kind is float and math.isfinite(value)):
            return value
        if seen := self._seen.get(id(value)):
            return seen[1]
        if kind is bytes:
            self.parts.append(value)
            return self._remember(value, {"bytes": len(self.parts) - 1})
        if self._is_survey:
            self.paths.setdefault(id(value), (path, value))
        origin = {"origin": self.paths[id(value)][0]} if id(value) in self.paths else {}
        if isinstance(value, _STATELESS) or name_of(kind) in _STATELESS_NAMES:
            if find(name_of(value)) is value:
                return {"code": name_of(value)}
            return origin or self._leave_out(value, path, origin)
        if depth > _DEEPEST or not (form := form_of(kind, is_original=bool(origin))):
            return self._leave_out(value, path, origin)
        return self._take_apart(value, form, path, depth, origin)

    def _take_apart(self, value: Any, form: Form, path: str, depth: int, origin: Any) -> Any:
        if self._is_survey and (form is STATE_DICT or form.fixed is None) and form.fill:
            return None  # arrays and the like hold no originals, and are costly to take apart
        try:
            parts = form.split(value)
        except Exception:  # such as an array of objects, or a sparse tensor
            return self._leave_out(value, path, origin)
        if form is OBJECT and not origin and not self._can_name(type(value)):
            return self._leave_out(value, path, origin)
        node: dict[str, Any] = {"form": form.name}
        if form.fill:
            node |= {"id": self._remember(value, {"same": len(self._seen)})["same"], **origin}
        node["parts"] = [
            part
            if type(part) in _PLAIN
            else self.save(part, path + _step(form, parts, i), depth + 1)
            for i, part in enumerate(parts)
        ]
        return node

    def _can_name(self, kind: type) -> bool:
        return id(kind) in self.paths or find(name_of(kind)) is kind

    def _remember(self, value: object, reference: dict[str, int]) -> dict[str, int]:
        self._seen[id(value)] = (value, reference)
        return reference

    def _leave_out(self, value: object, path: str, origin: Any) -> Any:
        self.unsaved[path] = type(value).__name__
        return origin or None


def _step(form: Form, parts: Parts, index: int) -> str:
    """What a part adds to the path of its owner."""
    if form is OBJECT:
        return f".{parts[index - 1]}" if index else ".__class__"
    place = index - (form.fixed or 0)
    is_value = form.name.lower().endswith(("dict", "record", "counter")) and place % 2 and place > 0
    if is_value and isinstance(parts[index - 1], int | str):
        return f"[{parts[index - 1]!r}]"
    return f"[{place}]" if form.name in ("list", "tuple", "deque") else f"<{place}>"


class _Restorer:
    def __init__(self, originals: Mapping[str, object], parts: Sequence[bytes]) -> None:
        self._originals = originals
        self._parts = parts
        self._restored: dict[int, object] = {}

    def restore(self, node: Any) -> Any:
        match node:
            case {"form": name, "parts": parts}:
                return self._put_together(FORMS[name], parts, node)
            case {"bytes": index}:
                return self._parts[index]
            case {"same": number}:
                return self._restored[number]
            case {"code": name}:
                if (code := find(name)) is None:
                    raise RestoreError(f"{name} is not imported, or no longer exists")
                return code
            case {"origin": path}:
                if path not in self._originals:
                    raise RestoreError(f"{path} no longer exists")
                return self._originals[path]
        return node

    def _put_together(self, form: Form, nodes: list[Any], node: dict[str, Any]) -> Any:
        parts = [self.restore(part) for part in nodes[: form.fixed]]
        value = self._originals.get(node.get("origin", ""))
        kind: type = type(value)
        is_twin = value is not None and form_of(kind, is_original=True) is form
        try:
            value = value if is_twin else form.make(*parts)
            if form.fill:
                self._restored[node["id"]] = value
                parts += [self.restore(part) for part in nodes[len(parts) :]]
                if is_twin or form.fixed is not None:
                    form.fill(value, *parts)
        except RestoreError:
            raise
        except Exception as error:
            raise RestoreError(f"{node.get('origin', form.name)}: {error}") from None
        return value
