"""Saves a ServerApp's state as JSON and bytes, with no pickle, and restores it in place."""

import sys
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import Any

from umbel.flower.app.modules import is_own_module
from umbel.flower.codec.fingerprint import fingerprint
from umbel.flower.codec.originals import Originals
from umbel.flower.codec.restorer import Restorer, digests_of_nodes, nodes_by_id
from umbel.flower.codec.saver import EncodedArrays, Saver
from umbel.flower.codec.serializers import find_by_name
from umbel.flower.codec.variables import Variable, values_of, variables_of, variables_of_module
from umbel.runs.blobs import Document

VARIABLES = "variables"


class StateCodec:
    """Saves and restores values that may refer to the objects under `roots`.

    It also saves `variables`, and all that the app's code under either can reach in closures,
    modules and classes, each from when it has changed. One that never changes, such as a test set
    or a setting, stays as the resumed app makes it.
    """

    def __init__(
        self,
        roots: Mapping[str, object] | None = None,
        variables: Mapping[str, Variable] | None = None,
    ) -> None:
        self.unsaved: dict[str, str] = {}
        """The path and the type of each value that the last snapshot has had to leave out."""
        self._originals = Originals()
        self._variables: dict[str, Variable] = {}
        self._changed: set[str] = set()
        self._encoded: EncodedArrays = {}
        self._modules = set(sys.modules) if roots or variables else None
        objects = self._originals.add(roots or {}, are_variables=False)
        objects += self._originals.add(values_of(variables or {}), are_variables=True)
        self._follow({**variables_of(objects), **(variables or {})}, are_variables=True)
        self._fingerprints = _fingerprints(values_of(self._variables))

    def values(self) -> dict[str, object]:
        """The present value of each variable that is followed."""
        return values_of(self._variables)

    def path_of(self, value: object) -> str | None:
        """The path of an object that existed when the loop began, or None for any other."""
        return self._originals.path_of(value)

    def always_save(self, names: Iterable[str]) -> None:
        """Save these variables although they have not changed."""
        self._changed.update(names)

    def save(self, values: Mapping[str, object], without: Container[str] = ()) -> Document:
        """Take a snapshot of named values, and of the variables but for those in `without`.

        In `unsaved`, a path begins with the name of a value or of a variable.
        """
        saver = Saver(self._originals, self._encoded)
        tree = {name: saver.save(value, name) for name, value in values.items()}
        saver.is_in_variables = True
        changed = self.changed_values().items()
        variables = {name: saver.save(v, name) for name, v in changed if name not in without}
        self.unsaved, self._encoded = dict(saver.unsaved), saver.encoded
        return Document(tree | {VARIABLES: variables} if variables else tree, saver.parts)

    def restore(
        self, document: Document, visit: Callable[[object], None] | None = None
    ) -> dict[str, Any]:
        """Put the originals and the variables back as they were saved, and return the named values.

        `visit` is then called with each mutable object that has been restored.
        """
        tree = dict(document.tree)
        variables = tree.pop(VARIABLES, {})
        for name in variables.keys() - self._variables.keys():
            find_by_name(name)  # imports its module, if the app did that during the rounds
        self._follow_new_modules()
        restorer = Restorer(self._originals.by_path, document.parts)
        values = {name: restorer.restore(node) for name, node in tree.items()}
        for name, node in variables.items():
            value = restorer.restore(node)
            if name in self._variables:
                self._variables[name].set(value)
        self._changed.update(variables)
        if visit:
            for value in restorer.restored.values():
                visit(value)
        return values

    def assign(self, name: str, value: object) -> bool:
        """Set a variable, and say whether it is one that can be set."""
        if variable := self._variables.get(name):
            variable.set(value)
        return variable is not None and variable.get() is value

    @staticmethod
    def pick(document: Document, name: str) -> Any:
        """Restore one plain value of a snapshot. The others may need the app's code."""
        return Restorer({}, document.parts, nodes_by_id(document)).restore(document.tree[name])

    @staticmethod
    def digests(document: Document, names: Collection[str]) -> dict[str, str]:
        """Hash these values of a snapshot, and each of its variables."""
        nodes = {name: node for name, node in document.tree.items() if name in names}
        return digests_of_nodes(document, nodes | document.tree.get(VARIABLES, {}))

    def _follow(self, variables: Mapping[str, Variable], *, are_variables: bool) -> list[str]:
        """Add variables, those that the code in them uses, and so on. Returns the new names."""
        count = len(self._variables)
        while variables:
            self._variables |= variables
            objects = self._originals.add(values_of(variables), are_variables=are_variables)
            variables = self._unknown(variables_of(objects))
        return list(self._variables)[count:]

    def _unknown(self, variables: Mapping[str, Variable]) -> dict[str, Variable]:
        """A cell whose name is taken may belong to another closure from the same factory."""
        known, values = values_of(self._variables), values_of(variables)
        unknown = {}
        for name, variable in variables.items():
            if name not in self._variables:
                unknown[name] = variable
            elif "<locals>" in name and known.get(name) is not values.get(name):
                unknown[f"{name} {len(self._variables)}"] = variable
        return unknown

    def _follow_new_modules(self) -> None:
        """Nobody knows what a module that was imported meanwhile began with, so all is saved."""
        if self._modules is not None and len(sys.modules) != len(self._modules):
            present, known = set(sys.modules), self._modules
            self._modules = present
            for module in sorted(filter(is_own_module, present - known)):
                variables = self._unknown(variables_of_module(module))
                self.always_save(self._follow(variables, are_variables=False))

    def changed_values(self) -> dict[str, object]:
        """The variables that have changed at any time since this codec was made."""
        self._follow_new_modules()
        values = values_of(self._variables)
        watched = {name: value for name, value in values.items() if name not in self._changed}
        self._changed.update(
            name
            for name, now in _fingerprints(watched).items()
            if now != self._fingerprints.get(name)
        )
        return {name: value for name, value in values.items() if name in self._changed}


def _fingerprints(values: Mapping[str, object]) -> dict[str, bytes]:
    distinct = {id(value): value for value in values.values()}
    taken = {key: fingerprint(value) for key, value in distinct.items()}
    return {name: taken[id(value)] for name, value in values.items()}
