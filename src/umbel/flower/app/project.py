"""Reads an app's `pyproject.toml` and its run config.

This file does not import Flower, which is slow, so that a mistake in either is reported at once.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.formats import check_printable, parse_toml, read_toml
from umbel.spelling import suggest

Value = bool | int | float | str
RunConfig = dict[str, Value]
Overrides = Mapping[str, object] | str | Path | Sequence[str]

_FILE = "pyproject.toml"
_MAX_SECTION_CHARACTERS = 1000
_REFERENCE = re.compile(r"[\w-]+(\.[\w-]+)*:\w+(\.\w+)*")
_PAIR = re.compile(r"""\s*(?P<key>[^\s=]+)\s*=\s*(?P<value>"(\\.|[^"\\])*"|'[^']*'|\S+)""")


@dataclass(frozen=True, slots=True)
class Project:
    """A Flower app as its `pyproject.toml` describes it."""

    directory: Path
    name: str
    version: str
    publisher: str
    server_app: str
    """A reference such as "my_app.server_app:app". So is `client_app`. Both are empty if the app is
    given as objects."""
    client_app: str
    run_config: RunConfig
    """The app's defaults, with `overrides` applied."""
    overrides: RunConfig

    @property
    def file(self) -> Path:
        """The path of the app's `pyproject.toml`."""
        return self.directory / _FILE


def read_project(folder: File, overrides: Overrides | None = None) -> Project:
    """Read the app in a folder, and apply `overrides` to its run config."""
    app = user_path(folder, "the app")
    file = app if app.name == _FILE else app / _FILE
    if not file.is_file():
        problem = f"has no {_FILE}" if app.is_dir() else "is not a folder"
        raise InputError(
            f"{app} {problem}; give the folder of a Flower app, or make one with `umbel new`"
        )
    document = read_toml(file)
    if not (settings := _table(document, "tool.flwr.app", file)):
        raise InputError(f"{file} has no [tool.flwr.app] section, so it is not a Flower app")
    components = _table(document, "tool.flwr.app.components", file)
    defaults = _flatten(_table(document, "tool.flwr.app.config", file), str(file))
    changes = read_config({} if overrides is None else overrides, "--run-config")
    for key in changes:
        if key not in defaults:
            raise InputError(
                f'--run-config: "{key}" is not in [tool.flwr.app.config] of {file}; '
                + suggest(key, sorted(defaults), "it has")
            )
    directory = file.parent.resolve()
    project = _table(document, "project", file)
    return Project(
        directory=directory,
        name=str(project.get("name", directory.name)),
        version=str(project.get("version", "")),
        publisher=str(settings.get("publisher", "")),
        server_app=_reference(components, "serverapp", file),
        client_app=_reference(components, "clientapp", file),
        run_config=defaults | changes,
        overrides=changes,
    )


def project_of_objects(name: str, directory: Path, overrides: Overrides | None) -> Project:
    """Describe an app that a script or a notebook makes. It has no defaults for its run config."""
    run_config = read_config({} if overrides is None else overrides, "--run-config")
    return Project(directory.resolve(), name, "", "", "", "", run_config, run_config)


def is_reference(value: object) -> TypeGuard[str]:
    """Whether a value names an object in a module, as "my_app.server_app:app" does."""
    return isinstance(value, str) and bool(_REFERENCE.fullmatch(value))


def _table(document: dict[str, Any], name: str, file: Path) -> dict[str, Any]:
    for key in name.split("."):
        document = document.get(key, {})
        if not isinstance(document, dict):
            raise InputError(f'{file}: "{key}" must be a section, as in [{name}]')
    return document


def _reference(components: dict[str, Any], key: str, file: Path) -> str:
    reference = components.get(key)
    if is_reference(reference):
        return reference
    found = f'has no "{key}"' if reference is None else f"has {key} = {reference!r}"
    raise InputError(
        f"{file}: [tool.flwr.app.components] {found}; "
        f'give a module and a name in it, such as {key} = "my_app.{key[:-3]}_app:app"'
    )


def _flatten(table: Mapping[str, object], source: str, prefix: str = "") -> RunConfig:
    """Turn nested sections into one level of keys with dots, such as "model.depth"."""
    if len(prefix) > _MAX_SECTION_CHARACTERS:  # each key in the section repeats it
        raise InputError(
            f"{source}: a section's name has over {_MAX_SECTION_CHARACTERS:,} characters; "
            "shorten it"
        )
    flat: RunConfig = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, source, f"{prefix}{key}.")
        elif isinstance(value, Value):
            flat[f"{prefix}{key}"] = value
        else:
            raise InputError(
                f'{source}: "{prefix}{key}" is of type {type(value).__name__}; '
                "a run config holds only numbers, strings, true and false"
            )
    return flat


def read_config(overrides: Overrides, flag: str) -> RunConfig:
    """Read the value of `--run-config` or `--node-config`: a mapping, TOML files or `a=1` pairs."""
    if isinstance(overrides, Mapping):
        try:
            check_printable(dict(overrides))
        except ValueError as error:
            raise InputError(f"{flag}: {error}") from None
        return _flatten(overrides, flag)
    changes: RunConfig = {}
    is_one = isinstance(overrides, str) or not isinstance(overrides, Iterable)
    items: Any = [overrides] if is_one else overrides
    for item in items:
        if not isinstance(item, str) or _names_a_file(item):
            changes |= _flatten(read_toml(user_path(item, flag)), str(item))
        else:
            changes |= _parse_pairs(item, flag)
    return changes


def _names_a_file(text: str) -> bool:
    return text.lower().endswith(".toml") and ("=" not in text or os.path.isfile(text))  # noqa: PTH113


def _parse_pairs(text: str, flag: str) -> RunConfig:
    """Read `a=1 b="x"`. Unlike Flower, refuse words that belong to no pair."""
    changes: RunConfig = {}
    rest = text
    while rest.strip():
        pair = _PAIR.match(rest)
        if not pair:
            raise InputError(
                f"{flag}: cannot read {rest.strip()!r}; "
                "write pairs with spaces between them, such as 'rounds=3 name=\"x\"'"
            )
        try:
            changes |= _flatten(parse_toml(f"{pair['key']} = {pair['value']}"), flag)
        except ValueError:
            raise InputError(
                f"{flag}: cannot read {pair[0].strip()}; a value is a number, true, false, "
                "or text in quotes, as in 'rounds=3 rate=0.1 name=\"x\"'"
            ) from None
        rest = rest[pair.end() :]
    return changes
