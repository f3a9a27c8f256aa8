"""Checks the keys and the plain values of a TOML table."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from umbel.errors import InputError
from umbel.files import suggest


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


def snr_both_ways(fields: dict[str, Any]) -> dict[str, Any]:
    """Let the field `snr` stand for each direction that has none of its own."""
    snr = fields.pop("snr", None)
    return fields if snr is None else {"snr_up_db": snr, "snr_down_db": snr} | fields


def text(value: object, name: str) -> str:
    """Text that is not empty."""
    if isinstance(value, str) and value.strip():
        return value
    raise InputError(f"{name} is {value!r}; give some text, in quotes")


def amount(value: Any, name: str, least: float = 0, most: float = math.inf) -> float:
    """A finite number."""
    if type(value) in (int, float) and least <= value <= min(most, sys.float_info.max):
        return float(value)
    span = f"from 0 to {most:g}" if most < math.inf else "above zero" if least else "from 0 up"
    raise InputError(f"{name} is {value!r}; give a number {span}")


def sections(value: object, name: str) -> list[dict[str, Any]]:
    """The tables under one `[[heading]]`, or the single one under `[heading]`."""
    tables: list[Any] = value if isinstance(value, list) else [value]
    if all(isinstance(table, dict) for table in tables):
        return tables
    raise InputError(f"{name} is {value!r}; it must be a section, as in [[{name.split()[0]}]]")
