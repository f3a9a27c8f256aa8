"""Checks the keys and the plain values of a TOML table."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from umbel.errors import InputError
from umbel.spelling import suggest


class Key(NamedTuple):
    """How one key is read. `parse` takes its value, and a name for it to use in an error."""

    field: str
    parse: Callable[[Any, str], object]
    required: bool = False


def read_keys(table: Mapping[str, object], keys: Mapping[str, Key], owner: str) -> dict[str, Any]:
    """Parse each value into its field. A key that is not known is refused, never skipped."""
    for name in table:
        if name not in keys:
            hint = suggest(name, list(keys), "it may have")
            raise InputError(f'{owner} has the unknown key "{name}"; {hint}')
    for name, key in keys.items():
        if key.required and name not in table:
            raise InputError(f'{owner} needs the key "{name}"')
    return {
        keys[name].field: keys[name].parse(value, f"{name} of {owner}")
        for name, value in table.items()
    }


def text(value: object, name: str) -> str:
    """Text that is not empty."""
    if isinstance(value, str) and value.strip():
        return value
    raise InputError(f"{name} is {value!r}; give some text, in quotes")
