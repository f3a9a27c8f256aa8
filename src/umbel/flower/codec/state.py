"""Saves a strategy's state as JSON and bytes, with no pickle, and restores it in place.

A resumed app builds its strategy anew, and may hold its own references into it, such as a list
that it reads at the end. So the objects that are there when `start` is called, the originals, are
noted by their paths. A saved original is restored into its twin in the new process, and only what
was made later is built afresh.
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
    FORMS,
    OBJECT,
    STATE_DICT,
    Parts,
    Serializer,
    find,
    form_of,
    is_plain_module,
    name_of,
)
from umbel.flower.codec.variables import Variable, variables_behind, variables_of
from umbel.runs.blobs import Document

_DEEPEST = 64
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
    """Saved state does not fit the objects of this process."""


class _Care(enum.IntEnum):
    """How an original is treated. One that is not saved stays as the resumed app has made it."""

    FULL = 0
    """It is saved, or named as unsaved."""
    QUIET = 1
    """It is not named. This is for the insides of a PyTorch module, such as its hooks."""
    LIGHT = 2
    """Nor is it saved if it looks like a data set or a model, which code only reads or loads."""


class StateCodec:
    """Saves and restores values that may refer to the objects under `roots`.

    What is `nearby`, and the variables that the code of both uses, are watched too, but lightly:
    these hold test sets and loaders as often as they hold histories and best scores.
    """

    def __init__(
        self, roots: Mapping[str, object] | None = None, nearby: Mapping[str, object] | None = None
    ) -> None:
        self.unsaved: dict[str, str] = {}
        """The path and the type of each value that has had to be left out."""
        self._paths: dict[int, tuple[str, object]] = {}
        self._constants: set[int] = set()
        self._scratch: dict[str, Variable] | None = None
        self._scratch_before: dict[str, Document] = {}
        survey = _Saver(self._paths, self._constants, is_survey=True)
        survey.save_all(roots or {}, _Care.FULL)
        survey.save_all(nearby or {}, _Care.LIGHT)
        self._variables = variables_of([value for _, value in self._paths.values()])
        for name, value in (nearby or {}).items():
            self._variables[name] = Variable(lambda value=value: value, lambda _: None)  # type: ignore[misc]
        survey.save_all(_values(self._variables), _Care.LIGHT)
        self._originals = dict(self._paths.values())
        self._at_first = {
            name: self._look_at(name, v) for name, v in _values(self._variables).items()
        }

    def watch_scratch(self) -> None:
        """Also follow the app's calls, and note the variables there as they are now.

        One phase of a round may leave something in them for the next. A snapshot in between
        then holds those that have changed since, as far as they can be saved.
        """
        if self._scratch is None:
            self._scratch = variables_behind(self._variables)
            survey = _Saver(self._paths, self._constants, is_survey=True)
            survey.save_all(_values(self._scratch), _Care.LIGHT)
            self._originals = dict(self._paths.values())
        values = _values(self._scratch)
        self._scratch_before = {name: self._look_at(name, v) for name, v in values.items()}

    def _changed_scratch(self) -> dict[str, object]:
        changed = {}
        for name, value in _values(self._scratch or {}).items():
            saver = _Saver(self._paths, self._constants, is_survey=False)
            now = Document(saver.save(value, name, 0, _Care.LIGHT), saver.parts)
            if now != self._scratch_before.get(name) and not saver.unsaved:
                changed[name] = value
        return changed

    def save(self, values: Mapping[str, object], *, with_scratch: bool = False) -> Document:
        """Take a snapshot. The names begin the paths of what cannot be saved."""
        # A variable that has not changed is left alone, so it may differ in a resumed process.
        changed = {
            name: value
            for name, value in _values(self._variables).items()
            if self._look_at(name, value) != self._at_first.get(name)
        }
        if with_scratch:
            changed |= self._changed_scratch()
        saver = _Saver(self._paths, self._constants, is_survey=False)
        tree = saver.save_all(values, _Care.FULL)
        if changed:
            tree[_VARIABLES] = saver.save_all(changed, _Care.LIGHT)
        self.unsaved |= saver.unsaved
        return Document(tree, saver.parts)

    def restore(
        self, document: Document, visit: Callable[[object], None] | None = None
    ) -> dict[str, Any]:
        """Put the originals and the variables back as they were saved, and return the values.

        `visit` is then given each mutable object that has been restored.
        """
        restorer, tree = _Restorer(self._originals, document.parts), dict(document.tree)
        variables = tree.pop(_VARIABLES, {})
        values = {name: restorer.restore(node) for name, node in tree.items()}
        known = self._variables | (self._scratch or {})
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
        """One plain value of a snapshot. The rest may need an app that is not here."""
        shared, nodes = {}, list(document.tree.values())
        for node in nodes:
            if isinstance(node, dict):
                nodes += node.get("parts", ())
                shared[node.get("id")] = node
        return _Restorer({}, document.parts, shared).restore(document.tree[name])

    def _look_at(self, name: str, value: object) -> Document:
        saver = _Saver(self._paths, self._constants, is_survey=False)
        return Document(saver.save(value, name, 0, _Care.LIGHT), saver.parts)


def _values(variables: Mapping[str, Variable]) -> dict[str, object]:
    values = {}
    for name, variable in variables.items():
        with suppress(KeyError, ValueError):
            values[name] = variable.get()
    return values


class _Saver:
    """In a survey, it fills `paths` with the originals, and `constants` with those not to save."""

    def __init__(
        self, paths: dict[int, tuple[str, object]], constants: set[int], *, is_survey: bool
    ) -> None:
        self.parts: list[bytes] = []
        self.unsaved: dict[str, str] = {}
        self._paths = paths
        self._constants = constants
        self._is_survey = is_survey
        # By id. Each value is held, or its id could pass to another.
        self._seen: dict[int, tuple[object, dict[str, int]]] = {}

    def save_all(self, values: Mapping[str, object], care: _Care) -> dict[str, Any]:
        return {name: self.save(value, name, 0, care) for name, value in values.items()}

    def save(self, value: Any, path: str, depth: int, care: _Care) -> Any:
        kind: type = type(value)
        if kind in _PLAIN or (kind is float and math.isfinite(value)):
            return value
        if seen := self._seen.get(id(value)):
            return seen[1]
        if kind is bytes:
            self.parts.append(value)
            return self._remember(value, {"bytes": len(self.parts) - 1})
        if self._is_survey and id(value) not in self._paths:
            self._paths[id(value)] = (path, value)
            if care is _Care.LIGHT and _looks_constant(value):
                self._constants.add(id(value))
        origin = {"origin": self._paths[id(value)][0]} if id(value) in self._paths else {}
        if care is _Care.LIGHT and id(value) in self._constants:
            return origin
        if isinstance(value, _STATELESS) or name_of(kind) in _STATELESS_NAMES:
            if find(name_of(value)) is value:
                return {"code": name_of(value)}
            return origin or self._leave_out(value, path, origin, care)
        return self._take_apart(value, path, depth, origin, care)

    def _take_apart(self, value: Any, path: str, depth: int, origin: Any, care: _Care) -> Any:
        kind: type = type(value)
        form = form_of(kind, is_original=bool(origin))
        is_lost = form is OBJECT and not (origin or self._can_name(kind))
        if not form or is_lost or depth > _DEEPEST:
            return self._leave_out(value, path, origin, care)
        if self._is_survey and (form is STATE_DICT or form.fixed is None) and form.fill:
            return None  # arrays and the like hold no originals, and are costly to take apart
        try:
            parts = form.split(value)
        except Exception:  # such as an array of objects, or a sparse tensor
            return self._leave_out(value, path, origin, care)
        node: dict[str, Any] = {"form": form.name}
        if form.fill:
            node |= {"id": self._remember(value, {"same": len(self._seen)})["same"], **origin}
        if form is OBJECT and is_plain_module(kind):
            care = max(care, _Care.QUIET)
        node["parts"] = [
            part
            if type(part) in _PLAIN
            else self.save(part, path + _step(form, parts, i), depth + 1, care)
            for i, part in enumerate(parts)
        ]
        return node

    def _can_name(self, kind: type) -> bool:
        return id(kind) in self._paths or find(name_of(kind)) is kind

    def _remember(self, value: object, reference: dict[str, int]) -> dict[str, int]:
        self._seen[id(value)] = (value, reference)
        return reference

    def _leave_out(self, value: object, path: str, origin: Any, care: _Care) -> Any:
        if care is _Care.FULL or not origin:
            self.unsaved[path] = type(value).__name__
        return {"unsaved": origin.get("origin")}


def _looks_constant(value: Any) -> bool:
    kind: type = type(value)
    if kind is Array or hasattr(kind, "state_dict"):
        return True
    if hasattr(kind, "shape") and form_of(kind, is_original=True):
        return bool(math.prod(value.shape) > _MAX_WATCHED_ITEMS)
    return isinstance(value, list | tuple | dict | set) and len(value) > _MAX_WATCHED_ITEMS


def _step(form: Serializer, parts: Parts, index: int) -> str:
    """What a part adds to the path of its owner."""
    if form is OBJECT:
        return f".{parts[index - 1]}" if index else ".__class__"
    place = index - (form.fixed or 0)
    is_value = form.name.lower().endswith(("dict", "record", "counter")) and place % 2 and place > 0
    if is_value and isinstance(parts[index - 1], int | str):
        return f"[{parts[index - 1]!r}]"
    return f"[{place}]" if form.name in ("list", "tuple", "deque") else f"<{place}>"


class _Restorer:
    """`skipped` has the nodes, by their ids, that may be referred to without being restored."""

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
                return self._put_together(FORMS[name], parts, node)
            case {"bytes": index}:
                return self._parts[index]
            case {"same": number}:
                is_new = number not in self.restored
                return self.restore(self._skipped[number]) if is_new else self.restored[number]
            case {"code": name}:
                if (code := find(name)) is None:
                    raise RestoreError(f"{name} cannot be found")
                return code
            case {"origin": path}:
                if path not in self._originals:
                    raise RestoreError(f"{path} no longer exists")
                return self._originals[path]
            case {"unsaved": path}:
                return self._originals.get(path)
        return node

    def _put_together(self, form: Serializer, nodes: list[Any], node: dict[str, Any]) -> Any:
        parts = [self.restore(part) for part in nodes[: form.fixed]]
        value = self._originals.get(node.get("origin", ""))
        kind: type = type(value)
        is_twin = value is not None and form_of(kind, is_original=True) is form
        try:
            value = value if is_twin else form.make(*parts)
            if form.fill:
                self.restored[node["id"]] = value
                parts += [self.restore(part) for part in nodes[len(parts) :]]
                if is_twin or form.fixed is not None:
                    form.fill(value, *parts)
        except RestoreError:
            raise
        except Exception as error:
            raise RestoreError(f"{node.get('origin', form.name)}: {error}") from None
        return value
